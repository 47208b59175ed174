"""SQuAD and the data sets that copy its shape: a context, a question and the answers that were accepted."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from looptrain.data.formats.chats import Fields, pair
from looptrain.data.formats.records import DroppedRecord, Record
from looptrain.data.read.cells import as_structure, as_text, excerpt, is_blank, parsed_if_json
from looptrain.data.read.row import Row, RowError

NESTING_KEYS = ("paragraphs", "qas")  # an article has paragraphs, and a paragraph has questions


def one_for_each_question(row: Row) -> Iterator[Row]:
    """Yield a flat row for each question of an article. Any other row is yielded as it is."""
    value = row.value
    if (
        not isinstance(value, dict)
        or not ("qas" in value or "paragraphs" in value)
        or not _has_questions(value)
    ):
        yield row
        return
    for number, question in enumerate(_questions(value), 1):
        yield Row(f"{row.place}, question {number}", question, row.changes)


def _has_questions(value: dict[str, Any]) -> bool:
    if isinstance(paragraphs := value.get("paragraphs"), list):
        return any(isinstance(paragraph, dict) and "qas" in paragraph for paragraph in paragraphs)
    return isinstance(value.get("qas"), list) and "context" in value


def _questions(value: Any) -> Iterator[Any]:
    key = next((key for key in NESTING_KEYS if isinstance(value.get(key), list)), None)
    if key is None:
        yield value
        return
    outer = {name: item for name, item in value.items() if name != key}
    for inner in value[key]:
        yield from _questions(outer | inner) if isinstance(inner, dict) else [inner]


def is_squad(fields: Fields, columns: dict[str, str]) -> bool:
    """Whether the answers are a choice of spans. Other lists and objects are answers to train whole."""
    answers = parsed_if_json(fields["answers"])
    first = answers[0] if isinstance(answers, list) and answers else answers
    if isinstance(first, dict):
        return "text" in first and ("answer_start" in first or (len(first) == 1 and "context" in columns))
    is_plural, picks_one = columns["answers"].lower().endswith("s"), "label" in columns
    return isinstance(answers, list) and "context" in columns and is_plural and not picks_one


def squad(fields: Fields) -> Record:
    """Read a question. Its prompt is the context and then the question, and its target the first answer."""
    answers = as_structure(fields["answers"], "the list of answers")
    answers = answers.get("text") if isinstance(answers, dict) else answers
    answers = [answers] if isinstance(answers, str) else answers or []
    if not isinstance(answers, list):
        raise RowError(f"the answers are {excerpt(answers)}. Write them as a list")
    texts = [as_text(answer.get("text") if isinstance(answer, dict) else answer) for answer in answers]
    if is_blank(fields["prompt"]):
        return DroppedRecord("empty prompt")
    if not texts:
        return DroppedRecord("a question that has no answer")
    if not is_blank(fields.get("context")):  # the context comes first, so that its questions share it
        fields = fields | {"prompt": fields["context"], "context": fields["prompt"]}
    record = pair(fields | {"completion": texts[0]})
    has_others = len(set(texts)) > 1
    return (
        replace(record, changes=record.changes | {"the first of several answers was taken"})
        if has_others
        else record
    )
