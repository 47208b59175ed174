"""Each held-out row's own result under two models, as a table's rows."""

import math
from typing import Any

from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import questions
from looptrain.evaluation.measurement import Measurement
from looptrain.evaluation.scorer import Scorer
from looptrain.methods.rewards import row_of

_WORST_ANSWERS = 3


def row_results(
    before: Measurement, after: Measurement, scorer: Scorer, data: PreparedData
) -> list[dict[str, Any]]:
    """The first model's columns start with `base_`. Only the rows that were scored have answers."""
    sides = {"base_": before, "": after}
    names = [name for name in scorer.names(after.answers) if not scorer.is_macro_f1(name, after.answers)]
    scores = {
        prefix + name: scorer.by_row(name, side.answers) for name in names for prefix, side in sides.items()
    }
    rows = []
    asked = zip(data.eval.row_keys(), questions(data.eval, len(data.eval)), strict=True)
    for index, (key, question) in enumerate(asked):
        ends_in_a_stop = question.reference[-1] in data.prompting.stop_token_ids
        row: dict[str, Any] = {
            "source": data.sources[key[0]],
            "row": key[1],
            "prompt": data.tokenizer.decode(question.prompt),
            "reference": data.tokenizer.decode(
                question.reference[:-1] if ends_in_a_stop else question.reference
            ),
        }
        if known := row_of(data.eval.examples(index)[-1]):
            row["reference"] = known.get("answer") or ""
        for prefix, side in sides.items():
            loss, figure, terms = side.losses[key[:2]]
            for name, total in ("loss", loss), (side.figure, figure):
                row[prefix + name] = total / terms if math.isfinite(total) else None
            if answer := side.answers.get(key):
                row |= {f"{prefix}answer": answer.text, f"{prefix}cut": not answer.stopped}
        rows.append(row | {name: values[key] for name, values in scores.items() if key in values})
    return rows


def worst_answers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The answers that differ from their reference, from the highest loss down."""
    wrong = [row for row in rows if "answer" in row and row["answer"].split() != row["reference"].split()]
    wrong.sort(key=lambda row: -math.inf if row["loss"] is None else -row["loss"])
    return wrong[:_WORST_ANSWERS]
