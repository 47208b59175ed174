"""The entry point of the data layer: from the config to tokenized training and held-out rows."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from looptrain.config.load import toml_value
from looptrain.config.schema import Config, ModelConfig
from looptrain.data.prompting import Prompting
from looptrain.data.read.sources import Source
from looptrain.data.render.images import HasImages
from looptrain.data.render.preamble import saved_template
from looptrain.data.render.processor import ImageProcessor, load_processor
from looptrain.data.render.sandbox import FIXED_DATE
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import RenderSettings, load_tokenizer, plain_template
from looptrain.data.report import DataReport, LoadedSource, describe
from looptrain.data.source import load_source
from looptrain.data.source_records import Commits, commit_key, run_sources, source_names
from looptrain.data.store import overlap
from looptrain.data.store.cache import Store
from looptrain.data.store.counts import TOOLS_KEPT, in_common
from looptrain.data.store.split import Split, all_rows, hold_out
from looptrain.errors import InputError

_BLOCK_LENGTH = 2048  # tokens in each block that plain text is split into
_MOST_POSITIONS = 2**20  # the context length for a model that declares none


@dataclass(frozen=True)
class PreparedData:
    """The tokenized rows of a run, and what was learned while preparing them."""

    tokenizer: Any  # its chat template is the one to save with the result
    train: Split
    eval: Split
    sources: list[str]
    source_weights: list[float | None]
    prompting: Prompting
    max_length: int  # no example is longer
    fingerprint: str  # a hash of the tokens, the targets, their weights and the split
    report: DataReport
    loaded: list[LoadedSource]  # every source; `eval_path` comes last
    stored_format: int | None = None  # the format version of an existing run, whose rules were used
    fault: str | None = None  # why training on these rows is refused; `inspect` still shows them
    processor: ImageProcessor | None = None  # only where a row has an image
    rows_together: int = 1  # `images.rows_together`, as a number
    tools: list[dict[str, Any]] | None = None  # an agent's, which every prompt lists

    @property
    def is_weighted(self) -> bool:
        """Whether any target has a weight other than 1."""
        return any(split.row_field("is_weighted").any() for split in (self.train, self.eval))

    @property
    def commits(self) -> dict[str, str]:
        """The commit that was read of each Hub data set."""
        return {
            commit_key(config): commit for _, config, store in self.loaded if (commit := store.summary.commit)
        }

    def refuse_ids_beyond(self, vocabulary_size: int, model_name: str) -> None:
        for _, config, store in self.loaded:
            if found := store.first_row_beyond(vocabulary_size):
                raise InputError(
                    f"{config.path}, row {found[0]}: it holds token id {found[1]}, and {model_name} has "
                    f"{vocabulary_size} tokens. Tokenize it with this model's tokenizer, or list the "
                    "new tokens in model.added_tokens."
                )


def prepare_data(
    config: Config,
    location: str,
    max_positions: int | None,
    *,
    commits: Commits | None = None,
    stored_format: int | None = None,
    image_settings: dict[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
    sampled: bool = False,
    eval_only: bool = False,
) -> PreparedData:
    """Tokenize every source, hold some rows out, and report on the result.

    `location` holds the model's tokenizer. Every rank calls this: one fills the cache and the rest wait.
    `commits`, `stored_format` and `image_settings` are those of a run that needs the same tokens again.
    `tools` has the schemas of an agent's tools. With `sampled`, only the start of each source is read. With
    `eval_only`, the rows of `eval_path` stand in for the training rows too.
    """
    data = config.data
    max_positions = max_positions or _MOST_POSITIONS
    max_length, block_length, too_long = _lengths(config, max_positions, stored_format)
    tokenizer = load_tokenizer(config.model, location)
    own_template = tokenizer.chat_template or None
    tokenizer.chat_template = own_template or plain_template(tokenizer)
    settings = RenderSettings(
        tokenizer,
        Template(tokenizer, config.model.template_kwargs),
        config.model.added_tokens,
        max_length,
        too_long,
        bool(own_template) or tools is not None,
        block_length,
        stored_format,
        tools=tools,
    )
    sources, eval_source = run_sources(
        data, config.method.row_kind, commits or {}, sampled, stored_format, config.method.has_environment
    )
    sources = [] if eval_only else sources
    loaded = []
    if image_settings is None:
        with suppress(HasImages):
            loaded = _load(settings, sources, eval_source)
    if not loaded:  # only now is the processor loaded, so that a text run never needs it
        settings = _for_images(settings, config, location, sources, image_settings)
        own_template = tokenizer.chat_template if settings.processor else own_template
        loaded = _load(settings, sources, eval_source)
    template, processor = settings.template, settings.processor
    if not own_template and {"chat", "completion"} <= _styles(loaded):
        # A model has one prompt style, so prompt-completion rows that are mixed with chats become chats.
        loaded = _load(replace(settings, pairs_are_chats=True), sources, eval_source)

    trained = loaded[: len(sources) or 1]
    named = loaded if len(trained) > 1 else trained  # only a mixture names its eval file as a source
    train, held_out = _split(loaded, len(trained), config, settings)
    if data.eval_path:
        held_out = all_rows([loaded[-1].store], first_source=len(named) - 1)

    prompting = _prompting(trained, settings, bool(own_template))
    if config.method.has_environment:  # what it writes is not put into the form, so a server must not do that
        prompting = replace(prompting, form=[])
    if block_length:
        max_length = max(
            block_length, *(int(each.store.arrays["examples"]["length"].max()) for each in loaded)
        )
    report = describe(loaded, train, held_out, max_length, max_positions, data)
    if processor and (sides := _image_sides(each.store for each in trained)):
        report.warnings.extend(processor.size_warnings(*sides))
    fault = None
    if prompting.style == "chat":
        if (end := template.end_of_turn) not in tokenizer.get_added_vocab():
            fault = (
                f"The template ends a turn with {end}, which is not one of this model's tokens, so no "
                f"answer could ever stop. Set model.added_tokens = [{toml_value(end)}]."
            )
        report.warnings.extend(_template_warnings(template, bool(own_template), fault, config.model))
        rows = len(train) + len(held_out)
        tokenizer.chat_template = saved_template(
            tokenizer, report.changed, rows, prompting.template_kwargs, prompting.form, tools
        )
    else:
        tokenizer.chat_template = own_template
    together = config.images.rows_together
    return PreparedData(
        tokenizer=tokenizer,
        train=train,
        eval=held_out,
        sources=[each.name for each in named],
        source_weights=[each.config.weight for each in trained],
        prompting=prompting,
        max_length=max_length,
        fingerprint=_fingerprint(train, held_out),
        report=report,
        loaded=loaded,
        stored_format=stored_format,
        fault=fault,
        processor=processor,
        tools=tools,
        rows_together=min(max(config.train.global_batch_size // 4, 2), 8) if together == "auto" else together,
    )


def _split(
    loaded: list[LoadedSource], count: int, config: Config, settings: RenderSettings
) -> tuple[Split, Split]:
    """Group the rows that belong together, and hold some of the first `count` sources out."""
    eval_size = 0 if config.data.eval_path else config.data.eval_size
    stores, is_format_1 = [each.store for each in loaded], settings.stored_format == 1
    if config.method.has_environment:
        for at, store in enumerate(stores):
            overlap.tell_tasks_apart(store, at)
    overlap.skip_greetings(stores)
    if eval_size and not is_format_1:  # format 1 split by the row, unless `split_by` was set
        overlap.group_by_prompt([each.store for each in loaded if not each.config.split_by])
    if eval_size and settings.processor:
        overlap.group_by_image(stores)
    keeps_groups = [not is_format_1 or bool(each.config.split_by) for each in loaded]
    return hold_out(stores[:count], eval_size, config.train.seed, keeps_groups, by_class=not is_format_1)


def _for_images(
    settings: RenderSettings,
    config: Config,
    location: str,
    sources: list[Source],
    image_settings: dict[str, Any] | None,
) -> RenderSettings:
    """The settings with the model's processor, fitted to the sizes of the training images."""
    if not (processor := load_processor(location, config.model.revision, config.images.max_tokens)):
        return replace(settings, is_blind=True)
    tokenizer = settings.tokenizer
    if config.model.chat_template == "auto":  # the tokenizer's own may be for text alone
        tokenizers_own = tokenizer.chat_template if settings.pairs_are_chats else None
        tokenizer.chat_template = processor.own.chat_template or tokenizers_own
    if not tokenizer.chat_template or config.model.chat_template == "none":
        raise InputError(
            "The rows have images, which only a chat template can place. Choose the model's instruct "
            "version, or name a .jinja file as model.chat_template."
        )
    template = Template(tokenizer, config.model.template_kwargs)
    settings = replace(settings, template=template, pairs_are_chats=True)
    if image_settings is None:
        # The sizes are known only once the rows are read. Where this guess is right, they are read once.
        image_settings = processor.fitted_settings()
        guessed = replace(settings, processor=processor.with_settings(image_settings))
        sides = _image_sides(load_source(source, guessed) for source in sources)
        image_settings = processor.fitted_settings(*sides) if sides else {}
    return replace(settings, processor=processor.with_settings(image_settings))


