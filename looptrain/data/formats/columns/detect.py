"""Choosing how to read a file. Where its columns could mean two things, nothing is chosen."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import ends_with_a_prompt, is_chat
from looptrain.data.formats.columns.leftovers import media_among
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample, check_settings, fitting_mappings
from looptrain.data.formats.columns.options import labelled, position
from looptrain.data.formats.columns.paths import ABSENT, includes, lookup, steps_of
from looptrain.data.formats.columns.templates import ColumnTemplate
from looptrain.data.formats.known_formats import ANSWERS, LAST_RESORT, LIKELY_ANSWERS
from looptrain.data.formats.messages.turns import holds_messages
from looptrain.data.read.cells import PYTHON_OPENINGS, as_text, excerpt, is_flat, parsed_if_json
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import RowError
from looptrain.errors import InputError

_ANSWER_FIELDS = ("completion", "chosen", "answers", "tool_calls", "messages")
# Keys that show an object to be a record about the answer, and not JSON that the model should write.
_RECORD_KEYS = {"aliases", "normalized_aliases", "normalized_value", "answer_start", "spans"}


class NoReading(Exception):
    """Why a file cannot be read without asking."""


def detect(sample: Sample, settings: SourceSettings, kind: RowKind, is_format_1: bool) -> ColumnMapping:
    """The only mapping that fits these rows. `is_format_1` is for a run that was begun in that format."""
    check_settings(settings)
    for field, text in ("prompt", settings.prompt), ("completion", settings.completion):
        if text:
            ColumnTemplate(text, field, sample.values).refuse_mistakes(sample.values, sample.usual.place)
    mappings = fitting_mappings(sample, settings)
    if kind == "prompts":  # a pair's prompt is then read alone
        mappings = [mapping for mapping in mappings if mapping.format.priority < LAST_RESORT]
    if not is_format_1:
        mappings = _multiple_choice(sample, settings) or _whole_chats(mappings, sample) or mappings
    if not mappings:
        raise NoReading(media_among(sample.names, sample) or _why_none_fits(sample, settings))
    if len(mappings) > 1:
        raise NoReading("the columns could be read in more than one way")
    [mapping] = mappings
    _refuse_answer_in_prompt(mapping, sample, settings)
    if problem := _why_wrong(mapping, sample, settings):
        raise NoReading(problem)
    return mapping


def _whole_chats(mappings: list[ColumnMapping], sample: Sample) -> list[ColumnMapping]:
    """The reading as chats, where the other readings only repeat their prompts and answers."""
    parts = {
        each.columns.get(field, "") for each in mappings for field in ("prompt", "context", "completion")
    }

    def holds_all(column: str, row: dict[str, Any]) -> bool:
        text = as_text(parsed_if_json(row.get(column)))  # JSON, so each part is escaped alike
        return is_chat(text) and all(
            as_text([as_text(row.get(part)).strip()])[2:-2] in text for part in parts
        )

    return [
        mapping
        for mapping in (mappings if len(mappings) > 1 else ())
        if (column := mapping.columns.get("messages")) and all(holds_all(column, r) for r in sample.values)
    ]


def _multiple_choice(sample: Sample, settings: SourceSettings) -> list[ColumnMapping]:
    """The readings with lettered options, if one column lists options and the answers pick from them."""
    options, named = sample.options, settings.columns
    if not options or not (column := options.list_column) or settings.prompt:
        return []
    if named.get("options", column) != column or named.get("context") == column:
        return []
    rows = [row for row in sample.values if options.texts(row)]
    likely = [
        name for names in (ANSWERS, LIKELY_ANSWERS) for name in sample.filled if normalized(name) in names
    ]
    if settings.completion:
        likely = ColumnTemplate(settings.completion, "completion", sample.values).paths
    elif named.get("completion"):
        likely = [named["completion"]]
    picking = (p for p in likely if 2 * sum(options.names_one(lookup(r, p), r) for r in rows) > len(rows))
    # A column such as `solution` may be the answer, though another picks the option.
    if not (answer := next(picking, None)) or (answer != likely[0] and not settings.completion):
        return []
    columns = named | {"options": column, "completion": answer}
    mappings = fitting_mappings(sample, settings.model_copy(update={"columns": columns}))
    if len(mappings) != 1 or "prompt" not in mappings[0].columns:
        return []
    is_context = normalized(column) == "choices"
    if not is_context and _shows_options(mappings[0], sample):
        return []
    if all(as_text(lookup(row, answer)).strip() in options.texts(row) for row in rows):
        return [] if is_context and all(isinstance(row[column], list) for row in rows[:1]) else mappings
    return [replace(mappings[0], first_number=_first_number(answer, column, rows, settings))]


def _first_number(
    answer: str, column: str, rows: list[dict[str, Any]], settings: SourceSettings
) -> int | None:
    """What answers that are numbers count from. None if they are the options' labels already."""
    numbers = []  # each with the number of its options
    for row in rows:
        with suppress(RowError):  # which is reported when the row is converted
            number, labels = position(lookup(row, answer)), labelled(row[column])
            if number is not None and str(number) not in labels:
                numbers.append((number, len(labels)))
    if 2 * len(numbers) <= len(rows):
        return None
    fitting = [first for first in (0, 1) if all(first <= number < first + count for number, count in numbers)]
    if len(fitting) != 1 or settings.completion:
        raise NoReading(f"{excerpt(answer)} picks an option by a number, which may count from 0 or from 1")
    return fitting[0]


