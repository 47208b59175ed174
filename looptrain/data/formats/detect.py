"""Choosing how to read a file's columns. Where they could mean two things, the run stops and shows them."""

import re
from collections.abc import Callable
from contextlib import suppress

from looptrain.config.load import toml_value
from looptrain.config.schema import RowKind, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import ends_with_a_prompt
from looptrain.data.formats.known_formats import LAST_RESORT, LIKELY_ANSWERS, PREFERENCE_FORMATS, TREE_FORMATS
from looptrain.data.formats.leftovers import is_metadata, media_among
from looptrain.data.formats.mappings import (
    ColumnMapping,
    NoMapping,
    Sample,
    image_columns,
    leaves_options_out,
    likeliest_mappings,
    with_column_names,
    with_images_named,
)
from looptrain.data.formats.row_kinds import with_reference_named
from looptrain.data.formats.templates import ColumnTemplate
from looptrain.data.formats.turns import holds_messages
from looptrain.data.read.cells import PYTHON_OPENINGS, excerpt, is_flat, mostly, parsed_if_json
from looptrain.data.read.known_columns import (
    ABSENT,
    ANSWERS,
    PROMPTS,
    TEXTS,
    includes,
    is_in,
    lookup,
    normalized,
    root_of,
    steps_of,
)
from looptrain.errors import InputError

NEEDS = {
    "answers": "an answer in each row",
    "pairs": "a chosen and a rejected answer in each row",
    "labelled": "a label that says whether each answer is good, or a chosen and a rejected answer",
    "prompts": "a prompt in each row",
}
_ANSWER_FIELDS = ("completion", "chosen", "answers", "tool_calls", "messages")
# An answer with one of these keys is an annotation, as in TriviaQA, and not JSON that the model should write.
_RECORD_KEYS = {"aliases", "normalized_aliases", "normalized_value", "answer_start", "spans"}
_REPLY_PATHS = ("choices.0.message", "candidates.0.content.parts")  # in the replies of OpenAI and Gemini
_COLUMNS_SHOWN = 30
_PAIR = {"prompt": "INPUT", "completion": "ANSWER"}
_SHAPES = {
    "answers": _PAIR,
    "pairs": {"prompt": "INPUT", "chosen": "BETTER", "rejected": "WORSE"},
    "labelled": _PAIR | {"label": "IS_GOOD"},
    "prompts": {"prompt": "INPUT"},
    "answers_or_prompts": _PAIR,
}
_TEMPLATE = r"{CONTEXT}\n{INPUT}\n{OPTIONS:A}"
_CLOSING = """\
Replace the capitals with your columns. A path such as answers.0 or reply.text names a part of a column.
:A labels a list's items A, B, C, and :0 or :1 numbers them. columns also takes the keys context (added to
the prompt), images, messages (a chat), text (plain text), and answer_a, answer_b and winner (the better).
Once you name the prompt, other columns of text are ignored. For anything else, write a data.transform."""

_Candidates = Callable[[Sample, SourceSettings], list[ColumnMapping]]


class UnclearColumns(InputError):
    """Lists each column with a sample value, and shows how to write `data.columns` for this kind of row.

    It suggests no column for a field, since that would be a guess too.
    """

    def __init__(self, problem: str, sample: Sample, settings: SourceSettings, kind: RowKind) -> None:
        origin = f"{settings.transform} returns these columns" if settings.transform else "The columns are"
        lines = [f"{sample.usual.place}: {problem}. {origin}:"]
        lines += [f"  {excerpt(n)}: {excerpt(sample.example[n])}" for n in sample.names[:_COLUMNS_SHOWN]]
        if len(sample.names) > _COLUMNS_SHOWN:
            lines.append(f"  and {len(sample.names) - _COLUMNS_SHOWN:,} more")
        if re.search(r"(?i)\.(csv|tsv|xls.)\b", sample.usual.place) and settings.header == "auto":
            lines.append('If those names are data or a title, set data.header to "none" or to its line.')
        names = set(map(normalized, sample.names))
        if kind == "answers" and names & {*PROMPTS, "instruction"} and names.isdisjoint((*ANSWERS, "winner")):
            lines.append("Rows without answers suit grpo, or distill with --method.on_policy 1.")
        if image_columns(sample) and names.isdisjoint((*PROMPTS, "instruction")):
            lines.append("Beside an image, the prompt may be left out, or be one text for all rows.")
        if kind.startswith("answers") and not settings.fields:
            lines.append('To answer with a JSON object of several columns, set data.fields = ["A", "B"].')
        self._shape = {k: v for k, v in _SHAPES[kind].items() if k != "completion" or not settings.fields}
        self.columns = "\n".join(lines)
        super().__init__(
            f"{self.columns}\nName the columns under [data], or in the source's [[data.sources]]:\n"
            f"  columns = {toml_value(self._shape)}\n"
            f'For a prompt of several columns, write prompt = "{_TEMPLATE}".\n{_CLOSING}'
        )

    def with_flags(self) -> InputError:
        """The same for `init` and `predict`, which take flags and no config."""
        shape = ",".join(map("=".join, self._shape.items()))
        return InputError(
            f"{self.columns}\nName the columns:\n  --columns {shape}\n"
            f"For a prompt of several columns, write --prompt '{_TEMPLATE}'.\n{_CLOSING}"
        )


