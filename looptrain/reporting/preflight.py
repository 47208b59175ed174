"""The preflight report: what a run is about to train on, as one JSON object and as a few lines."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from looptrain.batching.plan import Plan
from looptrain.batching.tree import count_nodes
from looptrain.config.schema import Config
from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.report import DataReport, counted
from looptrain.methods.method import Method
from looptrain.reporting.text import StoredMetrics, store_metrics
from looptrain.terminal import say, warn

_SAMPLED_STEPS = 20
_MANY_REPEATS = 5  # warn if a source's weight repeats its rows this often in one epoch
_NEARLY_ALWAYS = 0.85


@dataclass(frozen=True)
class Preflight(DataReport):
    """The fields are the keys of `inspect --json` and preflight.json. Only `examples` has the rows' text."""

    model: str
    method: str
    metrics: StoredMetrics
    format: str
    style: str
    template_kwargs: dict[str, Any]
    max_length: int
    stop_token: str
    steps: int
    steps_per_epoch: int
    warmup_steps: int
    global_batch_size: int
    prefix_saving: float
    memory: dict[str, Any]  # the estimate
    fingerprint: str
    examples: list[dict[str, Any]]


def preflight(
    config: Config, method: Method, data: PreparedData, plan: Plan, memory: dict[str, Any]
) -> Preflight:
    counts = asdict(data.report)
    for source, rows in zip(counts["sources"], plan.rows_per_epoch, strict=False):
        source["rows_per_epoch"] = rows
    counts["warnings"] += _warnings(config, data, plan, memory)
    return Preflight(
        **counts,
        model=config.model.name,
        method=config.method.name,
        metrics=store_metrics([method.loss_metric, method.metric]),
        format=", ".join(dict.fromkeys(source["format"] for source in data.report.sources)),
        style=data.prompting.style,
        template_kwargs=config.model.template_kwargs,
        max_length=data.max_length,
        stop_token=data.tokenizer.decode(data.prompting.stop_token_ids[:1]),
        steps=plan.total_steps,
        steps_per_epoch=plan.steps_per_epoch,
        warmup_steps=plan.warmup_steps,
        global_batch_size=config.train.global_batch_size,
        prefix_saving=_prefix_saving(plan),
        memory=memory,
        fingerprint=data.fingerprint,
        examples=[_as_marked_text(example, data) for example in _sample_examples(data)],
    )


def _warnings(config: Config, data: PreparedData, plan: Plan, memory: dict[str, Any]) -> Iterator[str]:
    for source, rows in zip(data.report.sources, plan.rows_per_epoch, strict=False):
        if rows >= _MANY_REPEATS * source["train_rows"] > 0:
            yield (
                f"{source['name']}: its weight repeats each of its {counted(source['train_rows'])} about "
                f"{round(rows / source['train_rows']):,} times per epoch, so they may be memorized. "
                "Lower its weight."
            )
    if fault := weights_fault(data, config.train.global_batch_size):
        yield fault
    yield from lopsided(data)
    trains_answers = data.prompting.style != "text" and data.report.targets
    if trains_answers and (share := data.report.stop_trained) < 0.5:
        yield f"Only {share:.0%} of the rows train a stop token, so the model may not learn to stop."
    if plan.warmup_steps >= plan.total_steps and config.train.warmup >= 1:
        yield (
            f"The warmup of {counted(plan.warmup_steps, 'step')} takes the whole run of "
            f"{plan.total_steps:,}. Lower train.warmup, or write it as a share such as 0.05."
        )
    if "shortage" in memory:
        yield memory["shortage"]


def weights_fault(data: PreparedData, rows_per_step: int) -> str | None:
    """Why the rows' weights would have no effect, if they would have none. Training refuses that."""
    if not (data.is_weighted and rows_per_step == 1):
        return None
    return (
        "The rows have weights, which count against those of the other rows in a step, and a step has "
        "only one, so training is refused. Raise train.global_batch_size, which needs no more memory."
    )


