"""The reference model's log-probabilities: computed once from the starting weights, and then kept.

No second model is ever loaded, whether the run started from a base, an adapter or a checkpoint.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from looptrain.batching.plan import Group, examples_of
from looptrain.data.example import Example
from looptrain.errors import InputError
from looptrain.methods.context import Context, Rows
from looptrain.model.policy import Policy
from looptrain.storage.files import write_bytes
from looptrain.terminal import progress

NO_REFERENCE = "method.name: it reads the reference model. Set uses_reference = True in its class."
_SECONDS_BETWEEN_SAVES = 60
_ROUNDING = 1e-3
Sums = dict[int, float]  # by each example's content key


class ReferenceFile(NamedTuple):
    """Where a training run keeps the values, so that computing them can be stopped and continued."""

    path: Path
    is_resumed: bool
    stop_before: Callable[[float], None]  # raises Stopped if these seconds would pass the time limit


class Reference:
    """Gives the summed log-probability of an example's targets under the model as the run began."""

    def __init__(self, is_used: bool) -> None:
        self._is_used = is_used
        self._sums: Sums | None = None

    def __getitem__(self, example: Example) -> float:
        if not self._is_used:
            raise InputError(NO_REFERENCE)
        # The memory trials come before `fill`, and use made-up examples.
        return 0.0 if self._sums is None else self._sums[example.key]

    def fill(
        self,
        policy: Policy,
        context: Context,
        all_rows: Sequence[Rows],
        groups_of: Callable[[Rows], list[Group]],
        file: ReferenceFile | None = None,
    ) -> None:
        """Compute the values that the file lacks, or all if it is damaged. Call it on every rank.

        The rows are batched as their steps will be, so that the first step rounds as its reference did.
        """

        def compute(groups: Sequence[Group]) -> Sums:
            found = zip(examples_of(groups), context.log_probs(policy, groups), strict=True)
            return {example.key: float(log_probs.sum()) for example, log_probs in found}

        def write() -> None:
            if file and context.processes.is_main:
                _write(file.path, sums)

        sums = context.processes.on_main(lambda: _read(file.path)) if file else {}
        if sums and file and not file.is_resumed:  # it may be left from a start with another model
            first = compute(groups_of(all_rows[0]))
            if not all(abs(sums.get(key, np.nan) - value) <= _ROUNDING for key, value in first.items()):
                sums = {}
        saved_at, count = time.monotonic(), sum(len(each.indices) for each in all_rows)
        try:
            with progress("The reference model", count, " rows") as advance:
                for rows in all_rows:
                    started, groups = time.monotonic(), groups_of(rows)
                    if missing := [group for group in groups if any(each.key not in sums for each in group)]:
                        sums |= compute(missing)
                        if file:
                            file.stop_before(time.monotonic() - started)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                        write()
                        saved_at = time.monotonic()
                    advance(len(rows.indices))
        finally:
            write()
        self._sums = sums


def _read(path: Path) -> Sums:
    """The stored values. There are none if the file is missing, damaged, or too old to have a checksum."""
    with suppress(OSError, SafetensorError, KeyError, ValueError):
        stored = load(path.read_bytes())
        keys, sums = stored["keys"], stored["sums"]
        if np.array_equal(stored["checksum"], _checksum(keys, sums)):
            return dict(zip(keys.tolist(), sums.tolist(), strict=True))
    return {}


def _write(path: Path, found: Sums) -> None:
    keys, sums = np.array(list(found), np.int64), np.array(list(found.values()))
    write_bytes(path, save({"keys": keys, "sums": sums, "checksum": _checksum(keys, sums)}))


def _checksum(keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(keys.tobytes() + sums.tobytes()).digest(), np.uint8)
