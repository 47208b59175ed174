"""One evaluation during training: the held-out loss, task scores, sample answers and the worst rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from looptrain.batching.layout import Layout
from looptrain.config.schema import EvalConfig
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import generate_answers, questions
from looptrain.evaluation.held_out_loss import measure_loss, worst_rows
from looptrain.evaluation.scores import score
from looptrain.methods.method import Method
from looptrain.methods.metrics import logged_means
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float | None]  # by their logged names, such as `eval/loss`
    samples: list[dict[str, str]]  # each has a prompt, its reference and the model's answer
    worst_rows: list[dict[str, Any]]


def evaluate_policy(
    policy: Policy,
    method: Method,
    data: PreparedData,
    settings: EvalConfig,
    layout: Layout,
    processes: Processes,
    check_for_stop: Callable[[], None],
) -> Evaluation:
    """Evaluate without dropout. `check_for_stop` is called between batches, on every rank. A collective."""
    asked = questions(data.eval, max(settings.samples, settings.score_rows if settings.scores else 0))
    policy.eval()
    groups = measure_loss(policy, method, data.eval, layout, processes, check_for_stop)
    answers = generate_answers(policy, asked, data, settings.max_new_tokens, processes, check_for_stop)
    policy.train()

    metrics = logged_means("eval", groups, method, data.sources)
    metrics |= {f"eval/{name}": score(name, answers).value for name in settings.scores}
    samples = [
        {
            "prompt": data.tokenizer.decode(question.prompt),
            "reference": answer.reference,
            "answer": answer.text,
        }
        for question, answer in zip(asked[: settings.samples], answers, strict=False)
    ]
    return Evaluation(metrics, samples, worst_rows(groups, data.eval, data.sources, data.tokenizer))
