"""Evaluation under short memory: a batch that does not fit is done in two halves."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch.distributed.fsdp import FSDPModule

from looptrain.errors import LooptrainError
from looptrain.model.policy import Policy
from looptrain.runtime.memory import is_out_of_memory, reclaim_memory
from looptrain.terminal import warn

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_halves(
    policy: Policy, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], remedy: str
) -> list[Result]:
    try:
        return work(items)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Sharded ranks take each pass together, so none can repeat one alone.
    if len(items) < 2 or isinstance(policy, FSDPModule):
        raise LooptrainError(f"An evaluation ran out of memory on {policy.device}. {remedy}")
    reclaim_memory(policy.device)
    warn(f"out of memory: an evaluation's batch of {len(items)} is repeated in halves.")
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [result for half in halves for result in in_halves(policy, work, half, remedy)]