def _why_none_fits(sample: Sample, settings: SourceSettings) -> str:
    for path in filter(None, settings.columns.values()):
        if lookup(sample.usual.value, path) is ABSENT:
            return f"there is no column {excerpt(path)}"
    if settings.prompt and not settings.completion:
        return "no column is known to be the answer"
    return (
        "the columns fit no known format"
        if settings.format == "auto"
        else f"the rows are not {settings.format}"
    )


def _why_wrong(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> str | None:
    """Whether the names fit, but the values show that the reading would be wrong."""
    columns = mapping.columns
    guessed = {field: column for field, column in columns.items() if field not in settings.columns}
    is_guessed = "completion" in guessed or ("completion" in mapping.templates and "prompt" in guessed)
    if is_guessed and "prompt" in columns and _leaves_options_out(mapping, sample):
        return "the rows are multiple choice, and the prompt must have their options"
    if "completion" in guessed and any(map(_is_providers_reply, sample.at(columns["completion"]))):
        return f"{excerpt(columns['completion'])} is a provider's whole reply, and not its text"
    if "messages" in guessed and (answer := _answer_beside_chat(columns["messages"], sample)):
        return f"each chat ends with a prompt, and {excerpt(answer)} may be its answer"
    prompts = sample.at(guessed["prompt"]) if "prompt" in guessed and mapping.format.priority else []
    if prompts and all(isinstance(p, dict | list) and not _holds_chat(p) for p in prompts):
        return f"{excerpt(columns['prompt'])} is an object or a list, and not a prompt's text"
    # An instruction's `input` may well be JSON to work on. A context or a list of choices is not.
    is_context = "context" in guessed and "prompt" in columns
    for context in sample.at(columns["context"]) if is_context else ():
        if not is_flat(context) and (normalized(columns["context"]) != "input" or holds_messages(context)):
            return f"{excerpt(columns['context'])} holds objects, and not a context's text"
    return None


def why_no_text(
    mapping: ColumnMapping, sample: Sample, settings: SourceSettings, kind: RowKind
) -> str | None:
    """The problem, if brackets would be trained where a value inside them is probably meant."""
    for field in ("prompt", "context") if kind == "prompts" else ("prompt", "context", "completion"):
        cells = sample.at(column) if (column := mapping.columns.get(field)) else []
        if 2 * sum(map(_is_python_text, cells)) > len(cells):
            key = "completion" if field == "completion" else "prompt"
            return (
                f"{excerpt(column)} holds lists or objects as Python prints them. In data.{key}, "
                f"{{{column}.0}} or {{{column}.KEY}} takes a value from one, and {{{column}}} all of it"
            )
        is_guessed_answer = field == "completion" and field not in settings.columns
        if is_guessed_answer and 2 * sum(map(_lists_answers, cells)) > len(cells):
            return (
                f"{excerpt(column)} holds several answers, or a record about one. Name the part to train, "
                "or the column itself to train it as JSON"
            )
    return None


def _is_python_text(cell: object) -> bool:
    is_python = isinstance(cell, str) and cell.startswith(PYTHON_OPENINGS) and cell.endswith(("]", "}"))
    return is_python and not holds_messages(parsed_if_json(cell))


def _lists_answers(cell: object) -> bool:
    if isinstance(cell, list):
        return all(isinstance(item, str) for item in cell) and not holds_messages(cell)
    return isinstance(record := parsed_if_json(cell), dict) and not _RECORD_KEYS.isdisjoint(record)


def _is_providers_reply(value: object) -> bool:
    return any(
        lookup(value, path) is not ABSENT for path in ("choices.0.message", "candidates.0.content.parts")
    )


def _answer_beside_chat(column: str, sample: Sample) -> str | None:
    """The column of an answer, if no chat has an answer to its last prompt."""
    answer = next((name for name in sample.filled if normalized(name) in ANSWERS), None)
    return answer if answer and all(map(ends_with_a_prompt, sample.at(column))) else None


def _holds_chat(value: object) -> bool:
    return holds_messages(value) or (isinstance(value, dict) and "messages" in value)


def _leaves_options_out(mapping: ColumnMapping, sample: Sample) -> bool:
    """Whether the answer is one of the options' columns, or picks an option that the prompt does not show."""
    columns, template = mapping.columns, mapping.templates.get("completion")
    if not (options := sample.options):
        return False
    if columns.get("completion") in options.columns:
        return True
    if set(options.columns) <= set(columns.values()):
        return False
    answers = template.paths if template else [columns["completion"]]
    rows = [row for row in sample.values if options.texts(row)]
    picks = [row for row in rows if any(options.names_one(lookup(row, path), row) for path in answers)]
    return len(picks) > len(rows) / 2 and not _shows_options(mapping, sample)


def _shows_options(mapping: ColumnMapping, sample: Sample) -> bool:
    """Whether most prompts have their options in their own text."""
    rows = [(row, texts) for row in sample.values if sample.options and (texts := sample.options.texts(row))]
    prompts = ((as_text(lookup(row, mapping.columns["prompt"])), texts) for row, texts in rows)
    return 2 * sum(all(text in prompt for text in texts) for prompt, texts in prompts) >= len(rows)


def _refuse_answer_in_prompt(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> None:
    """Refuse a prompt or a system template that would give each row's answer away.

    A completion template may share a column with the prompt, as in "Define {word}" and "{word} is {meaning}".
    """
    answers = [mapping.columns[field] for field in _ANSWER_FIELDS if mapping.columns.get(field)]
    answers += mapping.templates["completion"].paths if "completion" in mapping.templates else []
    system = settings.system
    texts = [*system.values.values(), system.default] if isinstance(system, SystemByColumn) else [system]
    asking = [ColumnTemplate(text, "system", sample.values) for text in texts if text]
    asking += [mapping.templates["prompt"]] if "prompt" in mapping.templates else []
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
            is_guess = "prompt" in mapping.templates and not settings.completion
            other = " If another column is the answer, name it in data.completion." if is_guess else ""
            raise InputError(
                f"{sample.usual.place}: data.{template.field} names {{{path}}}, which holds the answer, "
                "so each row's target would stand in its own prompt. For the braces themselves, write {{ }}, "
                f"as in {{{{{path}}}}}.{other}"
            )
