"""For `looptrain eval`: measuring a finished run's model or its base, with an interval for each figure."""

import math
from collections.abc import Sequence
from typing import Any

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.config.schema import Score, TrainConfig
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import generate_answers, questions
from looptrain.evaluation.held_out_loss import by_row, measure_loss
from looptrain.evaluation.scores import score
from looptrain.inference.result import Result, load_result
from looptrain.methods.metrics import GroupMetrics
from looptrain.methods.sft import SupervisedTuning, perplexity
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths
from looptrain.runtime.device import detect
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.runtime.run_folder import RunFolder


def measure_result(
    folder: RunFolder, data: PreparedData, scores: Sequence[Score], base_only: bool
) -> dict[str, Any]:
    """The loss, perplexity, token accuracy and scores on `data.eval`, as `eval --json` prints them."""
    with distributed_job(TrainConfig(device="cpu" if detect().gpu_fault else "auto")) as processes:
        return _measure(load_result(folder, base_only=base_only), data, scores, processes)


def _measure(
    result: Result, data: PreparedData, scores: Sequence[Score], processes: Processes
) -> dict[str, Any]:
    policy, settings = _fast_policy(result.model, data), result.config.eval
    tokens = min(2048, DEFAULT_MICRO_BATCH_TOKENS[policy.device.type])
    layout = Layout(policy.packing, tokens, world_size=processes.world_size)
    groups = measure_loss(policy, SupervisedTuning(), data.eval, layout, processes)
    loss = _mean_with_interval(groups, "loss", upper_bound=math.inf)
    exponentiated = {
        "value": perplexity(loss["value"]),
        "interval": loss["interval"] and [*map(perplexity, loss["interval"])],
    }
    figures = {
        "loss": loss,
        "perplexity": loss | exponentiated,
        "token_accuracy": _mean_with_interval(groups, "token_accuracy", upper_bound=1),
    }
    asked = questions(data.eval, settings.score_rows if scores else 0)
    answers = generate_answers(policy, asked, data, settings.max_new_tokens, processes)
    for name in scores:
        rate = score(name, answers)
        figures[name] = {"value": rate.value, "count": rate.count, "interval": list(rate.interval)}
    return {"loss": loss["value"], "perplexity": exponentiated["value"], "scores": figures}


def _fast_policy(model: Any, data: PreparedData) -> Policy:
    """The model with every fast path that passes the probes."""
    policy = Policy(model, model.dtype, model.device).eval()
    # The probes compare gradients, so one small weight near the input is left trainable.
    model.requires_grad_(False)
    vectors = (weight for weight in model.parameters() if weight.ndim == 1)
    next(vectors, model.get_input_embeddings().weight).requires_grad_()
    choose_paths(policy, data.eval.longest(), "auto", data.max_length)
    return policy


def _mean_with_interval(groups: list[GroupMetrics], name: str, upper_bound: float) -> dict[str, Any]:
    """A mean over tokens, with a 95% interval over rows, since the tokens of one row are not independent."""
    rows = [
        (sum(group.sums[name] for group in of_row), sum(group.count for group in of_row))
        for of_row in by_row(groups).values()
    ]
    count, targets = len(rows), sum(of_row for _, of_row in rows)
    mean = sum(total for total, _ in rows) / targets
    if not math.isfinite(mean) or count < 2:
        return {"value": mean if math.isfinite(mean) else None, "count": count, "interval": None}
    squares = sum((total - mean * of_row) ** 2 for total, of_row in rows)
    margin = 1.96 * math.sqrt(squares * count / (count - 1)) / targets
    return {
        "value": mean,
        "count": count,
        "interval": [max(0, mean - margin), min(upper_bound, mean + margin)],
    }