def _image_sides(stores: Iterable[Store]) -> tuple[int, int] | None:
    """The least and the most of the images' longer sides."""
    sides = [side for store in stores for side in store.summary.counts.image_sides]
    return (min(sides), max(sides)) if sides else None


def _load(settings: RenderSettings, sources: list[Source], eval_source: Source | None) -> list[LoadedSource]:
    configs = [source.config for source in sources]
    names = source_names([*configs, eval_source.config] if eval_source else configs)
    stores = [load_source(each, settings) for each in sources]
    overlap.drop_repeats(stores, [each.dedupe for each in configs])
    loaded = list(map(LoadedSource, names, configs, stores))
    if eval_source:
        # A small eval file may happen to have only the classes 0 and 1.
        has_classes = any(store.summary.has_class_labels for store in stores)
        has_classes &= not any("label" in store.summary.columns for store in stores)
        store = load_source(replace(eval_source, has_class_labels=has_classes), settings)
        loaded.append(LoadedSource(names[-1], eval_source.config, store))
    return loaded


def _lengths(
    config: Config, max_positions: int, stored_format: int | None
) -> tuple[int, int | None, Literal["truncate", "drop", "error"]]:
    """`max_length`, `block_length` and `too_long` for RenderSettings, with each `auto` resolved."""
    length, too_long = config.data.max_length, config.data.too_long
    if length == "auto" and stored_format == 1:  # in format 1, `auto` was one length for all rows
        length = min(_BLOCK_LENGTH, max_positions)
    if length == "auto":
        return max_positions, min(_BLOCK_LENGTH, max_positions), "error" if too_long == "auto" else too_long
    if length > max_positions:
        raise InputError(
            f"data.max_length is {length:,}, but {config.model.name} takes at most {max_positions:,} tokens. "
            "Remove the setting, or choose a model that takes more."
        )
    return length, None, "truncate" if too_long == "auto" else too_long


