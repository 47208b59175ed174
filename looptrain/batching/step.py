"""A step: the examples of one optimizer update."""

from dataclasses import dataclass

from looptrain.data.example import Example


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
