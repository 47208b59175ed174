"""Reading what earlier releases stored. Each function turns something of an older format into today's.

Format 1 is that of the commits 1f4d681 and 25fa945. Nothing on the disk is rewritten for a migration. The
data layer keeps format 1's rules for reading rows, since a resumed run needs the tokens that it began with.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from looptrain.config.load import dotted, sections
from looptrain.config.schema import Config, method_config_class
from looptrain.data.formats.templates import ColumnTemplate
from looptrain.errors import InputError
from looptrain.methods import DEFAULT_METHOD
from looptrain.storage.files import is_upload_marker

FORMAT_VERSION = 2  # the version of the run folder's and checkpoints' layout
Stored = dict[str, Any]

_FORMAT_NAMES = {
    "dolly": "alpaca",
    "question_answer": "prompt_completion",
    "openai": "messages",
    "openassistant": "oasst",
}
# The settings that decide what is learnt and had another default in format 1, with that default.
_OLD_DEFAULTS = {
    "data.too_long": "truncate",
    "lora.targets": "all-linear",
    "method.max_new_tokens": 256,
    "method.beta": 0.1,
    "method.gamma": 0.5,
}
# Format 1 did not store how its methods' metrics are shown. These are fields of `Metric`.
_OLD_METRICS: Stored = {
    "token_accuracy": {"name": "token_accuracy", "is_share": True},
    "ranked_rightly": {"name": "ranked_rightly", "label": "preference accuracy", "is_share": True},
    "agreement": {"name": "agreement", "is_share": True},
    "reward": {"name": "reward", "replaces_loss": True},
}


def refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer looptrain (format {version}; this one reads up to "
            f"{FORMAT_VERSION}). Upgrade looptrain."
        )


def config_tables(tables: Stored, run_format: int | None) -> Stored:
    """A config file's tables. `run_format` is that of its run, if it is a run's own config.toml."""
    data = tables.get("data")
    sources = data.get("sources") if isinstance(data, dict) else None
    for table in [data, *(sources if isinstance(sources, list) else [])]:
        if isinstance(table, dict) and isinstance(name := table.get("format"), str):
            table["format"] = _FORMAT_NAMES.get(name, name)
    if run_format == 1 and isinstance(tables.get("log"), dict):
        tables["log"]["data_text"] = False  # true was stored as the default, and not as the user's wish
    return tables


def summary(stored: Stored) -> Stored:
    stored = dict(stored)
    if stored.get("learning") == {}:
        del stored["learning"]
    if isinstance(files := stored.get("final_files"), dict):  # on SageMaker, upload markers were listed too
        stored["final_files"] = {name: files[name] for name in files if not is_upload_marker(name)}
    if "warnings" in stored and "got_worse" not in stored:
        warned = any(str(warning).startswith("The model got worse") for warning in stored["warnings"])
        stored["got_worse"] = stored["verdict"] == "worse" if stored.get("verdict") else warned
    if isinstance(comparison := stored.get("comparison"), dict) and "metrics" not in comparison:
        scores = comparison["tuned"]["scores"]
        comparison["metrics"] = {name: _OLD_METRICS[name] for name in scores if name in _OLD_METRICS}
        if comparison.get("figure") == "reward":  # its loss was only the negative of the reward
            del scores["loss"]
    return stored


def preflight(stored: Stored) -> Stored:
    return {"metrics": _OLD_METRICS} | stored


def signature(stored: Stored) -> Stored:
    """Upgrade a signature. Format 1 stored no version, and settings added since get their defaults."""
    settings = stored.get("settings", {})
    # A full fine-tune has no [lora] table to fill. A supervised run of format 1 stored no [method],
    # and no run of that format stored [images].
    tables = {key.partition(".")[0] for key in settings} | {"method", "images"}
    schemas = sections() | {"method": method_config_class(settings.get("method.name", DEFAULT_METHOD))}
    defaults = {
        f"{table}.{name}": to_jsonable_python(field.default)
        for table, schema in schemas.items()
        for name, field in schema.model_fields.items()
        if table in tables and not field.is_required() and field.default is not None
    }
    implied = {"format": 1, "has_auto_rate": "rate_search" in stored}
    return implied | stored | {"settings": defaults | settings}


def old_defaults(run_format: int, settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The defaults that a run began with, where they have changed since and `config` has the new ones."""
    kept, now = {}, dotted(config)
    for key, old in _OLD_DEFAULTS.items():
        table, _, name = key.partition(".")
        has_changed = run_format == 1 and settings.get(key) == old and now.get(key, old) != old
        if has_changed and now[key] == type(getattr(config, table)).model_fields[name].default:
            kept[key] = old
    return kept


def prompting(stored: Stored, config: Config, preflight: Stored) -> Stored:
    """Upgrade prompting.json. Format 1 lacks `form`, which is recovered from a plain `{column}` template."""
    if "form" in stored:
        return stored
    template, *others = {source.prompt for source in config.data.all_sources()}
    sources = preflight.get("sources", [])
    has_more_inputs = any(each["columns"].keys() & {"history", "context"} for each in sources)
    if others or not template or not sources or has_more_inputs:
        return stored
    form = ColumnTemplate(template, "prompt", []).around_its_column()
    return stored if "{" in "".join(form) else stored | {"form": form}


def packs_experts(choices: Mapping[str, Any]) -> bool:
    """Whether 4-bit quantization covers a run's fused experts. The first release left them out."""
    return not choices or "experts" in choices


def has_expert_adapters(weights: Iterable[str]) -> bool:
    """Whether these weights adapt fused experts, which the first release's `all-linear` sometimes reached."""
    return any(re.search(r"\.experts\.(base_layer\.)?lora_", name) for name in weights)


def may_lack_weight(name: str) -> bool:
    """Whether an old adapter may lack this weight: added tokens' rows in Gemma 4's second embedding."""
    return "embed_tokens_per_layer.token_adapter" in name


def multimodal_weight_name(name: str, model: Any, renaming: Mapping[str, str]) -> str | None:
    """A stored weight's name in today's model, or None for a weight of a tower that is no longer loaded.

    The first release loaded some multimodal checkpoints as their text-only class, which has other names. In
    others it saved the towers' weights too, though they never had a gradient.
    """
    for pattern, replacement in renaming.items():
        name = re.sub(pattern, replacement, name)
    for part in name.split("."):
        model = getattr(model, part, False)
        if model is None:  # a tower that was removed leaves None in its place
            return None
    return name
