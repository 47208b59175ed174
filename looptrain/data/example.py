"""The values that data passes through, from a rendered row to the examples of one pass."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the label of a token that is not a target, as Transformers spells it


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence. It has at least one target, and its first token is never one."""

    input_ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    source: int = 0  # an index into the run's source names
    row: int = 0  # the row's number in its source, from 1

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return int(self.is_target.sum())

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.is_target, self.input_ids, IGNORED).astype(np.int64)


@dataclass(frozen=True)
class Step:
    """The examples of one update. It depends on the data, the seed and its number alone."""

    number: int  # from 1
    epoch: float  # epochs done once this step is taken
    ends_epoch: bool
    examples: list[Example]

    @property
    def targets(self) -> int:
        return sum(example.targets for example in self.examples)

    @property
    def tokens(self) -> int:
        return sum(len(example) for example in self.examples)


# The examples of one pass on one rank: the only type that depends on hardware. Empty for a filler.
MicroBatch = list[Example]


@dataclass(frozen=True)
class Prompting:
    """How the trained model expects to be asked. It is saved with the result."""

    style: Literal["chat", "completion", "text"]
    stop_token_ids: list[int]  # what ends an answer: the end-of-turn token first, then EOS
    system: str | None = None  # the system prompt, where every trained chat has the same one
    separator: str | None = None  # `data.separator`, for the completion style
