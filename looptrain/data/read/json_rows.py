"""Rows from JSON: one a line, in an array, or in an array inside an object, whatever the suffix says."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from looptrain.data.formats.known_formats import besides_text
from looptrain.data.formats.messages import is_message
from looptrain.data.read.files import CHUNK, bounded_lines, open_text
from looptrain.data.records import (
    DECODER,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    RowError,
    as_text,
    parse_json,
    too_deep,
)
from looptrain.errors import InputError

MAX_WRAPPED_CHARACTERS = 128_000_000  # an object around the rows is parsed whole
# Comments, and the fence around JSON that was copied from a chat, count as space.
_SPACE = re.compile(r"(?:[\s\ufeff]+|(?:#|//|```)[^\n]*)*+")


def json_rows(
    path: Path, split: str, known: Callable[[Iterable[str]], bool], notices: list[str]
) -> Iterator[Row]:
    """`known` says whether some column names make a format."""
    with open_text(path, []) as file:
        filled = (line for line in bounded_lines(file) if line is None or not _SPACE.fullmatch(line))
        first = next(filled, None)
        is_lines = first is not None and _is_lines([first, *islice(filled, 3)])
    with open_text(path, notices) as file:
        if is_lines:
            for number, line in enumerate(bounded_lines(file), 1):
                if line is None or not _SPACE.fullmatch(line):
                    yield Row(f"{path}, line {number}", _parse(line))
            return
        scanner = _Scanner(path, file)
        while start := scanner.peek():
            if start == "[":
                yield from _array(scanner)
            else:
                yield from _unwrap(scanner.value(MAX_WRAPPED_CHARACTERS), split, known)
            scanner.skip(",")


def _parse(line: str | None) -> Any:
    try:
        # Files that were joined with `cat` have a byte-order mark at each joint.
        return RowError(TOO_LARGE) if line is None else parse_json(line.strip().strip("\ufeff,"))
    except RowError as error:
        return error


def _is_lines(head: list[str | None]) -> bool:
    whole = [isinstance(_parse(line), dict | list) for line in head]
    opening = (head[0] or "").strip()
    opens_document = opening in ("{", "[") or opening.endswith(("[", ",")) or opening.startswith("[")
    return len(head) > 1 and (whole[0] or (any(whole) and not opens_document))


class _Scanner:
    """Reads one value after another, so that an array of any length fits in memory."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._advance(self._at + found)
        return found

    def value(self, limit: int) -> Row:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if unfinished and len(self._text) - self._at > limit:
                    raise InputError(f"{self.place}: {TOO_LARGE}, or save the file as JSONL.") from None
                if not (unfinished and self._read_more()):
                    self._advance(error.pos)
                    raise InputError(f"{self.place}: not valid JSON ({error.msg}). Correct it.") from None
            except RecursionError:
                raise InputError(f"{self.place}: {TOO_DEEP}.") from None
        row = Row(self.place, value if end - self._at <= limit else RowError(TOO_LARGE))
        self._advance(end)
        return row._replace(value=RowError(TOO_DEEP)) if too_deep(value) else row

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _array(scanner: _Scanner) -> Iterator[Row]:
    conversation: list[Any] = []
    place, count = scanner.place, 0
    scanner.skip("[")
    while not scanner.skip("]"):
        row = scanner.value(MAX_ROW_CHARACTERS)
        count += 1
        if conversation or (count == 1 and is_message(row.value)):
            conversation.append(row.value)
        else:
            yield row._replace(place=f"{row.place} (row {count})")
        if not scanner.skip(",") and scanner.peek() != "]":
            raise InputError(f"{scanner.place}: a comma or ] is missing. Is the file cut short?")
    if conversation:
        yield Row(place, conversation)


def _is_turn(item: Any) -> bool:
    """A message with an id of its own, and no parent as a thread's node has."""
    return isinstance(item, dict) and is_message({key: item[key] for key in item.keys() - {"message_id"}})


def _unwrap(row: Row, split: str, known: Callable[[Iterable[str]], bool]) -> Iterator[Row]:
    """The rows inside an object such as {"version": 1, "data": [...]}, or else the object itself."""
    arrays = {
        key: items
        for key, items in (row.value.items() if isinstance(row.value, dict) else ())
        if isinstance(items, list)
        and items
        and isinstance(items[0], dict | list)
        and not (is_message(items[0]) or key == "segments" or (known([key]) and _is_turn(items[0])))
    }
    # An object that is a row by itself may list texts too, such as its sources.
    listed = {key: items[0] for key, items in arrays.items() if isinstance(items[0], dict)}
    is_row = bool(listed) and known(besides_text(row.value.keys() - {key for key in arrays if known([key])}))
    fitting = [key for key, first in listed.items() if known(besides_text(first) if is_row else first)]
    keys = [split] if split in arrays else fitting or ([] if not arrays or known(row.value) else list(arrays))
    if len(keys) > 1:
        raise InputError(
            f'{row.place}: rows stand under {", ".join(keys)}. Choose, as in split = "{keys[0]}".'
        )
    for count, value in enumerate(arrays[keys[0]] if keys else [row.value], 1):
        place = f'{row.place} (row {count} of "{keys[0]}")' if keys else row.place
        yield Row(place, value if len(as_text(value)) <= MAX_ROW_CHARACTERS else RowError(TOO_LARGE))
