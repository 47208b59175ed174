"""Which held-out rows count in a verdict, and which of them share a prompt and so count as one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from looptrain.data.prepare import PreparedData

RowId = tuple[int, int]  # a row's source, and its number there
Key = TypeVar("Key", bound=tuple[Any, ...])  # a RowId or a RowKey


@dataclass(frozen=True)
class HeldOutRows:
    prompts: dict[RowId, int]  # the hash of each row's prompt
    overlapping: frozenset[RowId] = frozenset()  # the rows that also appear in training
    labels: dict[RowId, bool] = field(default_factory=dict)  # for KTO, whether a row's one answer is good
    are_plain_text: bool = False

    @classmethod
    def of(cls, data: PreparedData, overlaps: Iterable[bool]) -> "HeldOutRows":
        """`overlaps` has a value for each held-out row."""
        ids = [key[:2] for key in data.eval.row_keys()]
        sides = zip(ids, (data.eval.by_side("targets") > 0).tolist(), strict=True)
        return cls(
            dict(zip(ids, data.eval.row_field("prompt").tolist(), strict=True)),
            frozenset(row for row, is_seen in zip(ids, overlaps, strict=True) if is_seen),
            {row: has_chosen for row, (has_chosen, has_rejected) in sides if has_chosen != has_rejected},
            data.prompting.style == "text",
        )

    def by_prompt(self, keys: Iterable[Key]) -> list[list[Key]]:
        groups = defaultdict(list)
        for key in keys:
            groups[self.prompts[key[0], key[1]]].append(key)
        return list(groups.values())
