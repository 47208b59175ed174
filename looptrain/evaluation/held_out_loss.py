"""The method's loss on the held-out rows, with each row counted once on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from looptrain.batching.collators import Batch, batches_for_rank, collate_groups
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Group, Step, ungrouped
from looptrain.data.example import Example
from looptrain.data.store.split import Split
from looptrain.methods.context import Rows
from looptrain.methods.loss import GroupMetrics, mean, metrics_by_group
from looptrain.methods.method import Method
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes, retry_smaller

_ROWS_AT_ONCE = 512  # these are laid out together, so that they can share prefixes
_WORST_ROWS = 5
_REMEDY = "Lower train.micro_batch_tokens, or start a new run with a lower data.max_length."


def in_chunks(split: Split) -> list[Rows]:
    starts = range(0, len(split), _ROWS_AT_ONCE)
    return [Rows(split, range(start, min(start + _ROWS_AT_ONCE, len(split)))) for start in starts]


def measure_loss(
    policy: Policy,
    method: Method,
    split: Split,
    layout: Layout,
    processes: Processes,
    check_for_stop: Callable[[], None] = lambda: None,
) -> list[GroupMetrics]:
    """The metrics of every group in the split, on every rank. A collective."""
    groups = []
    for _, rows in in_chunks(split):
        examples = [example for row in rows for example in split.examples(row)]
        groups += measure_examples(policy, method, examples, layout, processes, check_for_stop)
    return groups


@torch.no_grad()
def measure_examples(
    policy: Policy,
    method: Method,
    examples: Sequence[Example],
    layout: Layout,
    processes: Processes,
    check_for_stop: Callable[[], None] = lambda: None,
) -> list[GroupMetrics]:
    def measure(batch: Batch, groups: Sequence[Group]) -> list[GroupMetrics]:
        if groups is not batch.groups:  # memory ran out, and this is a part of the batch
            batch = replace(collate_groups(groups, layout.packing), is_filler=batch.is_filler)
        return metrics_by_group(batch, method.loss(policy, batch))

    own, step = [], Step(ungrouped(examples), denominator=len(examples))
    if (measured := method.evaluate(step, policy)) is not None:
        return measured
    step = method.prepare(step, policy)
    for batch in batches_for_rank(step.groups, layout, processes.rank):
        check_for_stop()
        own += retry_smaller(partial(measure, batch), batch.groups, processes, _REMEDY)
    return [group for of_rank in processes.all_gather(own) for group in of_rank]


def by_row(groups: Sequence[GroupMetrics]) -> dict[tuple[int, int], list[GroupMetrics]]:
    """The groups of each row, by its source and number. A chat may have one for each turn."""
    rows = defaultdict(list)
    for group in groups:
        rows[group.source, group.row].append(group)
    return rows


def worst_rows(
    groups: Sequence[GroupMetrics], split: Split, sources: Sequence[str], tokenizer: Any
) -> list[dict[str, Any]]:
    """The rows with the highest loss, each with its trained text. Those that are not finite come first."""
    rows = by_row(groups)
    losses = {key: mean(of_row, "loss") for key, of_row in rows.items()}
    worst = sorted(losses, key=lambda key: (losses[key] is not None, -(losses[key] or 0), key))[:_WORST_ROWS]
    numbers, described = split.row_field("number"), []
    for source, row in worst:
        candidates = (split.examples(index)[-1] for index in (numbers == row).nonzero()[0].tolist())
        example = next(each for each in candidates if each.source == source)
        text = tokenizer.decode(example.input_ids[example.is_target].tolist())
        text = sample["answer"] if (sample := rows[source, row][-1].sample) else text
        described.append({"source": sources[source], "row": row, "loss": losses[source, row], "text": text})
    return described
