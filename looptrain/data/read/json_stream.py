"""Reading a JSON file one value at a time, so that an array of any length fits in memory.

The standard library parses each value. A streaming parser such as ijson gives no line numbers, rewrites
numbers such as 1e3, and refuses the NaN that Python and pandas write.
"""

import json
import re
from pathlib import Path
from typing import IO

from looptrain.data.read.decoding import CHUNK
from looptrain.data.read.json_values import DECODER, is_too_deep
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError
from looptrain.errors import InputError

# Whitespace, comments, and the Markdown code fence around JSON that was copied from a chatbot.
IGNORED_TEXT = re.compile(r"(?:[\s\ufeff]+|(?:#|//|```)[^\n]*)*+")


class JsonStream:
    """A position in a JSON file, with its line number."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._buffer, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Move to the next character that matters and return it, or "" at the end of the file."""
        while True:
            if ignored := IGNORED_TEXT.match(self._buffer, self._position):
                self._advance(ignored.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        found = self.peek() == character
        self._advance(self._position + found)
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