def _styles(sources: Sequence[LoadedSource]) -> set[str]:
    return {style for each in sources for style in each.store.summary.counts.styles}


def _prompting(sources: Sequence[LoadedSource], settings: RenderSettings, has_template: bool) -> Prompting:
    """How to prompt a model that was trained on these sources."""
    summaries, styles = [each.store.summary for each in sources], _styles(sources)
    style: Literal["chat", "completion", "text"] = "completion" if "completion" in styles else "text"
    # Rows that came tokenized count as chats if they train a stop token and the model has a template.
    trains_stop = any(each.store.rows["trains_stop"].any() for each in sources)
    if "chat" in styles or (styles == {"tokenized"} and has_template and trains_stop):
        style = "chat"
    systems = {system for each in summaries for system in each.counts.systems}
    tools = list(dict.fromkeys(tool for each in summaries for tool in each.counts.tools))
    variables = reduce(in_common, [each.counts.variables for each in summaries])
    # `data.prompt` is kept only where it made every user message, with no history or context added.
    form = summaries[0].prompt_form
    if any(each.prompt_form != form or each.columns.keys() & {"history", "context"} for each in summaries):
        form = []
    return Prompting(
        style,
        stop_token_ids=settings.chat_stop_ids if style == "chat" else [settings.tokenizer.eos_token_id],
        system=systems.pop() if len(systems) == 1 else None,
        separator=sources[0].config.separator if style == "completion" else None,
        tools=[json.loads(tool) for tool in tools[:TOOLS_KEPT]],
        template_kwargs=settings.template.variables | (variables or {}),
        form=form,
        image_settings=settings.processor.settings if settings.processor else None,
        needs_images=all(each.store.rows["images"].all() for each in sources),
    )


def _template_warnings(
    template: Template, has_template: bool, fault: str | None, settings: ModelConfig
) -> Iterator[str]:
    if not has_template:
        yield "The model has no chat template. A plain built-in one is trained, and saved with the result."
    if fault:
        yield fault
    for name in sorted(settings.template_kwargs.keys() - template.words):
        yield f"model.template_kwargs has {name}, which the chat template does not read. Check its spelling."
    if "strftime_now" in template.words:
        yield f"The template can print today's date. In training that is always {FIXED_DATE:%Y-%m-%d}."


def _fingerprint(train: Split, held_out: Split) -> str:
    digest = hashlib.sha256()
    for split in (train, held_out):
        digest.update(split.starts.astype("<i8").tobytes() + split.row_field("digest").tobytes())
        # Only weighted rows add to it, so that runs from before there were weights keep their fingerprints.
        for row in np.flatnonzero(split.row_field("is_weighted")).tolist():
            digest.update(row.to_bytes(8, "little"))
            for example in split.examples(row):
                digest.update(b"1" if example.weights is None else example.weights.astype("<f4").tobytes())
    return digest.hexdigest()