def lopsided(data: PreparedData) -> list[str]:
    """A warning where the good answers are nearly always longer than the bad, or one kind is rare."""
    chosen, rejected = data.train.by_side("targets").T
    good, bad, is_pair = int((chosen > 0).sum()), int((rejected > 0).sum()), (chosen > 0) & (rejected > 0)
    if is_pair.sum() >= 10 and (share := (chosen > rejected)[is_pair].mean()) >= _NEARLY_ALWAYS:
        return [
            f"The chosen answer is longer in {share:.0%} of the pairs, so the model may learn only to "
            "say more. Add pairs in which it is shorter, or try simpo, which judges the mean over tokens."
        ]
    if max(good, bad) > 2 * min(good, bad):
        rarer = "desirable" if good < bad else "undesirable"
        return [
            f"{good:,} answers are good and {bad:,} are bad. Add some of the rarer kind, or raise "
            f"method.{rarer}_weight until both kinds weigh about the same."
        ]
    return []


def print_short(report: Preflight) -> None:
    """Before the first step: how each source was read, the size of the run, and the warnings."""
    for source in report.sources:
        say(f"Data: {describe_source(source)}")
    say(
        f"Plan: {counted(report.steps, 'step')} of {counted(report.global_batch_size)}, from "
        f"{counted(report.train_rows, 'training row')}; {report.eval_rows:,} held out for evaluation"
    )
    for warning in report.warnings:
        warn(warning)


def describe_source(source: dict[str, Any]) -> str:
    """One line, such as `faq: 213 rows as prompt_completion (prompt = question, completion = answer)`."""
    columns = [
        part if part == name else f"{part} = {_on_one_line(name)}" for part, name in source["columns"].items()
    ]
    text = f"{source['name']}: {counted(source['rows'])} as {source['format']}"
    if columns not in ([], [source["format"]]):
        text += f" ({', '.join(columns)})"
    settings = {"transform": "through", "commit": "at commit", "split_by": "split by"}
    return text + "".join(f", {words} {source[key]}" for key, words in settings.items() if source.get(key))


def _on_one_line(column: str) -> str:
    """A column's name, or a template in quotes."""
    return json.dumps(column, ensure_ascii=False) if "{" in column or "\n" in column else column


def describe_memory(memory: dict[str, Any]) -> str:
    needed, available = gigabytes(memory["needed_bytes"]), gigabytes(memory["available_bytes"])
    text = f"about {needed} of {available} on {memory['device']}"
    if memory["savings"]:
        text += f", with {', '.join(memory['savings'])}"
    return text + (
        f"; {gigabytes(memory['offloaded_bytes'])} on the host" if memory["offloaded_bytes"] else ""
    )


def gigabytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _prefix_saving(plan: Plan) -> float:
    """The share of tokens saved by computing shared prefixes once, estimated on a few steps."""
    numbers = np.unique(
        np.linspace(1, min(plan.total_steps, plan.steps_per_epoch), _SAMPLED_STEPS).astype(int)
    )
    steps = [plan.step(number) for number in numbers.tolist()]
    return 1 - sum(count_nodes(step.examples) for step in steps) / sum(step.tokens for step in steps)


def _sample_examples(data: PreparedData) -> list[Example]:
    """Examples to show: each source's first training row, and the middle one too for a single source."""
    starts = np.unique(data.train.starts)[:-1].tolist()
    rows = starts if len(starts) > 1 else np.unique([0, len(data.train) // 2]).tolist()
    return [each for row in rows for each in {one.side: one for one in data.train.examples(row)}.values()]


def _as_marked_text(example: Example, data: PreparedData) -> dict[str, Any]:
    """The example as pieces of text, each marked as a target or not."""

    is_shown = np.ones(len(example), bool)
    for each in example.images:  # one placeholder stands for all of an image's tokens
        is_shown[each.start + 1 : each.end] = False
    ids = example.input_ids[is_shown]

    def decoded(first: int, last: int) -> str:
        text: str = data.tokenizer.decode(ids[first:last].tolist(), clean_up_tokenization_spaces=False)
        return text.rstrip("\ufffd") if last < len(ids) else text

    pieces, before, start = [], 0, 0
    for is_target, run in groupby(example.is_target[is_shown].tolist()):
        end = start + len(list(run))
        # Decode it after the piece before, since a piece alone can lose its leading space.
        pieces.append({"text": decoded(before, end)[len(decoded(before, start)) :], "target": is_target})
        before, start = start, end
    source = data.sources[example.source]
    return {
        "source": source,
        "row": example.row,
        "tokens": len(example),
        "targets": example.targets,
        "pieces": pieces,
    } | ({"side": example.side} if example.side else {})
