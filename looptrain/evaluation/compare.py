"""Measure a finished run's model, or its base, with an interval for each figure."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import Score
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import answer, questions
from looptrain.evaluation.held_out_loss import Tally, measure, perplexity
from looptrain.evaluation.scores import score
from looptrain.inference.result import Result, load_result
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths
from looptrain.runtime.device import detect
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.runtime.run_folder import RunFolder


def measure_result(
    folder: RunFolder, data: PreparedData, scores: Sequence[Score], base_only: bool
) -> dict[str, Any]:
    here = {
        "train.device": "cpu" if detect().gpu_fault else "auto",
        "train.precision": "auto",
        "train.optimizer": "adamw",
        "model.attention": "auto",
    }
    with distributed_job(build_config(as_tables(folder.read_config()), here)) as processes:
        return _measure(load_result(folder, base_only=base_only), data, scores, processes)


def _measure(
    result: Result, data: PreparedData, scores: Sequence[Score], processes: Processes
) -> dict[str, Any]:
    model, settings = result.model, result.config.eval
    policy = Policy(model, model.dtype, model.device)
    # The probes compare gradients, so one small weight near the input has to have one.
    model.requires_grad_(False)
    vectors = (weight for weight in model.parameters() if weight.ndim == 1)
    next(vectors, model.get_input_embeddings().weight).requires_grad_()
    packing = choose_paths(policy.eval(), data.eval.longest(), "auto", data.max_length).packing.value

    layout = Layout(
        packing, min(2048, DEFAULT_MICRO_BATCH_TOKENS[model.device.type]), world_size=processes.world_size
    )
    tallies = measure(policy, data.eval, layout, processes, vote=lambda: None)
    loss = _per_token(tallies, "loss", math.inf)
    exponentiated = {
        "value": perplexity(loss["value"]),
        "interval": loss["interval"] and [*map(perplexity, loss["interval"])],
    }
    figures = {
        "loss": loss,
        "perplexity": loss | exponentiated,
        "token_accuracy": _per_token(tallies, "correct", 1),
    }
    asked = questions(data.eval, settings.score_rows if scores else 0)
    answers = answer(policy, asked, data, settings.max_new_tokens, processes, vote=lambda: None)
    for name in scores:
        rate = score(name, answers)
        figures[name] = {"value": rate.value, "count": rate.count, "interval": list(rate.interval)}
    return {"loss": loss["value"], "perplexity": exponentiated["value"], "scores": figures}


def _per_token(tallies: list[Tally], field: str, most: float) -> dict[str, Any]:
    """A 95% interval that takes rows as the sample, since the tokens of one row are not independent."""
    sums: Counter[tuple[int, int]] = Counter()
    targets: Counter[tuple[int, int]] = Counter()
    for each in tallies:
        sums[each.source, each.row] += getattr(each, field)
        targets[each.source, each.row] += each.targets
    rows, mean = len(targets), sums.total() / targets.total()
    if not math.isfinite(mean) or rows < 2:
        return {"value": mean if math.isfinite(mean) else None, "count": rows, "interval": None}
    squares = sum((sums[row] - mean * targets[row]) ** 2 for row in targets)
    margin = 1.96 * math.sqrt(squares * rows / (rows - 1)) / targets.total()
    return {"value": mean, "count": rows, "interval": [max(0, mean - margin), min(most, mean + margin)]}
