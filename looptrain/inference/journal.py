"""The predictions so far, kept beside the output so that a killed `predict` continues."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from looptrain.inference.predictor import Prediction
from looptrain.storage.files import flush, write_text


@dataclass(frozen=True)
class Journal:
    """Its first line is a hash of all that decides the predictions. Each other line is one round of rows."""

    path: Path
    key: str

    def resume(self) -> int | None:
        """The number of rows that are done. None where a journal of other work had to be discarded."""
        if not self.path.exists():
            write_text(self.path, f"{self.key}\n")
            return 0
        with self.path.open("r+b") as file:
            if file.readline().strip() == self.key.encode():
                done, end = 0, file.tell()
                for line in file:
                    try:
                        done, end = done + len(json.loads(line[: line.index(b"\n")])), end + len(line)
                    except ValueError:  # a kill cut it short
                        break
                file.truncate(end)
                return done
        write_text(self.path, f"{self.key}\n")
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
