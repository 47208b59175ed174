"""Rows from JSON: one per line, in an array, or in an array inside an object, whatever the suffix says.

The standard library parses each value. Arrow would invent keys and could not name a broken line. A streaming
parser such as ijson gives no line numbers, rewrites numbers such as 1e3, and refuses the NaN of pandas.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from looptrain.data.read.cells import DECODER, as_text, is_too_deep, parse_json
from looptrain.data.read.files import no_such_split, suffix_of
from looptrain.data.read.known_columns import KnownColumns, is_exchange, is_message, normalized
from looptrain.data.read.row import MAX_MESSAGES, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError
from looptrain.data.read.text_files import CHUNK, TextFile, bounded_lines
from looptrain.errors import InputError

_MAX_WRAPPED_CHARACTERS = 128_000_000  # an object that wraps the rows is parsed all at once
_WRAPPER_TOO_LARGE = (
    f"the object is larger than the limit of {_MAX_WRAPPED_CHARACTERS:,} characters. "
    "Save its rows as JSONL, or as a plain array"
)
_CHAT_KEYS = ("conversation", "chat", "dialog", "dialogue", "turns", "messages", "history")
# Whitespace, comments, and the Markdown code fence around JSON that was copied from a chatbot.
_IGNORED_TEXT = re.compile(r"(?:[\s\ufeff]+|(?:#|//|```)[^\n]*)*+")


class JsonStream:
    """Reads a JSON file one value at a time, so that an array of any length fits in memory."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._buffer, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Move to the next character that matters and return it, or "" at the end of the file."""
        while True:
            if ignored := _IGNORED_TEXT.match(self._buffer, self._position):
                self._advance(ignored.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        found = self.peek() == character
        if found:
            self._advance(self._position + 1)
        return found

    def read_value(self, limit: int = MAX_ROW_CHARACTERS, too_large: str = TOO_LARGE) -> Row:
        """Parse the next value. If it has over `limit` characters, `too_large` says what to do."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                # An error at the end of the buffer may only mean that the rest has not been read yet.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._position > limit:
                    raise InputError(f"{self.place}: {too_large}.") from None
                if not (unfinished and self._read_more()):
                    self._advance(error.pos)
                    raise InputError(f"{self.place}: not valid JSON ({error.msg}). Correct it.") from None
            except RecursionError:
                raise InputError(f"{self.place}: {TOO_DEEP}.") from None
        row = Row(self.place, value if end - self._position <= limit else RowError(too_large))
        self._advance(end)
        return row._replace(value=RowError(TOO_DEEP)) if is_too_deep(value) else row

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._buffer) - self._position))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def json_rows(file: TextFile, split: str, known: KnownColumns, needs_split: bool = False) -> Iterator[Row]:
    """Yield the rows of a JSON or JSONL file.

    `split` chooses if an object holds several arrays of rows. With `needs_split`, it must be one of them.
    """
    with file.open() as text:
        filled = (line for line in bounded_lines(text) if line is None or not _IGNORED_TEXT.fullmatch(line))
        first = next(filled, None)
        is_jsonl = first is not None and _is_jsonl([first, *islice(filled, 3)])
    with file.open() as text:
        if is_jsonl:
            if needs_split:
                raise no_such_split(file.path, split, [])
            for number, line in enumerate(bounded_lines(text), 1):
                if line is None or not _IGNORED_TEXT.fullmatch(line):
                    yield Row(f"{file.path}, line {number}", _parse_line(line))
            return
        stream = JsonStream(file.path, text)
        is_named_jsonl = suffix_of(file.path) in (".jsonl", ".ndjson")
        while start := stream.peek():
            if start == "[":
                if needs_split:
                    raise no_such_split(file.path, split, [])
                yield from _array_rows(stream)
            else:
                outer = stream.read_value(_MAX_WRAPPED_CHARACTERS, _WRAPPER_TOO_LARGE)
                keys = _keys_of_rows(outer.value, split, known, is_named_jsonl)
                if keys != [split] and needs_split:
                    raise no_such_split(file.path, split, keys)
                yield from _unwrap(outer, keys)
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
        row = stream.read_value()
        count += 1
        if conversation or (count == 1 and is_message(row.value)):
            conversation.append(row.value)
            if len(conversation) > MAX_MESSAGES:
                raise InputError(
                    f"{place}: the array is one chat, with more than the limit of {MAX_MESSAGES:,} messages. "
                    "Save each chat as a list of its own."
                )
        else:
            yield row._replace(place=f"{row.place} (row {count})")
        if not stream.skip(",") and stream.peek() != "]":
            raise InputError(f"{stream.place}: a comma or ] is missing. Is the file cut short?")
    if conversation:
        yield Row(place, conversation)


def _is_turn(item: Any) -> bool:
    """Whether an item is a chat message, with or without an id, and not an OpenAssistant row."""
    return isinstance(item, dict) and is_message({key: item[key] for key in item.keys() - {"message_id"}})


def _keys_of_rows(outer: Any, split: str, known: KnownColumns, is_named_jsonl: bool) -> list[str]:
    """The keys that hold rows in an object such as {"version": 1, "data": [...]}. [] if it is one row."""

    def is_chat(key: str, first: Any) -> bool:
        if is_exchange(first):  # {"conversations": [...]} in a .json file is more likely to be many chats
            return normalized(key) in _CHAT_KEYS or (is_named_jsonl and normalized(key) == "conversations")
        return is_message(first) or (known.match([key]) and _is_turn(first))

    arrays = {
        key: items
        for key, items in (outer.items() if isinstance(outer, dict) else ())
        if isinstance(items, list)
        and items
        and isinstance(items[0], dict | list)
        and not (key == "segments" or is_chat(key, items[0]))
    }
    if split in arrays:
        return [split]
    # The object may be a single row that has a list of texts in it, such as its sources. In that case a
    # `text` key in the list's items is not enough to make them the rows.
    first_items = {key: items[0] for key, items in arrays.items() if isinstance(items[0], dict)}
    is_row = bool(first_items) and known.match(
        outer.keys() - {key for key in arrays if known.match([key])}, ignore_generic=True
    )
    fitting = [key for key, first in first_items.items() if known.match(first, ignore_generic=is_row)]
    is_one_line = is_named_jsonl and first_items.keys() == arrays.keys()
    if fitting or not arrays or is_one_line or known.match(outer):
        return fitting
    has_chat = any(
        isinstance(items, list) and items and is_chat(key, items[0]) for key, items in outer.items()
    )
    return [] if has_chat else list(arrays)


def _unwrap(row: Row, keys: list[str]) -> Iterator[Row]:
    """Yield the rows under the only key, or the object itself if there is none."""
    if len(keys) > 1:
        raise InputError(f'{row.place}: {", ".join(keys)} all hold rows. Choose, as in split = "{keys[0]}".')
    for count, value in enumerate(row.value[keys[0]] if keys else [row.value], 1):
        place = f'{row.place} (row {count} of "{keys[0]}")' if keys else row.place
        fits = isinstance(value, RowError) or len(as_text(value)) <= MAX_ROW_CHARACTERS
        yield Row(place, value if fits else RowError(TOO_LARGE))
