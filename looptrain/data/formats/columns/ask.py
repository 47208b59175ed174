"""The message for a file that cannot be read without asking: its columns, and lines that have been tried."""

import json
import re
from dataclasses import dataclass
from itertools import islice

from looptrain.config.load import toml_value
from looptrain.config.schema import SourceSettings
from looptrain.data.formats.columns.detect import Doubt, detect
from looptrain.data.formats.columns.mappings import Sample
from looptrain.data.formats.columns.notices import loses_context, structure_as_text
from looptrain.data.formats.columns.proposals import Proposal, may_be_trained, proposals
from looptrain.data.formats.converter import RowConverter
from looptrain.data.formats.known_formats import ANSWERS
from looptrain.data.formats.messages.content import ANSWER_AS_JSON, OBJECT_AS_JSON
from looptrain.data.formats.messages.turns import role_named
from looptrain.data.formats.records import ChatRecord, ErrorRecord, Message, Record, TextRecord
from looptrain.data.read.cells import as_text, excerpt
from looptrain.data.read.known_columns import CONTENT_KEYS, ROLE_KEYS, is_group_id, is_message, normalized
from looptrain.errors import InputError

_MAX_OFFERS = 6
_MAX_TRIALS = 24
_COLUMNS_SHOWN = 30
_CHARACTERS_SHOWN = 300
_READING_KEYS = ("format", "columns", "prompt", "completion")
_EXAMPLE = """\
No line of settings reads these rows well. Write a function that makes a prompt and its answer of each row, \
and name it under [data], as in transform = "prep.py:rows". In prep.py:

    def rows(row):  # it may also return {"messages": [...]}, a list of rows, or None to drop the row
        return {"prompt": row[FIRST], "completion": row[LAST]}"""
_EXAMPLE_FOR_A_LOG = """\
Each row is one message, and no line of settings joins them. Write a function that does, and name it under \
[data] with transform = "prep.py:rows", train_on = "last" and split_by = "prompt". In prep.py:

    chats = {{}}

    def rows(row):  # each answer becomes a row, with {context}
        chat = chats.setdefault({chat}, [])
        chat.append({message})
        return {{"messages": {kept}}} if chat[-1]["role"] == {answerer} else None"""


@dataclass(frozen=True)
class Offer:
    """Keys of `[data]` that read the sample without a fault, and what they make of its first row."""

    settings: Proposal
    preview: list[str]

    def as_toml(self) -> list[str]:
        return [f"{key} = {toml_value(value)}" for key, value in self.settings.items()]


class UnclearColumns(InputError):
    """A file's columns could mean several things, or nothing that is known."""

    def __init__(self, description: str, remedy: str, offers: list[Offer]) -> None:
        super().__init__(f"{description}\n{remedy}")
        self.description, self.remedy, self.offers = description, remedy, offers

    def in_a_mixture(self) -> InputError:
        remedy = self.remedy.replace("under [data]", "under this source's [[data.sources]]")
        return InputError(f"{self.description}\n{remedy}")

    def in_eval_path(self) -> InputError:
        """A line that reads this file would also apply to the training data."""
        return InputError(
            f"{self.description}\nRows for evaluation are read with the settings of the training data. Give "
            "them its columns, or write a data.transform that reads both."
        )


def ask(doubt: Doubt, sample: Sample, settings: SourceSettings) -> UnclearColumns:
    """The error that shows a row's columns, and each line that would read them with what it gives."""
    offers: list[Offer] = []
    for_a_log = _example_for_a_log(sample)
    for proposal in () if for_a_log else islice(proposals(sample, doubt.readings), _MAX_TRIALS):
        offer = _shortest_offer(proposal, sample, settings)
        if offer and len(offers) < _MAX_OFFERS and all(offer.preview != other.preview for other in offers):
            offers.append(offer)
    row = sample.usual
    made_by = f" {settings.transform} returns these columns:" if settings.transform else " The columns are:"
    lines = [f"{row.place}: {doubt.problem}.{made_by}"]
    lines += [
        f"  {excerpt(name)}: {excerpt(value)}" for name, value in islice(row.value.items(), _COLUMNS_SHOWN)
    ]
    if len(row.value) > _COLUMNS_SHOWN:
        lines.append(f"  and {len(row.value) - _COLUMNS_SHOWN:,} more")
    if any(re.search(r"\s.*[.?!]$|.{80}", name) for name in sample.names):
        lines.append("If those names are really the first row, add a line of column names above it.")
    if any(re.search(r"\d{4}", name) for name in sample.names):
        lines.append("If those names are really a title, remove it, or name the real ones in data.columns.")
    description = "\n".join(lines)
    if not offers:
        return UnclearColumns(description, for_a_log or _example(sample), [])
    replaced = [
        key for key in _READING_KEYS if getattr(settings, key) and any(key in o.settings for o in offers)
    ]
    in_place = f", in place of your {' and '.join(replaced)}" if replaced else ""
    lines = [f"Add {'one of these' if len(offers) > 1 else 'this'} under [data]{in_place}:"]
    for offer in offers:
        lines += ["", *(f"  {line}" for line in offer.as_toml()), *(f"  # {line}" for line in offer.preview)]
    lines += ["", "For any other reading, data.transform names a function of yours: see docs/data.md."]
    return UnclearColumns(description, "\n".join(lines), offers)


