"""Held-out loss, with each row counted once on any number of ranks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import Layout
from looptrain.data.example import Example
from looptrain.data.store.split import Split
from looptrain.evaluation.retry_smaller import in_halves
from looptrain.model.policy import CrossEntropy, Policy
from looptrain.runtime.processes import Processes

_ROWS_AT_ONCE = 512  # sorted together, so that their prefixes are shared
_WORST_ROWS = 5
_TO_FIT = "Lower train.micro_batch_tokens, or start a new run with a lower data.max_length."


@dataclass(frozen=True)
class Tally:
    """One example's sums."""

    source: int
    row: int
    targets: int
    loss: float
    correct: float


def tally(batch: Batch, result: CrossEntropy) -> list[Tally]:
    sums = zip(
        batch.examples, batch.sum_by_example(result.losses), batch.sum_by_example(result.correct), strict=True
    )
    return [
        Tally(example.source, example.row, example.targets, loss, correct) for example, loss, correct in sums
    ]


def mean_loss(tallies: Iterable[Tally]) -> float | None:
    """Over target tokens. None where it is not finite, which JSON could not hold."""
    losses, targets = zip(*((each.loss, each.targets) for each in tallies), strict=True)
    return math.fsum(losses) / sum(targets) if all(map(math.isfinite, losses)) else None


def perplexity(loss: float | None) -> float | None:
    return None if loss is None else math.exp(min(loss, 700))  # beyond which a float overflows


def loss_metrics(prefix: str, tallies: list[Tally], sources: Sequence[str]) -> dict[str, Any]:
    loss = mean_loss(tallies)
    metrics = {
        f"{prefix}/loss": loss,
        f"{prefix}/perplexity": perplexity(loss),
    }
    for index in sorted({each.source for each in tallies}) if len(sources) > 1 else ():
        metrics[f"{prefix}/loss/{sources[index]}"] = mean_loss(
            each for each in tallies if each.source == index
        )
    return metrics


def token_accuracy(tallies: list[Tally]) -> float:
    return sum(each.correct for each in tallies) / sum(each.targets for each in tallies)


@torch.no_grad()
def measure(
    policy: Policy, split: Split, layout: Layout, processes: Processes, vote: Callable[[], None]
) -> list[Tally]:
    """A collective. Every rank gets every example's tally."""

    def one_pass(examples: Sequence[Example]) -> list[Tally]:
        batch = collate(list(examples), layout.packing)
        return tally(batch, policy(batch.to(policy.device)))

    own = []
    for start in range(0, len(split), _ROWS_AT_ONCE):
        rows = range(start, min(start + _ROWS_AT_ONCE, len(split)))
        examples = [example for row in rows for example in split.examples(row)]
        for micro_batch in layout.split(examples)[processes.rank]:
            vote()
            own += in_halves(policy, one_pass, micro_batch, _TO_FIT)
    return [each for of_rank in processes.all_gather(own) for each in of_rank]


def worst_rows(
    tallies: list[Tally], split: Split, sources: Sequence[str], tokenizer: Any
) -> list[dict[str, Any]]:
    by_row: dict[tuple[int, int], list[Tally]] = {}
    for each in tallies:
        by_row.setdefault((each.source, each.row), []).append(each)
    losses = {key: mean_loss(group) for key, group in by_row.items()}
    worst = sorted(losses, key=lambda key: (losses[key] is not None, -(losses[key] or 0), key))[:_WORST_ROWS]
    numbers, described = split.row_field("number"), []
    for source, row in worst:
        candidates = (split.examples(index)[-1] for index in (numbers == row).nonzero()[0].tolist())
        example = next(each for each in candidates if each.source == source)
        text = tokenizer.decode(example.input_ids[example.is_target].tolist())
        described.append({"source": sources[source], "row": row, "loss": losses[source, row], "text": text})
    return described
