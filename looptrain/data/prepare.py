"""The entry point of the data layer: from the config to tokenized training and held-out rows."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

import numpy as np

from looptrain.config.schema import Config, DataConfig, SourceConfig, SourceSettings
from looptrain.data.prompting import Prompting
from looptrain.data.read.files import file_type, uncompressed_name
from looptrain.data.render.renderer import RenderSettings
from looptrain.data.render.sandbox import FIXED_DATE
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import load_tokenizer, plain_template
from looptrain.data.report import DataReport, describe
from looptrain.data.source import load_source
from looptrain.data.store.cache import Store
from looptrain.data.store.split import SourceRows, Split, hold_out
from looptrain.errors import InputError

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class PreparedData:
    """The tokenized rows of a run, and what was learned while preparing them."""

    tokenizer: Any  # its chat template is the one to save with the result
    train: Split
    eval: Split
    sources: list[str]
    source_weights: list[float | None]
    prompting: Prompting
    max_length: int
    fingerprint: str  # a hash of the tokens, the targets and the split
    max_token_id: int
    report: DataReport


def prepare_data(config: Config, location: str, max_positions: int | None) -> PreparedData:
    """Tokenize every source, hold some rows out, and report on the result.

    `location` holds the model's tokenizer. Every rank calls this: one fills the cache and the rest wait.
    """
    max_length = _max_length(config.data.max_length, config.model.name, max_positions)
    tokenizer = load_tokenizer(config.model, location)
    own_template = tokenizer.chat_template or None
    tokenizer.chat_template = own_template or plain_template(tokenizer)
    template = Template(tokenizer)
    settings = RenderSettings(
        tokenizer, template, config.model.added_tokens, max_length, config.data.too_long, bool(own_template)
    )
    chat_stop_ids = _chat_stop_ids(tokenizer, template)
    sources = config.data.all_sources()
    with_eval = [*sources, *_eval_sources(config.data)]
    names = _source_names(with_eval)
    stores = [load_source(source, settings, chat_stop_ids) for source in with_eval]
    if not own_template and {"chat", "completion"} <= _styles(stores):
        # A model can be prompted in only one way, so pairs that are mixed with chats become chats too.
        settings = replace(settings, pairs_are_chats=True)
        stores = [load_source(source, settings, chat_stop_ids) for source in with_eval]

    trained = stores[: len(sources)]
    train, held_out = hold_out(
        trained, 0 if config.data.eval_path else config.data.eval_size, config.train.seed
    )
    if config.data.eval_path:
        index = len(sources) if len(sources) > 1 else 0
        held_out = Split([SourceRows(index, stores[-1], np.arange(len(stores[-1])))])
    style = _prompt_style(trained, bool(own_template))
    prompting = Prompting(
        style,
        stop_token_ids=chat_stop_ids if style == "chat" else [tokenizer.eos_token_id],
        system=_shared_system_prompt(trained),
        separator=sources[0].separator if style == "completion" else None,
    )
    report = describe(
        dict(zip(names, stores, strict=True)), train, held_out, max_length, config.data.eval_size
    )
    if style == "chat":
        template_warnings = _template_warnings(tokenizer, template, bool(own_template))
        report = replace(report, warnings=[*report.warnings, *template_warnings])
    else:
        tokenizer.chat_template = own_template
    return PreparedData(
        tokenizer=tokenizer,
        train=train,
        eval=held_out,
        sources=names if len(sources) > 1 else names[:1],
        source_weights=[source.weight for source in sources],
        prompting=prompting,
        max_length=max_length,
        fingerprint=_fingerprint(train, held_out),
        max_token_id=max(store.summary.counts.max_token_id for store in stores),
        report=report,
    )


def _max_length(length: int | Literal["auto"], model_name: str, max_positions: int | None) -> int:
    if length == "auto":
        return min(DEFAULT_MAX_LENGTH, max_positions or DEFAULT_MAX_LENGTH)
    if max_positions and length > max_positions:
        raise InputError(
            f"data.max_length is {length:,}, but {model_name} has {max_positions:,} positions. "
            f"Set it to {max_positions} or less."
        )
    return length


def _eval_sources(data: DataConfig) -> list[SourceConfig]:
    """The source that `eval_path` names, if any. It is read with the same settings as the training data."""
    if not data.eval_path:
        return []
    sources = data.all_sources()
    settings = (sources[0] if len(sources) == 1 else data).model_dump(
        include=set(SourceSettings.model_fields)
    )
    own = {"path": data.eval_path, "split": data.eval_split, "limit": None}
    return [SourceConfig.model_validate(settings | own)]


def _source_names(sources: list[SourceConfig]) -> list[str]:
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


def _styles(stores: list[Store]) -> set[str]:
    return {style for store in stores for style in store.summary.counts.styles}


def _chat_stop_ids(tokenizer: Any, template: Template) -> list[int]:
    """The tokens that end an answer in a chat: the template's own, then EOS."""
    added = tokenizer.get_added_vocab()
    ends = [added[stop] for stop in template.stops if stop in added]
    return list(dict.fromkeys([*ends, tokenizer.eos_token_id]))


def _prompt_style(stores: list[Store], has_template: bool) -> Literal["chat", "completion", "text"]:
    styles = _styles(stores)
    # Rows that came tokenized count as chats if they train a stop token and the model has a template.
    trains_stop = any(store.summary.counts.rows_with_stop for store in stores)
    if "chat" in styles or (styles == {"tokenized"} and has_template and trains_stop):
        return "chat"
    return "completion" if "completion" in styles else "text"


def _shared_system_prompt(stores: list[Store]) -> str | None:
    systems = {system for store in stores for system in store.summary.counts.systems}
    return systems.pop() if len(systems) == 1 else None


def _template_warnings(tokenizer: Any, template: Template, has_template: bool) -> Iterator[str]:
    if not has_template:
        yield "The model has no chat template. A plain built-in one is trained, and saved with the result."
    if template.end_of_turn not in tokenizer.get_added_vocab():
        yield (
            f"The template ends a turn with {template.end_of_turn}, which is not one of this model's "
            "tokens, so generation cannot stop there. Add it to model.added_tokens."
        )
    if template.reads_date:
        yield f"The template can print today's date. In training that is always {FIXED_DATE:%Y-%m-%d}."


def _fingerprint(train: Split, held_out: Split) -> str:
    digest = hashlib.sha256()
    for split in (train, held_out):
        digest.update(split.starts.astype("<i8").tobytes() + split.row_field("digest").tobytes())
    return digest.hexdigest()