def _example(sample: Sample) -> str:
    row = sample.usual.value
    texts = [name for name in row if isinstance(row[name], str) and may_be_trained(name, sample)]
    first, last = (_quoted(texts[at] if len(texts) > 1 else "...") for at in (0, -1))
    return re.sub("FIRST|LAST", lambda found: first if found[0] == "FIRST" else last, _EXAMPLE)


def _example_for_a_log(sample: Sample) -> str | None:
    """A transform for rows that are each one message, if these are such rows."""
    row = sample.usual.value
    chat = next((name for name in row if is_group_id(name)), None)
    role, text = (next((n for n in row if normalized(n) in keys), None) for keys in (ROLE_KEYS, CONTENT_KEYS))
    if whole := next((name for name in row if is_message(row[name]) and "role" in row[name]), None):
        message, roles = f"row[{_quoted(whole)}]", sample.at(f"{whole}.role")
    elif role and text:
        message, roles = f'{{"role": row[{_quoted(role)}], "content": row[{_quoted(text)}]}}', sample.at(role)
    else:
        return None
    names = {role_named(name): name for name in map(as_text, roles)}
    if not names.keys() >= {"user", "assistant"}:
        return None
    return _EXAMPLE_FOR_A_LOG.format(
        chat=f"row[{_quoted(chat)}]" if chat else '"all"',
        kept="chat" if chat else "chat[-2:]",
        context="its chat so far" if chat else "the message before it",
        message=message,
        answerer=_quoted(names["assistant"]),
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _shortest_offer(proposal: Proposal, sample: Sample, settings: SourceSettings) -> Offer | None:
    """Try the proposal beside the user's own settings, and with fewer keys if those give the same rows."""
    if settings.prompt and "prompt" in proposal.get("columns", proposal):  # keep what the user has written
        proposal = _without(proposal, "prompt", "context")
    if settings.completion and "completion" in proposal.get("columns", proposal):
        proposal = _without(proposal, "completion")
    for extra in {}, {"format": "auto"}, {"format": "auto", "columns": {}}:
        whole = extra | proposal
        if not (records := _tried(whole, sample, settings)):
            continue
        shorter = {key: value for key, value in whole.items() if key != "completion"}
        is_enough = "prompt" in shorter and _tried(shorter, sample, settings) == records
        return Offer(shorter if is_enough else whole, _preview(records[0]))
    return None


def _without(proposal: Proposal, *fields: str) -> Proposal:
    return {
        key: {field: path for field, path in value.items() if field not in fields}
        if key == "columns"
        else value
        for key, value in proposal.items()
        if key not in fields
    }


def _tried(proposal: Proposal, sample: Sample, settings: SourceSettings) -> list[Record]:
    """The sample's trainable records under these settings, or none if the settings would fail on it."""
    has_own_prompt, settings = bool(settings.prompt), settings.model_copy(update=proposal)
    try:
        mapping = detect(sample, settings)
    except InputError:
        return []
    if isinstance(mapping, Doubt):
        return []
    converter = RowConverter(mapping, settings, sample.values, verdicts=False)
    records = list(mapping.format.combine_rows(converter.record(0, row) for row in sample.rows))
    broken = sum(isinstance(record, ErrorRecord) for record in records)
    # A column that is named `answer` may hold JSON on purpose. One that we only picked may not.
    is_named = normalized(mapping.columns.get("completion", "")) in ANSWERS
    unwanted = {OBJECT_AS_JSON} if is_named else {OBJECT_AS_JSON, ANSWER_AS_JSON}
    if structure_as_text(mapping, sample) or (not has_own_prompt and loses_context(mapping, sample)):
        return []
    if broken > (len(records) / 2 if settings.bad_rows == "skip" else 0) or any(
        r.changes & unwanted for r in records
    ):
        return []
    trainable = [record for record in records if _preview(record)]
    return trainable if len(trainable) * 2 >= len(records) else []


def _preview(record: Record) -> list[str]:
    """What a record would train, in a line or two. There are none if it would train nothing."""
    if isinstance(record, TextRecord):
        return [f"trains the whole text: {_shortened(''.join(text for text, _ in record.segments))}"]
    if not isinstance(record, ChatRecord):
        return []
    answers = [
        index
        for index, message in enumerate(record.messages)
        if index and message["role"] == "assistant" and message.get("train", True) and _text(message).strip()
    ]
    if not answers:
        return []
    prompt, answer = (_shortened(_text(record.messages[at])) for at in (answers[0] - 1, answers[0]))
    more = f", and {len(answers) - 1} more" if len(answers) > 1 else ""
    return [f"gives the prompt {prompt}", f"and the answer {answer}{more}"]


def _text(message: Message) -> str:
    calls = [
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    ]
    return " ".join(filter(None, [message["content"], *calls]))


def _shortened(text: str) -> str:
    """Both ends of a long text, since a question or its options often come last."""
    half = _CHARACTERS_SHOWN // 2
    return json.dumps(
        f"{text[:half]} ... {text[-half:]}" if len(text) > 2 * half else text, ensure_ascii=False
    )
