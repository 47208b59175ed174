"""Rows from JSON: one a line, in an array, or in an array inside an object, whatever the suffix says."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from looptrain.data.read.cells import as_text
from looptrain.data.read.decoding import TextFile, bounded_lines
from looptrain.data.read.json_stream import IGNORED_TEXT, JsonStream
from looptrain.data.read.json_values import parse_json
from looptrain.data.read.known_columns import KnownColumns, is_message
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError
from looptrain.errors import InputError

MAX_WRAPPED_CHARACTERS = 128_000_000  # an object that wraps the rows is parsed all at once


def json_rows(file: TextFile, split: str, known: KnownColumns) -> Iterator[Row]:
    """Yield the rows of a JSON or JSONL file. `split` chooses if an object holds several arrays of rows."""
    with file.open() as text:
        filled = (line for line in bounded_lines(text) if line is None or not IGNORED_TEXT.fullmatch(line))
        first = next(filled, None)
        is_jsonl = first is not None and _is_jsonl([first, *islice(filled, 3)])
    with file.open() as text:
        if is_jsonl:
            for number, line in enumerate(bounded_lines(text), 1):
                if line is None or not IGNORED_TEXT.fullmatch(line):
                    yield Row(f"{file.path}, line {number}", _parse_line(line))
            return
        stream = JsonStream(file.path, text)
        while start := stream.peek():
            if start == "[":
                yield from _array_rows(stream)
            else:
                yield from _unwrap(stream.read_value(MAX_WRAPPED_CHARACTERS), split, known)
            stream.skip(",")


def _parse_line(line: str | None) -> Any:
    """The line's value, or the RowError that says why it has none."""
    try:
        # Concatenated files may have a byte-order mark at the start of any line.
        return RowError(TOO_LARGE) if line is None else parse_json(line.strip().strip("\ufeff,"))
    except RowError as error:
        return error


def _is_jsonl(head: list[str | None]) -> bool:
    """Whether the first lines are separate JSON values, and not the start of one long value."""
    is_complete = [isinstance(_parse_line(line), dict | list) for line in head]
    opening = (head[0] or "").strip()
    opens_document = opening in ("{", "[") or opening.endswith(("[", ",")) or opening.startswith("[")
    return len(head) > 1 and (is_complete[0] or (any(is_complete) and not opens_document))


def _array_rows(stream: JsonStream) -> Iterator[Row]:
    """Yield each item of an array as a row. An array of chat messages is one row."""
    conversation: list[Any] = []
    place, count = stream.place, 0
    stream.skip("[")
    while not stream.skip("]"):
        row = stream.read_value(MAX_ROW_CHARACTERS)
        count += 1
        if conversation or (count == 1 and is_message(row.value)):
            conversation.append(row.value)
        else:
            yield row._replace(place=f"{row.place} (row {count})")
        if not stream.skip(",") and stream.peek() != "]":
            raise InputError(f"{stream.place}: a comma or ] is missing. Is the file cut short?")
    if conversation:
        yield Row(place, conversation)


def _is_turn(item: Any) -> bool:
    """Whether an item is a chat message, with or without an id, and not an OpenAssistant row."""
    return isinstance(item, dict) and is_message({key: item[key] for key in item.keys() - {"message_id"}})


def _unwrap(row: Row, split: str, known: KnownColumns) -> Iterator[Row]:
    """Yield the rows inside an object such as {"version": 1, "data": [...]}, or else the object itself."""
    arrays = {
        key: items
        for key, items in (row.value.items() if isinstance(row.value, dict) else ())
        if isinstance(items, list)
        and items
        and isinstance(items[0], dict | list)
        and not (is_message(items[0]) or key == "segments" or (known.match([key]) and _is_turn(items[0])))
    }
    # The object may be a single row that has a list of texts in it, such as its sources. In that case a
    # `text` key in the list's items is not enough to make them the rows.
    first_items = {key: items[0] for key, items in arrays.items() if isinstance(items[0], dict)}
    is_row = bool(first_items) and known.match(
        row.value.keys() - {key for key in arrays if known.match([key])}, ignore_generic=True
    )
    fitting = [key for key, first in first_items.items() if known.match(first, ignore_generic=is_row)]
    if split in arrays:
        keys = [split]
    else:
        keys = fitting or ([] if not arrays or known.match(row.value) else list(arrays))
    if len(keys) > 1:
        raise InputError(
            f'{row.place}: rows stand under {", ".join(keys)}. Choose, as in split = "{keys[0]}".'
        )
    for count, value in enumerate(arrays[keys[0]] if keys else [row.value], 1):
        place = f'{row.place} (row {count} of "{keys[0]}")' if keys else row.place
        yield Row(place, value if len(as_text(value)) <= MAX_ROW_CHARACTERS else RowError(TOO_LARGE))
