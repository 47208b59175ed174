"""Predictions as the columns of a table, and the warnings about them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from looptrain.data.prompting import Task
from looptrain.inference.predictor import Decoding, Prediction
from looptrain.scoring.json_answers import json_object


@dataclass(frozen=True)
class Columns:
    """Which columns the rows get. Every row gets the same."""

    classes: Sequence[str]
    fields: Sequence[str]
    has_cut: bool
    has_episodes: bool
    warnings: list[str]

    @classmethod
    def of(
        cls, predictions: Iterable[Prediction], decoding: Decoding, task: Task, as_classes: bool
    ) -> "Columns":
        counts, first_problem = Counter[str](), None
        for each in predictions:
            counts["episodes"] += bool(each.episode)
            counts["cut episodes" if each.episode else "cut"] += each.is_cut
            counts["failed"] += bool(each.problem)
            counts["outside"] += each.is_outside_classes
            first_problem = first_problem or each.problem
        messages = {
            "failed": ("rows without a prediction", f" The first is {first_problem}"),
            "cut": (
                f"answers truncated at the token limit of {decoding.max_new_tokens:,}",
                " Raise --max-new-tokens.",
            ),
            "cut episodes": ("episodes cut short by --max-new-tokens or method.max_turns", ""),
            "outside": (
                "rows on which all classes together have under half of the probability",
                " They got the likeliest class. For free answers, add --generate.",
            ),
        }
        warnings = [
            f"{what}: {counts[key]:,}.{more}" for key, (what, more) in messages.items() if counts[key]
        ]
        has_cut = bool(decoding.schema or (task.schema and counts["cut"]))
        fields = list((decoding.schema or {}).get("properties", ()))
        return cls(
            list(task.labels) if as_classes else [], fields, has_cut, bool(counts["episodes"]), warnings
        )

    def row(self, prediction: Prediction) -> dict[str, Any]:
        row: dict[str, Any] = {"prediction": prediction.text}
        if self.classes:
            found = prediction.probabilities
            row["probability"] = found and max(found)
            row["probabilities"] = found and dict(zip(self.classes, found, strict=True))
        if self.has_cut:
            row["cut"] = prediction.is_cut
        if self.has_episodes:
            row["episode"] = prediction.episode
        values = json_object(prediction.text or "") if self.fields and not prediction.is_cut else None
        return row | {
            f"prediction.{name}" if name in row else name: (values or {}).get(name) for name in self.fields
        }
