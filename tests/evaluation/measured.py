"""Synthetic measurements, and the verdict on two of them."""

from looptrain.evaluation.compare import compare
from looptrain.evaluation.measurement import Measurement, RowSums
from looptrain.evaluation.scorer import EvalRows, Scorer
from looptrain.evaluation.verdict import add_verdict
from looptrain.methods.dpo import Dpo
from looptrain.methods.grpo import Grpo
from looptrain.methods.method import Method
from looptrain.methods.sft import SupervisedTuning
from looptrain.scoring.scores import Answer

SFT, DPO, GRPO = SupervisedTuning(), Dpo(), Grpo()


def measured(losses, texts=(), references=(), stopped=True):
    """Of supervised rows with ten targets each. `stopped` is for all answers, or a list."""
    stops = stopped if isinstance(stopped, list) else [stopped] * len(texts)
    answers = [Answer(*each) for each in zip(texts, references, stops, strict=True)]
    return Measurement(
        {(0, row): RowSums(10 * loss, 5, 10, 10) for row, loss in enumerate(losses)},
        {(0, row, 0): answer for row, answer in enumerate(answers)},
        32,
    )


def with_metric(losses, values, weights=None):
    """Of rows that each have one loss, and one value of the method's metric."""
    rows = zip(losses, values, [1] * len(losses) if weights is None else weights, strict=True)
    sums = {(0, row): RowSums(w * loss, w * value, w, w) for row, (loss, value, w) in enumerate(rows)}
    return Measurement(sums, {}, 32)


def rewards(values, weights=None):
    return with_metric([float("nan")] * len(values), values, weights)


def method_with(metric):
    return type("Mine", (Method,), {"metric": metric})()


def judged(
    before, after, *scores, method=SFT, copies=1, steps_tried=1, classes=(), drop=0, overlapping=(), **rows
):
    """Each `copies` rows in turn have one prompt. `classes` are those of the training rows."""
    scorer = Scorer(scores, None)
    scorer.classes, scorer.rows = (
        set(classes),
        EvalRows({key: key[1] // copies for key in after.rows}, **rows),
    )
    comparison = compare(before, after, method, scorer, overlapping)
    add_verdict(comparison, scorer, method is SFT, drop, (1, steps_tried))
    return comparison


def verdict(*arguments, **options):
    return judged(*arguments, **options)["verdict"]
