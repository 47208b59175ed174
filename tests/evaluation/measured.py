"""Synthetic measurements, and the verdict on two of them."""

from looptrain.evaluation.compare import compare
from looptrain.evaluation.held_out_rows import HeldOutRows
from looptrain.evaluation.measurement import Measurement, RowLoss
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.verdict import with_verdict
from looptrain.scoring.scores import Answer


def measured(losses, texts=(), references=(), stopped=True):
    """Of supervised rows with ten targets each. `stopped` is for all answers, or a list."""
    stops = stopped if isinstance(stopped, list) else [stopped] * len(texts)
    answers = [Answer(*each) for each in zip(texts, references, stops, strict=True)]
    return Measurement(
        {(0, row): RowLoss(10 * loss, 5, 10) for row, loss in enumerate(losses)},
        {(0, row, 0): answer for row, answer in enumerate(answers)},
        32,
    )


def of_method(figure, losses, values):
    rows = {(0, row): RowLoss(*each, 1) for row, each in enumerate(zip(losses, values, strict=True))}
    return Measurement(rows, {}, 32, figure)


def judged(before, after, *scores, copies=1, steps_tried=1, classes=(), chosen_drop=0, **rows):
    """Each `copies` rows in turn have one prompt. `classes` are those of the training rows."""
    scorer = Scorer(scores, None)
    scorer.classes, scorer.prompts = set(classes), {key: key[1] // copies for key in after.answers}
    held_out = HeldOutRows({key: key[1] // copies for key in after.losses}, **rows)
    comparison = compare(before, after, scorer, held_out) | {"chosen_drop": chosen_drop}
    return with_verdict(comparison, steps_tried=(1, steps_tried))


def verdict(*arguments, **options):
    return judged(*arguments, **options)["verdict"]
