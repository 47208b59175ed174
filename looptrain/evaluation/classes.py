"""Where the answers are classes: macro F1, the commonest class's share and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from looptrain.evaluation.intervals import Z_95
from looptrain.evaluation.scores import Answer, class_name
from looptrain.evaluation.tool_calls import attempts_a_call

_MAX_CLASSES, _MAX_WORDS, _MAX_CHARACTERS = 100, 6, 60
Pairs = Counter[tuple[str, str]]  # how often each class was wanted, and each was named


def are_classes(references: Sequence[str], may_be_long: bool = False) -> bool:
    """Whether the references are a few short names, which repeat."""
    names = set(map(class_name, references))
    are_short = all(
        len(name.split()) <= _MAX_WORDS and len(name) <= _MAX_CHARACTERS and not attempts_a_call(name)
        for name in names
    )
    return (are_short or may_be_long) and 0 < len(names) <= min(_MAX_CLASSES, len(references) / 2)


def macro_f1(answers: Sequence[Answer]) -> tuple[float, list[float]]:
    """The mean F1 of the references' classes, and that figure with each row left out in turn."""
    rows = _pairs(answers)
    pairs = Counter(rows)
    without = {pair: _macro_f1(pairs - Counter([pair])) for pair in pairs}
    return _macro_f1(pairs), [without[row] for row in rows]


def describe_classes(answers: Sequence[Answer]) -> dict[str, Any]:
    """The confusion matrix, and what always naming the commonest class would score.

    The matrix has a row for each class, the commonest first. Its last column counts all other answers.
    """
    pairs = Counter(_pairs(answers))
    sizes = Counter(wanted for wanted, _ in pairs.elements())
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    rows = [[pairs[wanted, named] for named in names] for wanted in names]
    return {
        "names": names,
        "confusion": [[*row, sizes[name] - sum(row)] for name, row in zip(names, rows, strict=True)],
        "commonest_share": sizes[names[0]] / len(answers),
        "commonest_macro_f1": _macro_f1(Counter({(name, names[0]): sizes[name] for name in names})),
    }


def beats_chance(confusion: list[list[int]]) -> bool:
    """Whether the answers are right clearly more often than they would be in a random order.

    This is the test of Cohen's kappa against zero, on the answers that name a class.
    """
    counts = np.array(confusion)[:, :-1]
    shares = counts / max(counts.sum(), 1)
    wanted, named = shares.sum(1), shares.sum(0)
    by_chance = wanted @ named
    variance = (by_chance + by_chance**2 - (wanted * named) @ (wanted + named)) / max(counts.sum(), 1)
    return bool(shares.trace() - by_chance > Z_95 * max(variance, 1e-12) ** 0.5)


def _pairs(answers: Sequence[Answer]) -> list[tuple[str, str]]:
    return [(class_name(answer.reference), class_name(answer.text)) for answer in answers]


def _macro_f1(pairs: Pairs) -> float:
    wanted, named = Counter[str](), Counter[str]()
    for (reference, answer), count in pairs.items():
        wanted[reference] += count
        named[answer] += count
    return sum(2 * pairs[name, name] / (wanted[name] + named[name]) for name in wanted) / max(len(wanted), 1)
