"""Any number of measured models in order, each paired with the best."""

from collections.abc import Collection, Sequence

from looptrain.evaluation.compare import compare
from looptrain.evaluation.measurement import Measurement, RowId
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.verdict import directions, is_void, notes_on
from looptrain.methods.method import Method
from looptrain.reporting.comparison import RankedModel, Ranking
from looptrain.reporting.text import find_metric


def rank(
    names: Sequence[str],
    measured: Sequence[Measurement],
    method: Method,
    scorer: Scorer,
    overlapping: Collection[RowId],
    by_score: bool,
) -> Ranking:
    """Rank by the first score that covers any row, or without `by_score` by the method's best metric."""
    # Changes are compared and not means, since a loss per token depends on the tokenizer.
    from_first = [compare(measured[0], each, method, scorer, overlapping) for each in measured]
    first = from_first[0]
    scores = [
        name for name, each in first["difference"].items() if each["count"] and name not in first["metrics"]
    ]
    key = find_metric(scores[0] if by_score and scores else method.best_metric.name, first["metrics"])
    changes = [each["difference"].get(key.name, {"value": None})["value"] for each in from_first]
    sign = -1 if key.higher_is_better else 1
    order = sorted(range(len(names)), key=lambda at: (changes[at] is None, sign * (changes[at] or 0)))
    models: list[RankedModel] = []
    notes: list[str] = []
    for at in order:
        paired = compare(measured[order[0]], measured[at], method, scorer, overlapping)
        # The best was picked by these very rows, so the test is stricter the more rivals it had.
        found = directions(paired, (len(names) - 1, 1))
        standing = "worse" if found.get(key.name, 0) < 0 else "too close to tell"
        if key.name in found and is_void(paired, key):
            standing = "not judged"
        models.append(RankedModel(**paired["tuned"], name=names[at], standing=standing if models else "best"))
        if at != order[0]:
            models[-1]["difference"] = paired["difference"]
        notes += notes_on(paired, names[at])
    if any(each["answers"]["cut"] for each in models):
        notes.append("Answers that were cut lower a score. To let them finish, raise --max-new-tokens.")
    warnings = [] if first["is_held_out"] else ["Every row also appears in training. Measure other rows."]
    return Ranking(
        ranked_by=key.name,
        ranking=models,
        rows=first["rows"],
        metrics=first["metrics"],
        notes=list(dict.fromkeys(notes)),
        warnings=warnings,
    )
