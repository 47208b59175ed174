"""Repeating a batch that needs no gradient in two halves, where it does not fit in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from looptrain.errors import LooptrainError
from looptrain.runtime.memory import is_out_of_memory, reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.terminal import warn

Item = TypeVar("Item")
Result = TypeVar("Result")


def retry_smaller(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], processes: Processes, remedy: str
) -> list[Result]:
    """Return `work(items)`. While memory runs out, halve the items and join the results."""
    try:
        return work(items)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Under FSDP all ranks run each forward pass together, so one cannot repeat it alone.
    if len(items) < 2 or processes.is_sharded:
        raise LooptrainError(f"Evaluating or generating ran out of memory on {processes.device}. {remedy}")
    reclaim_memory(processes.device)
    warn(f"out of memory: a batch of {len(items)} rows to evaluate or answer is repeated in halves.")
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [result for half in halves for result in retry_smaller(work, half, processes, remedy)]
