"""The sources that a config names, each with the settings that it is read with."""

import re
from collections.abc import Mapping
from itertools import chain, count
from pathlib import Path

from looptrain.config.schema import DataConfig, SourceConfig, SourceSettings
from looptrain.data.read.files import file_type, uncompressed_name
from looptrain.data.read.hub_rows import is_hub_name
from looptrain.data.read.sources import Source
from looptrain.errors import InputError

Commits = Mapping[str, str]  # the commit of each Hub data set, by `commit_key`
PLACE_KEYS = ("subset", "split", "revision")  # under [data] these may be meant for only some sources
_LAYOUT_KEYS = ("format", "columns", "prompt", "completion", "transform", "encoding", "subset")


def commit_key(source: SourceConfig) -> str:
    return f"{source.path}@{source.revision}" if source.revision else source.path


def training_sources(data: DataConfig, commits: Commits, sampled: bool) -> list[Source]:
    configs = data.all_sources()

    def inherited(config: SourceConfig) -> set[str]:
        return {key for key in PLACE_KEYS if len(configs) > 1 and getattr(config, key) == getattr(data, key)}

    return [Source(each, inherited(each), commits.get(commit_key(each)), sampled) for each in configs]


def eval_readings(data: DataConfig, commits: Commits, sampled: bool) -> list[Source]:
    """The ways to read `eval_path`, to be tried in turn.

    It has each setting that all sources share, and else that of `[data]`. If its columns are not laid out as
    theirs are, it is read as `[data]` alone says.
    """
    if not data.eval_path:
        return []
    configs, keys = data.all_sources(), set(SourceSettings.model_fields)
    first, *others = (config.model_dump(include=keys) for config in configs)
    general = data.model_dump(include=keys)
    shared = general | {
        key: value for key, value in first.items() if all(each[key] == value for each in others)
    }
    own = {"path": data.eval_path, "split": data.eval_split, "limit": None, "split_by": None}
    on_the_hub = [config for config in configs if is_hub_name(config.path)]
    if on_the_hub:  # a commit of one data set means nothing in another
        own["revision"] = next(
            (config.revision for config in on_the_hub if config.path == data.eval_path), None
        )
    readings = [SourceConfig.model_validate(shared | own)]
    if others and any(shared[key] != general[key] for key in _LAYOUT_KEYS):
        readings.append(
            SourceConfig.model_validate(shared | {key: general[key] for key in _LAYOUT_KEYS} | own)
        )
    if shared["header"] != "auto":  # it may lack the title that the training file has
        readings.append(readings[0].model_copy(update={"header": "auto"}))
    return [Source(each, set(PLACE_KEYS), commits.get(commit_key(each)), sampled) for each in readings]


def source_names(sources: list[SourceConfig]) -> list[str]:
    """A unique name for each source: its `name`, or else one made from its path."""
    names: list[str] = []
    for source in sources:
        path = Path(source.path)
        stem = uncompressed_name(path).stem if file_type(path) else path.name
        name = source.name or re.sub(r"[^\w.-]+", "_", stem).strip("_.-") or path.parent.name or "data"
        if source.name in names:
            raise InputError(f"Two sources are named {name}. Give each a name of its own.")
        names.append(next(n for n in chain([name], (f"{name}_{i}" for i in count(2))) if n not in names))
    return names
