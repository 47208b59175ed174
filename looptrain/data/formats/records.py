"""The kinds of record that a row becomes. Later stages see only these, and never the file's format."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from looptrain.data.example import Image, Side
from looptrain.data.read.row import Notice, Passage

# Every message has `role` and `content`. A tool's may add `name` and `tool_call_id`. An assistant's may add
# `reasoning`, `tool_calls`, `train` (False keeps it out of the loss) and `weight` (a factor on its loss).
Message = dict[str, Any]


def weight_of(message: Message) -> float:
    """An answer's weight in the loss, which is 0 if it is not trained."""
    return float(message.get("weight", 1)) if message.get("train", True) else 0.0


@dataclass(frozen=True, kw_only=True)
class Record:
    """What all kinds of record have in common."""

    number: int = 0  # the row's number in its source, from 1
    place: str = ""  # the file and line, for error messages
    changes: Set[str] = frozenset()  # how the row was altered, in phrases that the report counts
    split_group: str | None = None  # records with the same value are all trained on, or all held out
    side: Side | None = None
    weight: float = 1.0  # multiplies the loss of each of its targets
    is_prompt: bool = False  # the model will sample the answer, so the record needs none
    row_json: str = ""  # the row's columns, prompt and reference answer, for reward functions


@dataclass(frozen=True)
class ChatRecord(Record):
    """A conversation, to be rendered with the chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    system: str | None = None  # goes before the messages
    documents: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own `chat_template_kwargs`
    other_side_reasons: bool = False  # its pair's other answer has reasoning, so both enable thinking
    prefill: str = ""  # with `is_prompt`: the start of the answer, which the model continues
    # Once they are opened: each image by its hash, with the text that stands for it.
    images: Mapping[str, tuple[Image, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class PairRecord(ChatRecord):
    """One prompt and at most one plain answer, which can also be trained without a chat template."""


@dataclass(frozen=True)
class TextRecord(Record):
    """Text that is trained as it is, without a chat template."""

    segments: list[tuple[str, bool]]  # each piece of the text, and whether it is a target
    add_eos: bool = True


@dataclass(frozen=True)
class TokensRecord(Record):
    """A row that is already tokenized."""

    sequences: list[tuple[list[int], Sequence[float]]]  # token ids, and their weights: 0 is not a target
    held_out: bool = False  # marked as `eval` by `inspect --dump`
    continues: bool = False  # belongs to the same row as the record before it


@dataclass(frozen=True)
class PreferenceRecord(Record):
    """Two answers to one prompt, each as a record of its own."""

    chosen: Record
    rejected: Record


@dataclass(frozen=True)
class PassageRecord(Record):
    """A piece of a text file, to be cut into blocks of `max_length` tokens."""

    passage: Passage


@dataclass(frozen=True)
class DroppedRecord(Record):
    """A valid row with nothing to train on. It is only counted."""

    reason: str


@dataclass(frozen=True)
class ErrorRecord(Record):
    """A broken row. `data.bad_rows` decides whether it stops the run or is skipped."""

    problem: str
    notice: Notice | None = None  # a warning to show if it is skipped
