"""What `predict` keeps beside its output: a copy of the rows, and the predictions so far."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from looptrain.data.formats.records import Record
from looptrain.inference.predictor import Prediction
from looptrain.storage.files import flush, write_text

PromptRow = tuple[dict[str, Any], Record]  # a row's own columns, and its prompt


class RowCopy:
    """The rows as they were read, in a file without a name. Only this process can have written to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.count, self.digest = 0, ""

    def fill(self, rows: Iterable[PromptRow]) -> None:
        self._file, digest = TemporaryFile(dir=self._folder), hashlib.sha256()  # noqa: SIM115 - see `close`
        for columns, record in rows:
            pickle.dump((columns, record), self._file)
            digest.update(ascii(columns).encode())
            self.count += 1
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[PromptRow]:
        """From the first row. Only the newest iterator may be used."""
        if self._file:
            self._file.seek(0)
            yield from (pickle.load(self._file) for _ in range(self.count))

    def close(self) -> None:
        if self._file:
            self._file.close()


@dataclass(frozen=True)
class Journal:
    """Lets a killed `predict` continue.

    Its first line is a hash of all that decides the predictions. Each other line is one round of rows.
    """

    path: Path

    def resume(self, key: str) -> int | None:
        """The number of rows that are done. None where a journal of other work had to be discarded."""
        if not self.path.exists():
            write_text(self.path, f"{key}\n")
            return 0
        with self.path.open("r+b") as file:
            if file.readline().strip() == key.encode():
                done, end = 0, file.tell()
                for line in file:
                    try:
                        done, end = done + len(json.loads(line[: line.index(b"\n")])), end + len(line)
                    except ValueError:  # a kill cut it short
                        break
                file.truncate(end)
                return done
        write_text(self.path, f"{key}\n")
        return None

    def append(self, predictions: list[Prediction]) -> None:
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(predictions) + "\n")
        flush(self.path)

    def __iter__(self) -> Iterator[Prediction]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from map(Prediction._make, json.loads(line))