def choose_mapping(sample: Sample, settings: SourceSettings, kind: RowKind) -> tuple[ColumnMapping, RowKind]:
    """The only mapping that fits these rows, and their kind: "answers_or_prompts" becomes one of the two."""
    settings = with_images_named(settings, sample)
    if settings.fields:
        settings = _with_prompt_for_fields(settings, sample)
    if kind == "prompts":
        settings = with_reference_named(settings, sample)
    mapping = only_mapping(sample, settings, kind, likeliest_mappings)
    if kind == "answers_or_prompts":
        chats = sample.at(mapping.columns.get("messages", ""))
        is_unanswered = "completion" in mapping.off or (chats and all(map(ends_with_a_prompt, chats)))
        kind = "prompts" if is_unanswered else "answers"
    _refuse_lists(mapping, sample, settings, kind)
    return mapping, kind


def _with_prompt_for_fields(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """If no column has a prompt's usual name, name `text`, or else the only column that is left."""
    if settings.completion or "completion" in settings.columns:
        other = "data.completion" if settings.completion else "`completion` in data.columns"
        raise InputError(f"data.fields and {other} both give the answer. Remove one.")
    paths = [*settings.fields, *settings.columns.values(), settings.split_by or ""]
    taken = {root[0] for path in paths if (root := root_of(path, sample.names))}
    left = [name for name in sample.filled if name not in taken]
    has_usual_name = any(normalized(name) in (*PROMPTS, "instruction", "input") for name in left)
    if settings.prompt or "prompt" in settings.columns or has_usual_name:
        return settings
    found = [name for name in left if normalized(name) in TEXTS]
    if not found and not settings.columns.get("images"):  # an image needs no other prompt
        found = [name for name in left if not is_metadata(name, sample)]
    return (
        with_column_names(settings, settings.columns | {"prompt": found[0]}) if len(found) == 1 else settings
    )


def only_mapping(sample: Sample, settings: SourceSettings, kind: RowKind, find: _Candidates) -> ColumnMapping:
    """The single mapping that `find` gives. Raises NoMapping if it does not suit this kind of row."""

    def prompts_alone() -> ColumnMapping | None:
        """The mapping that reads no answer, for a method that samples its own."""
        # A question must not be read without its options, unless the settings say so.
        is_clear = not sample.options or settings.prompt or settings.columns.keys() - {"weight", "images"}
        if kind in ("prompts", "answers_or_prompts") and is_clear:
            with suppress(NoMapping):
                unanswered = with_column_names(settings, {"completion": ""} | settings.columns)
                return _checked_mapping(sample, unanswered, kind, find)
        return None

    try:
        mapping = _checked_mapping(sample, settings, kind, find)
    except NoMapping:
        if not (alone := prompts_alone()):
            raise
        mapping = alone
    if kind == "prompts" and mapping.format.name == "text":
        mapping = prompts_alone() or mapping
    if not _suits(kind, mapping):
        raise NoMapping(f"the rows' format is {mapping.format.name}, but the method needs {NEEDS[kind]}")
    return mapping


def _checked_mapping(
    sample: Sample, settings: SourceSettings, kind: RowKind, find: _Candidates
) -> ColumnMapping:
    mappings = find(sample, settings)
    if kind == "prompts":  # these methods need no pair of answers, so do not guess at one
        mappings = [mapping for mapping in mappings if mapping.format.priority < LAST_RESORT]
    if len(mappings) != 1:
        raise NoMapping(why_not_one(mappings, sample, settings))
    _refuse_answer_in_prompt(mappings[0], sample, settings)
    if problem := _why_wrong(mappings[0], sample, settings):
        raise NoMapping(problem)
    return mappings[0]


def _suits(kind: RowKind, mapping: ColumnMapping) -> bool:
    name = mapping.format.name
    if kind == "prompts":
        return name not in ("text", "segments", *TREE_FORMATS)
    if kind == "answers_or_prompts" or name in (*PREFERENCE_FORMATS, "tokenized"):
        return True
    has_answer = "completion" not in mapping.off
    return has_answer and (kind == "answers" or (kind == "labelled" and "label" in mapping.columns))


def why_not_one(mappings: list[ColumnMapping], sample: Sample, settings: SourceSettings) -> str:
    """Say why several mappings fit, or none."""
    if mappings:
        return "the columns could be read in more than one way"
    if problem := media_among(
        [name for name in sample.names if name != settings.columns.get("images")], sample
    ):
        return problem
    for path in filter(None, settings.columns.values()):
        if lookup(sample.usual.value, path) is ABSENT:
            return f"there is no column {excerpt(path)}"
    if settings.format != "auto":
        return f"the rows are not {settings.format}"
    if settings.fields:
        return "no column is known to be the prompt"
    if (settings.prompt or settings.columns.keys() == {"images"}) and not settings.completion:
        return "no column is known to be the answer"
    keys = f" that has these keys of data.columns: {', '.join(settings.columns)}" if settings.columns else ""
    return f"the columns fit no known format{keys}"


def _why_wrong(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> str | None:
    """The problem, if the columns' names fit but their values show that the mapping is wrong."""
    columns = mapping.columns
    guessed = {field: column for field, column in columns.items() if field not in settings.columns}
    is_guessed = "completion" in guessed or (settings.completion and "prompt" in guessed)
    if is_guessed and "prompt" in columns and sample.options and leaves_options_out(mapping, sample.options):
        return "the rows are multiple choice, and the prompt must have their options"
    if any(is_in(path, sample.at(guessed.get("completion", ""))) for path in _REPLY_PATHS):
        return _not_text(columns["completion"])
    answer = next((name for name in sample.filled if normalized(name) in ANSWERS), None)
    if "messages" in guessed and answer and all(map(ends_with_a_prompt, sample.at(columns["messages"]))):
        return f"each chat ends with a prompt, and {excerpt(answer)} may be its answer"
    prompts = sample.at(guessed["prompt"]) if "prompt" in guessed and mapping.format.priority else []
    has_chat = any(holds_messages(p) or (isinstance(p, dict) and "messages" in p) for p in prompts)
    if prompts and all(isinstance(p, dict | list) for p in prompts) and not has_chat:
        return _not_text(columns["prompt"])
    # Alpaca's `input` may be JSON for the model to work on. In other context columns, JSON is a mistake.
    is_context = "context" in guessed and "prompt" in columns
    for context in sample.at(columns["context"]) if is_context else ():
        if not is_flat(context) and (normalized(columns["context"]) != "input" or holds_messages(context)):
            return _not_text(columns["context"])
    return None


def _refuse_lists(mapping: ColumnMapping, sample: Sample, settings: SourceSettings, kind: RowKind) -> None:
    """Refuse to train a list or an object, where a value inside it is probably meant."""
    for field in ("prompt", "context") if kind == "prompts" else ("prompt", "context", "completion"):
        cells = sample.at(mapping.columns.get(field, ""))
        is_guessed_answer = field == "completion" and field not in settings.columns
        if mostly(_is_python_text(cell) or (is_guessed_answer and _lists_answers(cell)) for cell in cells):
            raise NoMapping(_not_text(mapping.columns[field]))


def _not_text(column: str) -> str:
    return (
        f"{excerpt(column)} holds lists or objects, and not text. Name a part of it, or write {{{column}}} "
        "in data.prompt or data.completion to train all of it"
    )


def _is_python_text(cell: object) -> bool:
    """Whether a cell is a list or a dict as Python prints it, and not a chat."""
    is_python = isinstance(cell, str) and cell.startswith(PYTHON_OPENINGS) and cell.endswith(("]", "}"))
    return is_python and not holds_messages(parsed_if_json(cell))


def _lists_answers(cell: object) -> bool:
    """Whether a cell holds several accepted answers, and not one answer that is written in JSON."""
    if isinstance(cell, list):
        return all(isinstance(item, str) for item in cell) and not holds_messages(cell)
    return isinstance(record := parsed_if_json(cell), dict) and not _RECORD_KEYS.isdisjoint(record)


def _refuse_answer_in_prompt(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> None:
    """Refuse a prompt or a system template that would give each row's answer away.

    A completion template may share a column with the prompt, as in "Define {word}" and "{word} is {meaning}".
    """
    answers = [mapping.columns[field] for field in _ANSWER_FIELDS if mapping.columns.get(field)]
    answers += mapping.templates["completion"].paths if "completion" in mapping.templates else []
    system = settings.system
    texts = [*system.values.values(), system.default] if isinstance(system, SystemByColumn) else [system]
    asking = [ColumnTemplate(text, "system", sample.values) for text in texts if text]
    if "prompt" in mapping.templates:
        asking.append(mapping.templates["prompt"])
    has_chat = "messages" in mapping.columns  # a template may name one message of a chat, but not all of it
    named = [
        (template, path, answer)
        for template in asking
        for path in template.paths
        for answer in answers
        if includes(path, answer) or (includes(answer, path) and not has_chat)
    ]
    gives_all_away = {answer for _, _, answer in named} == set(answers)
    for template, path, answer in named:
        if gives_all_away or steps_of(answer)[-1] in (*ANSWERS, *LIKELY_ANSWERS) and len(answer) > 1:
            is_guess = "prompt" in mapping.templates and "completion" not in mapping.templates
            other = " If another column is the answer, name it in data.completion." if is_guess else ""
            raise InputError(
                f"{sample.usual.place}: data.{template.field} names {{{path}}}, which holds the answer, "
                "so every prompt would give its answer away. For the braces themselves, write {{ }}, "
                f"as in {{{{{path}}}}}.{other}"
            )
