"""From the config's sources to tokenized splits. This is the data layer's front door."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np
import tokenizers
import transformers
from tqdm import tqdm

from looptrain.config.schema import Config, SourceConfig, SourceSettings
from looptrain.data.formats.detect import read_records
from looptrain.data.prompting import Prompting
from looptrain.data.read.files import kind_of, plain_name
from looptrain.data.read.sources import find_origin
from looptrain.data.records import Row
from looptrain.data.render.renderer import Renderer, Rendering
from looptrain.data.render.template import DATE, Template
from looptrain.data.render.tokenizer import load_tokenizer, plain_template
from looptrain.data.report import DataReport, counted, describe, listed
from looptrain.data.store.cache import Facts, Store, open_store, write_store
from looptrain.data.store.split import Part, Split, hold_out
from looptrain.errors import InputError

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class PreparedData:
    tokenizer: Any  # its chat template is the one to save with the result
    train: Split
    eval: Split
    sources: list[str]
    source_weights: list[float | None]
    prompting: Prompting
    max_length: int
    fingerprint: str  # of the tokens, the targets and the split
    max_token_id: int
    report: DataReport


def prepare_data(config: Config, location: str, max_positions: int | None) -> PreparedData:
    """Every process calls this. One of them builds what the cache lacks."""
    max_length = _max_length(config, max_positions)
    tokenizer = load_tokenizer(config.model, location)
    own_template = tokenizer.chat_template or None
    tokenizer.chat_template = own_template or plain_template(tokenizer)
    rendering = Rendering(config, tokenizer, Template(tokenizer), bool(own_template), max_length)
    sources = config.data.all_sources()
    everything = [*sources, *_eval_source(config, sources)]
    names = _names(everything)
    stores = [_store(rendering, source) for source in everything]
    if not own_template and {"chat", "completion"} <= _styles(stores):  # one model is asked in one way
        rendering = replace(rendering, pairs_are_chats=True)
        stores = [_store(rendering, source) for source in everything]

    trained = stores[: len(sources)]
    train, held = hold_out(trained, 0 if config.data.eval_path else config.data.eval_size, config.train.seed)
    if config.data.eval_path:
        index = len(sources) if len(sources) > 1 else 0
        held = Split([Part(index, stores[-1], np.arange(len(stores[-1])))])
    prompting = _prompting(rendering, trained, bool(own_template))
    report = describe(config, list(zip(names, stores, strict=True)), train, held, max_length)
    if prompting.style == "chat":
        report.warnings.extend(_template_warnings(rendering, bool(own_template)))
    else:
        tokenizer.chat_template = own_template
    return PreparedData(
        tokenizer=tokenizer,
        train=train,
        eval=held,
        sources=names if len(sources) > 1 else names[:1],
        source_weights=[source.weight for source in sources],
        prompting=prompting,
        max_length=max_length,
        fingerprint=_fingerprint(train, held),
        max_token_id=max(store.facts.max_token_id for store in stores),
        report=report,
    )


def _max_length(config: Config, max_positions: int | None) -> int:
    length = config.data.max_length
    if length == "auto":
        return min(DEFAULT_MAX_LENGTH, max_positions or DEFAULT_MAX_LENGTH)
    if max_positions and length > max_positions:
        raise InputError(
            f"data.max_length is {length:,}, but {config.model.name} has {max_positions:,} positions. "
            f"Set it to {max_positions} or less."
        )
    return length


def _eval_source(config: Config, sources: list[SourceConfig]) -> list[SourceConfig]:
    if not config.data.eval_path:
        return []
    settings = (sources[0] if len(sources) == 1 else config.data).model_dump(
        include=set(SourceSettings.model_fields)
    )
    own = {"path": config.data.eval_path, "split": config.data.eval_split, "limit": None}
    return [SourceConfig.model_validate(settings | own)]


def _names(sources: list[SourceConfig]) -> list[str]:
    names: list[str] = []
    for source in sources:
        path = Path(source.path)
        stem = plain_name(path).stem if kind_of(path) else path.name
        name = source.name or re.sub(r"[^\w.-]+", "_", stem).strip("_.-") or path.parent.name or "data"
        if source.name in names:
            raise InputError(f"Two sources are named {name}. Give each a name of its own.")
        names.append(next(n for n in chain([name], (f"{name}_{i}" for i in count(2))) if n not in names))
    return names


def _store(rendering: Rendering, source: SourceConfig) -> Store:
    facts = Facts()
    origin = find_origin(source, facts.notices)

    def build(folder: Path) -> None:
        numbers = count(1)

        def numbered(rows: Iterator[Row]) -> Iterator[tuple[int, Row]]:
            for row in rows:
                number = next(numbers)
                if source.limit and number > source.limit:
                    return
                yield number, row
                if number == source.limit:
                    return

        records = chain.from_iterable(
            read_records(numbered(read()), source, facts) for read in origin.readers
        )
        rows = islice(Renderer(rendering, source, facts).rows(records), source.limit)
        with tqdm(rows, "Tokenizing", unit=" rows", delay=1, leave=False, disable=None) as progress:
            write_store(folder, progress, facts, _stop_ids(rendering, "chat"), source.dedupe)

    store = open_store(_cache_key(rendering, source, origin.content), build)
    if not len(store):
        raise InputError(_why_empty(source, store, rendering.max_length))
    return store


def _cache_key(rendering: Rendering, source: SourceConfig, content: list[str]) -> str:
    tokenizer = rendering.tokenizer
    parts = [
        content,
        source.model_dump(exclude={"path", "name", "weight"}),
        [rendering.max_length, rendering.config.data.too_long, rendering.pairs_are_chats],
        [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        [
            rendering.config.model.added_tokens,
            tokenizers.__version__,
            transformers.__version__,
            jinja2.__version__,
        ],
        [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _why_empty(source: SourceConfig, store: Store, max_length: int) -> str:
    facts = store.facts
    if not facts.rows:
        return f"{source.path} has no rows. Name a file that has some."
    reasons = "; ".join(f"{reason} ({listed(tally)})" for reason, tally in facts.dropped.items())
    remedy = facts.first_error or "Each row needs an answer, or some text."
    if "max_length" in reasons:
        shortest = store.uncut_lengths.min()
        remedy = f"Raise data.max_length from {max_length:,}: the shortest row has {shortest:,} tokens."
    return f"{source.path}: nothing is left to train on, of {counted(facts.rows)}: {reasons}. {remedy}"


def _styles(stores: list[Store]) -> set[str]:
    return {style for store in stores for style in store.facts.styles}


def _stop_ids(rendering: Rendering, style: str) -> list[int]:
    added = rendering.tokenizer.get_added_vocab()
    ends = [added[stop] for stop in rendering.template.stops if stop in added and style == "chat"]
    return list(dict.fromkeys([*ends, rendering.tokenizer.eos_token_id]))


def _prompting(rendering: Rendering, stores: list[Store], has_template: bool) -> Prompting:
    styles = _styles(stores)
    # Tokenized rows are taken for chats where they train the template's stop token.
    is_chat = "chat" in styles or (
        styles == {"tokenized"} and has_template and any(store.facts.rows_with_stop for store in stores)
    )
    style: Literal["chat", "completion", "text"] = (
        "chat" if is_chat else "completion" if "completion" in styles else "text"
    )
    systems = {system for store in stores for system in store.facts.systems}
    separator = rendering.config.data.all_sources()[0].separator if style == "completion" else None
    return Prompting(
        style, _stop_ids(rendering, style), systems.pop() if len(systems) == 1 else None, separator
    )


def _template_warnings(rendering: Rendering, has_template: bool) -> Iterator[str]:
    template = rendering.template
    if not has_template:
        yield "The model has no chat template. A plain built-in one is trained, and saved with the result."
    if template.end_of_turn not in rendering.tokenizer.get_added_vocab():
        yield (
            f"The template ends a turn with {template.end_of_turn}, which is not one of this model's "
            "tokens, so generation cannot stop there. Add it to model.added_tokens."
        )
    if template.reads_date:
        yield f"The template can print today's date. In training that is always {DATE:%Y-%m-%d}."


def _fingerprint(train: Split, held: Split) -> str:
    digest = hashlib.sha256()
    for split in (train, held):
        digest.update(split.starts.astype("<i8").tobytes() + split.row_field("digest").tobytes())
    return digest.hexdigest()
