"""Classification metrics: F1, precision and recall, the confusion matrix, calibration, a test of guessing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.prompting import SHORT_SHARE, is_short
from looptrain.model.log_probs import LEAST_CLASS_MASS
from looptrain.reporting.comparison import ClassResults, ClassScores, ConfidenceBand
from looptrain.scoring.json_answers import json_object
from looptrain.scoring.scores import Answer, class_name
from looptrain.scoring.tool_calls import attempts_a_call

_MATRIX_CLASSES = 100  # the confusion matrix grows with the square of this
_SHUFFLES = 1000
_THRESHOLDS = 0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_BINS = 10  # of equal width, for the calibration


def are_short(references: Sequence[str]) -> bool:
    short = sum(
        is_short(name)
        and not attempts_a_call(name)
        and len(json_object(name) or ()) < 2  # several fields are scored one by one
        for name in map(class_name, references)
    )
    return short >= SHORT_SHARE * len(references)


def are_classes(references: Sequence[str], may_be_long: bool = False) -> bool:
    """Whether the references are short names, which repeat."""
    names = set(map(class_name, references))
    return 0 < len(names) <= len(references) / 2 and (may_be_long or are_short(references))


def macro_f1(answers: Sequence[Answer]) -> tuple[float, list[float]]:
    """The mean F1 of the references' classes, and that mean with each row left out in turn."""
    pairs = _pairs(answers)
    wanted, named = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
    hits = Counter(reference for reference, answer in pairs if reference == answer)

    def f1(name: str, is_wanted: bool = False, is_named: bool = False) -> float:
        """A class's F1, leaving out one row that has it as reference, as prediction or as both."""
        size = wanted[name] - is_wanted
        return 2 * (hits[name] - (is_wanted and is_named)) / (size + named[name] - is_named) if size else 0.0

    def without(reference: str, answer: str) -> float:
        # Only the row's own two classes change.
        names = dict.fromkeys((reference, answer))
        change = sum(f1(name, name == reference, name == answer) - f1(name) for name in names)
        return (total + change) / max(len(wanted) - (wanted[reference] == 1), 1)

    total = sum(map(f1, wanted))
    return total / max(len(wanted), 1), [without(*pair) for pair in pairs]


def describe_classes(answers: Sequence[Answer]) -> ClassResults:
    """The confusion matrix, the answers' scores, and the scores of the majority-class baseline."""
    pairs = Counter(_pairs(answers))
    sizes = Counter(wanted for wanted, _ in pairs.elements())
    names = sorted(sizes, key=lambda name: (-sizes[name], name))[:_MATRIX_CLASSES]
    rows = [[pairs[wanted, named] for named in names] for wanted in names]
    majority = sizes[names[0]]
    results: ClassResults = {
        "count": len(sizes),
        "names": names,
        "confusion": [[*row, sizes[name] - sum(row)] for name, row in zip(names, rows, strict=True)],
        "accuracy": sum(pairs[name, name] for name in sizes) / len(answers),
        "macro_f1": macro_f1(answers)[0],
        "distinct_answers": len({named for _, named in pairs}),
        "commonest_share": majority / len(answers),
        "commonest_macro_f1": 2 * majority / (majority + len(answers)) / len(sizes),
        "by_class": _by_class(pairs),
    }
    if all(each.probability is not None for each in answers):
        sure = np.array([each.probability for each in answers])
        is_right = np.array([wanted == named for wanted, named in _pairs(answers)])
        bins = np.minimum(sure * _BINS, _BINS - 1).astype(int)
        results["calibration"] = [_band(at / _BINS, sure, is_right, bins == at) for at in np.unique(bins)]
        gaps = np.bincount(bins, sure - is_right)
        results["calibration_error"] = float(np.abs(gaps).sum() / len(answers))
        results["thresholds"] = [_band(each, sure, is_right, sure >= each) for each in _THRESHOLDS]
        results["outside_classes"] = sum((each.class_mass or 0) < LEAST_CLASS_MASS for each in answers)
    return results


def _by_class(pairs: Counter[tuple[str, str]]) -> list[ClassScores]:
    """Each class of the references, the largest first. One that is never predicted has no precision."""
    wanted, named = (Counter(pair[side] for pair in pairs.elements()) for side in (0, 1))
    return [
        ClassScores(
            name=name,
            count=wanted[name],
            precision=pairs[name, name] / named[name] if named[name] else None,
            recall=pairs[name, name] / wanted[name],
        )
        for name in sorted(wanted, key=lambda name: (-wanted[name], name))
    ]


def _band(lowest: float, sure: NDArray[Any], is_right: NDArray[Any], taken: NDArray[Any]) -> ConfidenceBand:
    return ConfidenceBand(
        lowest=float(lowest),
        count=int(taken.sum()),
        coverage=float(taken.mean()),
        probability=float(sure[taken].mean()) if taken.any() else None,
        accuracy=float(is_right[taken].mean()) if taken.any() else None,
    )


def chance_of_guessing(answers: Sequence[Answer]) -> float:
    """The p-value of a permutation test: how often the same answers, shuffled, score at least as well."""
    _, codes = np.unique(np.array(_pairs(answers), object), return_inverse=True)
    wanted, named = codes.reshape(-1, 2).T
    draw, hits = np.random.default_rng(0), (wanted == named).sum()
    return float(np.mean([(wanted == draw.permutation(named)).sum() >= hits for _ in range(_SHUFFLES)]))


def _pairs(answers: Sequence[Answer]) -> list[tuple[str, str]]:
    return [(class_name(answer.reference), class_name(answer.text)) for answer in answers]
