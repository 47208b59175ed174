"""Formats that are trained without a chat template: plain text, labelled segments and token ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from looptrain.data.example import IGNORED
from looptrain.data.formats.chats import Fields
from looptrain.data.formats.records import DroppedRecord, PreferenceRecord, Record, TextRecord, TokensRecord
from looptrain.data.read.cells import as_structure, as_text, as_weight, excerpt, is_blank
from looptrain.data.read.row import RowError

TOKEN_LISTS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")


def text(fields: Fields) -> Record:
    """Read plain text, all of which is a target."""
    value = fields["text"]
    if isinstance(value, dict | list):
        raise RowError(f"the text is {excerpt(value)}. Write it as a string")
    return DroppedRecord("empty text") if is_blank(value) else TextRecord([(as_text(value), True)])


def segments(fields: Fields) -> Record:
    """Read pieces of text, each labelled as a target or not."""
    items = as_structure(fields["segments"], "the list of segments")
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and item.keys() >= {"text", "label"} for item in items
    ):
        raise RowError('the segments are malformed. Write each as {"text": ..., "label": true or false}')
    if not items:
        return DroppedRecord("empty text")
    return TextRecord(
        [(as_text(item["text"]), item["label"] in (True, "true")) for item in items], add_eos=False
    )


def tokenized(fields: Fields) -> Record:
    """Read token ids. A token is a target unless its label or one of the masks says otherwise."""
    lists = {name: as_structure(fields[name], name) for name in TOKEN_LISTS if fields.get(name) is not None}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if not isinstance(values, list) or len(values) != len(ids) or set(map(type, values)) - {int, bool}:
            raise RowError(f"{name} must be a list of whole numbers, one for each token. Correct it")
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise RowError("input_ids holds a number that is not a token id. Tokenize it again")
    labels, attended = lists.get("labels", ids), lists.get("attention_mask", [1] * len(ids))
    completion, assistant = (lists.get(name, attended) for name in ("completion_mask", "assistant_masks"))
    kept = [index for index, is_attended in enumerate(attended) if is_attended]
    if any(labels[i] not in (ids[i], IGNORED) for i in kept):
        raise RowError(f"a label is neither its own token nor {IGNORED}. Do not shift the labels")
    own = [1] * len(ids) if is_blank(fields.get("weights")) else _weights(fields["weights"], len(ids))
    weights = [own[i] if labels[i] != IGNORED and completion[i] and assistant[i] else 0 for i in kept]
    # `inspect --dump` writes `row_weight` for a prompt, which has no targets to carry its weight.
    row_weight = 1 if is_blank(fields.get("row_weight")) else _weights([fields["row_weight"]], 1)[0]
    return TokensRecord(
        [([ids[i] for i in kept], weights)],
        weight=row_weight,
        held_out=fields.get("split") == "eval",
        side=fields["side"] if fields.get("side") in ("chosen", "rejected") else None,
        continues=fields.get("continues") is True,
        changes={"padding was removed"} if len(kept) < len(ids) else set(),
    )


def _weights(cell: Any, count: int) -> list[Any]:
    values = as_structure(cell, "weights")
    weights = list(map(as_weight, values)) if isinstance(values, list) else []
    if len(weights) != count or None in weights:
        raise RowError("its weights must be numbers from 0 up, one for each token. Correct them")
    return weights


def join_continued_rows(records: Iterator[Record]) -> Iterator[Record]:
    """Join the lines that belong to one row. `inspect --dump` writes a line for each example of a row."""
    row: Record | None = None
    for record in records:
        if isinstance(record, TokensRecord) and record.continues and (joined := _joined(row, record)):
            row = joined
            continue
        if row:
            yield row
        row = record
    if row:
        yield row


def _joined(row: Record | None, line: TokensRecord) -> Record | None:
    if isinstance(row, PreferenceRecord):
        return replace(row, rejected=_joined(row.rejected, line) or row.rejected)
    if not isinstance(row, TokensRecord):
        return None
    if (row.side, line.side) == ("chosen", "rejected"):
        return PreferenceRecord(
            row, line, number=row.number, place=row.place, split_group=row.split_group, weight=row.weight
        )
    return replace(row, sequences=row.sequences + line.sequences)
