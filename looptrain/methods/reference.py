"""The reference model's log-probabilities: computed once from the starting weights, and then kept."""

import hashlib
import time
from collections.abc import Callable, Sequence

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from looptrain.batching.plan import Group, examples_of
from looptrain.data.example import Example
from looptrain.methods.context import Context, Rows
from looptrain.model.policy import Policy
from looptrain.runtime.stopping import Stopped
from looptrain.storage.files import write_bytes
from looptrain.terminal import progress

_SECONDS_BETWEEN_SAVES = 60
_ROUNDING = 1e-3


class Reference:
    """Gives the summed log-probability of an example's targets under the model as the run began."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sums: dict[int, float] = {}

    def __getitem__(self, example: Example) -> float:
        return self._sums[key_of(example)]

    def fill(self, policy: Policy, groups_of: Callable[[Rows], list[Group]]) -> None:
        """Compute all that the file lacks, which is everything if it is damaged. A collective.

        The rows are batched as their steps will be, so that the first step rounds as its reference did.
        """
        context = self._context
        self._sums, all_rows = context.processes.on_main(self._read), list(context.all_rows())
        if self._sums and not context.is_resumed:  # it may be from a start with another model
            first = groups_of(all_rows[0])
            known = [self._sums.get(key_of(example), np.nan) for example in examples_of(first)]
            is_same = np.allclose(known, self._computed(policy, first), rtol=0, atol=_ROUNDING)
            self._sums = self._sums if is_same else {}
        try:
            self._compute_missing(policy, all_rows, groups_of)
        except Stopped:
            self._write()
            raise
        self._write()

    def _compute_missing(
        self, policy: Policy, all_rows: list[Rows], groups_of: Callable[[Rows], list[Group]]
    ) -> None:
        saved_at = time.monotonic()
        with progress("The reference model", sum(len(rows.indices) for rows in all_rows), " rows") as advance:
            for rows in all_rows:
                started = time.monotonic()
                if groups := [
                    one for one in groups_of(rows) if not all(key_of(e) in self._sums for e in one)
                ]:
                    keys = map(key_of, examples_of(groups))
                    self._sums |= dict(zip(keys, self._computed(policy, groups), strict=True))
                    self._context.stop_before(time.monotonic() - started)
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    self._write()
                    saved_at = time.monotonic()
                advance(len(rows.indices))

    def _computed(self, policy: Policy, groups: Sequence[Group]) -> list[float]:
        self._context.load_start()
        return [float(each.sum()) for each in self._context.log_probs(policy, groups)]

    def _read(self) -> dict[int, float]:
        file = self._context.reference_file
        try:
            stored = load(file.read_bytes() if file else b"")
            keys, sums = stored["keys"], stored["sums"]
            found = dict(zip(keys.tolist(), sums.tolist(), strict=True))
        except (OSError, SafetensorError, KeyError, ValueError):
            return {}
        if "checksum" in stored:
            return found if np.array_equal(stored["checksum"], _checksum(keys, sums)) else {}
        # Earlier releases stored no checksum. A value that no log-probability has shows damage too.
        return found if all(-np.inf < value < 0 for value in found.values()) else {}

    def _write(self) -> None:
        if self._context.reference_file and self._context.processes.is_main:
            keys, sums = np.array(list(self._sums), np.int64), np.array(list(self._sums.values()))
            stored = {"keys": keys, "sums": sums, "checksum": _checksum(keys, sums)}
            write_bytes(self._context.reference_file, save(stored))


def _checksum(keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(keys.tobytes() + sums.tobytes()).digest(), np.uint8)


def key_of(example: Example) -> int:
    content = example.input_ids.astype("<i4").tobytes() + example.is_target.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
