"""An example: one tokenized sequence, and which of its tokens are trained."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the label of a token that is not a target, as in Transformers
Side = Literal["chosen", "rejected"]  # of a pair; an answer that is labelled good counts as chosen


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence. It has at least one target, and its first token is never one."""

    input_ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    source: int = 0  # an index into the run's source names
    row: int = 0  # the row's number in its source, from 1
    extras: Mapping[str, Any] = field(default_factory=dict)  # a method's own numbers, such as an advantage
    side: Side | None = None
    continues: bool = False  # it belongs to the same row as the example before it
    weights: NDArray[np.float32] | None = None  # each target's weight in the loss, above 0; None is all 1
    row_json: str = ""  # what a reward gets of the row: see formats/row_kinds.py

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return int(self.is_target.sum())

    @property
    def prompt_length(self) -> int:
        """The tokens before the first target."""
        return int(self.is_target.argmax())

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.is_target, self.input_ids, IGNORED).astype(np.int64)
