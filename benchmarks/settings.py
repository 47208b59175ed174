"""The ways in which a peer can be set up, and the micro-batches that each makes of a job's rows."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass

from benchmarks.jobs import length

_NAME = re.compile(r"(padded|grouped|flat)-([1-9]\d*)(\+compiled)?(\+checkpointing)?")


@dataclass(frozen=True)
class Setting:
    layout: str
    rows: int  # in one micro-batch
    compiled: bool = False
    checkpointing: bool = False

    @classmethod
    def named(cls, name):
        """The setting of a name such as `grouped-4` or `padded-1+compiled+checkpointing`."""
        if not (match := _NAME.fullmatch(name)):
            raise ArgumentTypeError(
                f"{name} is no setting: write padded, grouped or flat and the rows in a micro-batch, as in "
                "grouped-4. +compiled and +checkpointing may follow, in that order."
            )
        return cls(match[1], int(match[2]), bool(match[3]), bool(match[4]))

    @classmethod
    def least_padded(cls, job, rows):
        return cls("grouped" if rows > 1 and job.lengths_differ else "padded", rows)

    def __str__(self):
        return (
            f"{self.layout}-{self.rows}{'+compiled' * self.compiled}{'+checkpointing' * self.checkpointing}"
        )

    def arrange(self, steps):
        """The same rows in as many steps, in the order in which the peer takes them."""
        if self.layout != "grouped":
            return steps
        # The best grouping: all rows sorted, and the micro-batches dealt out so that steps are even.
        micro_batches = self.micro_batches([sorted((row for step in steps for row in step), key=length)])
        return [
            [row for each in micro_batches[start :: len(steps)] for row in each]
            for start in range(len(steps))
        ]

    def micro_batches(self, steps):
        return [step[at : at + self.rows] for step in steps for at in range(0, len(step), self.rows)]

    def positions(self, rows):
        """What one micro-batch computes, padding included."""
        return sum(map(length, rows)) if self.layout == "flat" else len(rows) * max(map(length, rows))


def count(text):
    """A positive whole number from the command line."""
    if int(text) < 1:
        raise ArgumentTypeError("must be 1 or more")
    return int(text)


def micro_batch_sizes(job, most_tokens):
    """The numbers of rows that divide a step and usually stay within `most_tokens`. One always counts."""
    sizes = (2**power for power in range(1, job.batch.bit_length()))
    return [1, *(size for size in sizes if job.batch % size == 0 and size * job.mean_length <= most_tokens)]
