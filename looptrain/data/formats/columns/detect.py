"""Choosing how to read a file. Where its columns could mean two things, nothing is chosen."""

from dataclasses import dataclass

from looptrain.config.schema import SourceSettings, SystemByColumn
from looptrain.data.formats.chats import ends_with_a_prompt
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample, check_settings, fitting_mappings
from looptrain.data.formats.columns.paths import ABSENT, includes, lookup, steps_of
from looptrain.data.formats.columns.templates import ColumnTemplate
from looptrain.data.formats.known_formats import ANSWERS, LIKELY_ANSWERS, PROMPTS
from looptrain.data.formats.messages.turns import holds_messages, role_named
from looptrain.data.read.cells import as_text, excerpt, is_flat
from looptrain.data.read.known_columns import ROLE_KEYS, normalized
from looptrain.errors import InputError

_ASKING_COLUMNS = {*PROMPTS, "instruction", "input"}
_ANSWERING_COLUMNS = {*ANSWERS, "label", "summary", "translation", "code", "sql"}
_ANSWER_FIELDS = ("completion", "chosen", "answers", "tool_calls", "messages")
_AMBIGUOUS = "the columns could be read in more than one way"


@dataclass(frozen=True)
class Doubt:
    """Why a file cannot be read without asking, and the readings that were left."""

    problem: str
    readings: list[dict[str, str]]  # each as `data.columns` would say it


def detect(sample: Sample, settings: SourceSettings) -> ColumnMapping | Doubt:
    """The only mapping that fits these rows, if there is no doubt that it is the one that is meant."""
    check_settings(settings)
    for field, text in ("prompt", settings.prompt), ("completion", settings.completion):
        if text:
            ColumnTemplate(text, field, sample.values).refuse_mistakes(sample.values, sample.usual.place)
    mappings = fitting_mappings(sample, settings)
    if not mappings:
        return Doubt(_why_none_fits(sample, settings), [])
    if len(mappings) > 1:
        return Doubt(_AMBIGUOUS, [mapping.columns for mapping in mappings])
    [mapping] = mappings
    _refuse_answer_in_prompt(mapping, sample, settings)
    return _doubt_about(mapping, sample, settings) or mapping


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


def _doubt_about(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> Doubt | None:
    """Whether the names fit, but the values or the other columns show that the reading would be wrong."""
    columns = mapping.columns
    guessed = {field: column for field, column in columns.items() if field not in settings.columns}
    if mapping.format.name == "text":
        return _doubt_about_text(columns["text"], sample) if settings.format == "auto" and guessed else None
    is_guessed = "completion" in guessed or ("completion" in mapping.templates and "prompt" in guessed)
    if is_guessed and "prompt" in columns and _leaves_options_out(mapping, sample):
        return Doubt("the rows are multiple choice, and the prompt must have their options", [])
    if "completion" in guessed and any(map(_is_providers_reply, sample.at(columns["completion"]))):
        return Doubt(f"{excerpt(columns['completion'])} is a provider's whole reply, and not its text", [])
    if "messages" in guessed and (answer := _answer_beside_chat(columns["messages"], sample)):
        return Doubt(f"each chat ends with a prompt, and {excerpt(answer)} may be its answer", [])
    prompts = sample.at(guessed["prompt"]) if "prompt" in guessed and mapping.format.priority else []
    if prompts and all(isinstance(p, dict | list) and not _holds_chat(p) for p in prompts):
        return Doubt(f"{excerpt(columns['prompt'])} is an object or a list, and not a prompt's text", [])
    # An instruction's `input` may well be JSON to work on. A context or a list of choices is not.
    is_context = "context" in guessed and "prompt" in columns
    for context in sample.at(columns["context"]) if is_context else ():
        if not is_flat(context) and (normalized(columns["context"]) != "input" or holds_messages(context)):
            return Doubt(f"{excerpt(columns['context'])} holds objects, and not a context's text", [])
    return None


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


def _doubt_about_text(text: str, sample: Sample) -> Doubt | None:
    readings = [{"text": text}]
    for other in sample.filled:  # beside a column such as `label`, `text` may be one half of a pair
        if normalized(other) in _ASKING_COLUMNS:
            readings.append({"prompt": other, "completion": text})
        elif normalized(other) in _ANSWERING_COLUMNS:
            readings.append({"prompt": text, "completion": other})
        elif normalized(other) in ROLE_KEYS and {"user", "assistant"} <= _roles(sample.at(other)):
            return Doubt("each row is one message of a chat, and not a text", [])
    return Doubt(_AMBIGUOUS, readings) if len(readings) > 1 else None


def _roles(names: list[object]) -> set[str | None]:
    return {role_named(as_text(name)) for name in names}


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
    shown = [
        row for row in rows if all(t in as_text(lookup(row, columns["prompt"])) for t in options.texts(row))
    ]
    return len(picks) > len(rows) / 2 and len(shown) < len(rows) / 2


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
    is_chat = "messages" in mapping.columns  # a template may name one message of a chat, but not all of it
    named = [
        (template, path, answer)
        for template in asking
        for path in template.paths
        for answer in answers
        if includes(path, answer) or (includes(answer, path) and not is_chat)
    ]
    gives_all_away = {answer for _, _, answer in named} == set(answers)
    for template, path, answer in named:
        if gives_all_away or steps_of(answer)[-1] in (*ANSWERS, *LIKELY_ANSWERS) and len(answer) > 1:
            other = " If another column is the answer, name it in data.completion."
            raise InputError(
                f"{sample.usual.place}: data.{template.field} names {{{path}}}, which holds the answer, "
                "so each row's target would stand in its own prompt. For the braces themselves, write {{ }}, "
                f"as in {{{{{path}}}}}.{other * ('prompt' in mapping.templates and not settings.completion)}"
            )
