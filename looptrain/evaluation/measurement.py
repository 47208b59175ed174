"""One model's loss and metric on each eval row: computing them on any number of ranks, and storing them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from looptrain.batching.collators import Batch, batches_for_rank, collate_groups
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Group, Step, ungrouped
from looptrain.data.store.split import RowKey, Split
from looptrain.methods.context import Rows
from looptrain.methods.loss import GroupMetrics, metrics_by_group
from looptrain.methods.method import Method
from looptrain.methods.metric import LOSS, Metric
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes, retry_smaller
from looptrain.scoring.scores import Answer
from looptrain.storage.files import read_json, write_json

RowId = tuple[int, int]  # a row's source, and its number there
_ROWS_AT_ONCE = 512  # these are laid out together, so that they can share prefixes


class RowSums(NamedTuple):
    """Weighted sums over a row's terms, such as its target tokens, and the total weight of those terms."""

    loss: float
    metric: float  # the sum of the method's own metric
    weight: float
    metric_weight: float  # less than `weight` where the metric covers only some of the terms

    def of(self, metric: Metric) -> tuple[float, float]:
        """The sum and the weight, of the loss or of the method's own metric."""
        return (self.loss, self.weight) if metric.name == LOSS.name else (self.metric, self.metric_weight)

    def mean(self, metric: Metric) -> float | None:
        total, weight = self.of(metric)
        return total / weight if weight and math.isfinite(total) else None


@dataclass(frozen=True)
class Measurement:
    rows: dict[RowId, RowSums]
    answers: dict[RowKey, Answer]  # for the rows that were answered
    max_new_tokens: int | str  # or "classes", where the answers were chosen among labels

    @classmethod
    def of(
        cls, groups: Sequence[GroupMetrics], method: Method, answers: dict[RowKey, Answer], limit: int | str
    ) -> "Measurement":
        """Build it from the groups' metrics. Without `answers`, it keeps those that the method generated."""
        name, by_row = method.metric.name if method.metric else "", defaultdict(list)
        for group in groups:  # a chat may have a group for each turn
            by_row[group.source, group.row].append(group)
        rows = {
            key: RowSums(
                sum(group.sums.get(LOSS.name, math.nan) for group in of_row),
                sum(group.sums.get(name, 0) for group in of_row),
                sum(group.count for group in of_row),
                sum(group.count for group in of_row if name in group.sums),
            )
            for key, of_row in sorted(by_row.items())
        }
        generated = {
            (group.source, group.row, 0): Answer(
                sample["answer"], sample["reference"], not sample["cut"], episode=sample.get("episode")
            )
            for group in groups
            if (sample := group.sample)
        }
        return cls(rows, answers or generated, limit)

    def only(self, kept: Sequence[RowId]) -> "Measurement":
        rows = {key: self.rows[key] for key in kept}
        answers = {key: answer for key, answer in self.answers.items() if key[:2] in rows}
        return replace(self, rows=rows, answers=answers)

    def worst_rows(self, metric: Metric) -> list[RowId]:
        """The rows from the worst value to the best. Those that are not finite come first."""
        sign = 1 if metric.higher_is_better else -1
        means = {key: row.mean(metric) for key, row in self.rows.items() if row.of(metric)[1]}
        return sorted(means, key=lambda key: (means[key] is not None, sign * (means[key] or 0), key))

    def write(self, file: Path) -> None:
        rows = [
            [*key, *(value if math.isfinite(value) else None for value in row)]
            for key, row in self.rows.items()
        ]
        answers = [[*key, asdict(answer)] for key, answer in self.answers.items()]
        file.parent.mkdir(exist_ok=True)
        write_json(file, {"losses": rows, "answers": answers, "max_new_tokens": self.max_new_tokens})

    @classmethod
    def read(cls, file: Path) -> "Measurement | None":
        """Read a stored measurement. Returns None if the file is missing or damaged."""
        try:
            stored, rows = read_json(file), {}
            for source, row, *values in stored["losses"]:
                loss, metric, *weights = (math.nan if value is None else value for value in values)
                rows[source, row] = RowSums(loss, metric, weights[0], weights[-1])  # older files have one
            answers = {(source, row, n): _answer(fields) for source, row, n, fields in stored["answers"]}
            return cls(rows, answers, stored["max_new_tokens"])
        except (OSError, ValueError, LookupError, TypeError):
            return None


def _answer(fields: dict[str, Any]) -> Answer:
    return replace(Answer(**fields), at_call=fields["at_call"] and _answer(fields["at_call"]))


def in_chunks(split: Split) -> list[Rows]:
    starts = range(0, len(split), _ROWS_AT_ONCE)
    return [Rows(split, range(start, min(start + _ROWS_AT_ONCE, len(split)))) for start in starts]


@torch.no_grad()
def measure_loss(
    policy: Policy,
    method: Method,
    split: Split,
    layout: Layout,
    processes: Processes,
    check_for_stop: Callable[[], None] = lambda: None,
) -> list[GroupMetrics]:
    """The metrics of every group of examples in the split, each counted once. Call it on every rank."""

    def measure(batch: Batch, groups: Sequence[Group]) -> list[GroupMetrics]:
        if groups is not batch.groups:  # memory ran out, and this is a part of the batch
            batch = replace(collate_groups(groups, layout.packing), is_filler=batch.is_filler)
        return metrics_by_group(batch, method.loss(policy, batch))

    def measure_step(step: Step) -> list[GroupMetrics]:
        if (measured := method.evaluate(step, policy)) is not None:
            return measured
        own = []
        for batch in batches_for_rank(method.prepare(step, policy).groups, layout, processes.rank):
            check_for_stop()
            own += retry_smaller(
                partial(measure, batch), batch.groups, processes, policy.memory_remedy(batch)
            )
        return [group for of_rank in processes.all_gather(own) for group in of_rank]

    groups = []
    for _, rows in in_chunks(split):
        examples = [example for row in rows for example in split.examples(row)]
        groups += measure_step(Step(ungrouped(examples), denominator=len(examples)))
    return groups
