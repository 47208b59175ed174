"""One model's result on each held-out row, which a later one is paired with."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from looptrain.data.store.split import RowKey
from looptrain.evaluation.held_out_loss import by_row
from looptrain.evaluation.held_out_rows import RowId
from looptrain.methods.loss import GroupMetrics
from looptrain.scoring.scores import Answer
from looptrain.storage.files import read_json, write_json


class RowLoss(NamedTuple):
    """Sums over a row's terms, which in supervised tuning are its targets."""

    loss: float
    figure: float  # the method's own, such as the tokens that were ranked first
    terms: float


@dataclass(frozen=True)
class Measurement:
    losses: dict[RowId, RowLoss]
    answers: dict[RowKey, Answer]  # for the rows that were scored
    max_new_tokens: int | str
    figure: str = "token_accuracy"

    @classmethod
    def of(
        cls,
        groups: Sequence[GroupMetrics],
        answers: dict[RowKey, Answer],
        max_new_tokens: int | str,
        figure: str,
    ) -> "Measurement":
        losses = {
            key: RowLoss(
                sum(group.sums["loss"] for group in of_row),
                sum(group.sums.get(figure, math.nan) for group in of_row),
                sum(group.count for group in of_row),
            )
            for key, of_row in sorted(by_row(groups).items())
        }
        own = {  # of a method that answers the rows itself
            (group.source, group.row, 0): Answer(sample["answer"], sample["reference"], not sample["cut"])
            for group in groups
            if (sample := group.sample)
        }
        return cls(losses, answers or own, max_new_tokens, figure)

    def only(self, rows: Sequence[RowId]) -> "Measurement":
        losses = {row: self.losses[row] for row in rows}
        answers = {key: answer for key, answer in self.answers.items() if key[:2] in losses}
        return replace(self, losses=losses, answers=answers)

    def write(self, file: Path) -> None:
        losses = [
            [*key, *(value if math.isfinite(value) else None for value in row)]
            for key, row in self.losses.items()
        ]
        answers = [[*key, asdict(answer)] for key, answer in self.answers.items()]
        file.parent.mkdir(exist_ok=True)
        write_json(file, vars(self) | {"losses": losses, "answers": answers})

    @classmethod
    def read(cls, file: Path) -> "Measurement | None":
        """None where the file is absent or damaged."""
        try:
            stored = read_json(file)
            losses = {
                (source, row): RowLoss._make(math.nan if value is None else value for value in sums)
                for source, row, *sums in stored["losses"]
            }
            answers = {(source, row, n): _answer(fields) for source, row, n, fields in stored["answers"]}
            return cls(losses, answers, stored["max_new_tokens"], stored["figure"])
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _answer(fields: dict[str, Any]) -> Answer:
    at_call = fields["at_call"] and _answer(fields["at_call"])
    return Answer(fields["text"], fields["reference"], fields["stopped"], at_call)
