"""memory.json: the settings found for this hardware, so that a later start need not search again."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from looptrain.storage.files import read_json, write_json


@dataclass(frozen=True)
class Budget:
    tokens: int  # in one micro-batch
    recomputed_layers: int


@dataclass(frozen=True)
class MemoryRecord:
    budget: Budget
    compile: bool | None = None  # whether compiling was faster; None unless it was timed
    measured: bool = False  # the settings come from timing trials
    after_failure: bool = False  # memory ran out with a larger budget
    cache_bytes: int | None = None  # the most that the sampler's cache may take


def read_record(path: Path, conditions: list[Any]) -> MemoryRecord | None:
    """The record, if it can be read and was made under the same conditions."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = read_json(path)
        if stored["for"] == conditions:
            names = "compile", "measured", "after_failure", "cache_bytes"
            flags = {name: stored[name] for name in names if name in stored}
            # A run from a release that never compiled by itself goes on as it began.
            return MemoryRecord(Budget(**stored["budget"]), **{"compile": False} | flags)
    return None


def write_record(path: Path, conditions: list[Any], record: MemoryRecord) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"for": conditions, **asdict(record)})
