"""A step: the examples of one optimizer update."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from looptrain.data.example import Example

Group = Sequence[Example]  # examples that must share a micro-batch, such as a chosen and a rejected answer
MicroBatch = list[Group]  # what one rank puts through the model at once


@dataclass(frozen=True)
class Step:
    """It depends on the data, the seed and its number, and never on the hardware."""

    groups: Sequence[Group]
    denominator: float  # the summed loss is divided by this
    number: int = 0  # from 1; held-out rows are evaluated as step 0
    epoch: float = 0  # the epochs done once this step is taken
    ends_epoch: bool = False
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # what the method found in preparing it
    idle: str | None = None  # why it teaches nothing, with the remedy

    @property
    def examples(self) -> list[Example]:
        return examples_of(self.groups)

    @property
    def targets(self) -> int:
        return sum(example.targets for example in self.examples)

    @property
    def tokens(self) -> int:
        return sum(len(example) for example in self.examples)


def ungrouped(examples: Iterable[Example]) -> list[Group]:
    """Each example as a group of its own."""
    return [(example,) for example in examples]


def by_rows(examples: Iterable[Example]) -> list[Group]:
    """The examples of each row as one group."""
    rows: list[list[Example]] = []
    for example in examples:
        if not example.continues:
            rows.append([])
        rows[-1].append(example)
    return list(rows)


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group]
