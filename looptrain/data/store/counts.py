"""The counts that are kept about a source's rows, and stored beside them in the cache."""

from dataclasses import dataclass, field
from typing import TypedDict

from looptrain.data.render.renderer import RenderedRow

ROWS_LISTED = 10


class Tally(TypedDict):
    """How many rows were dropped or changed for one reason, and the numbers of the first few."""

    count: int
    rows: list[int]


@dataclass
class RowCounts:
    """Totals over the rows of one source. `write_rows` adds them up and returns them."""

    rows: int = 0  # including those that were dropped
    rows_with_stop: int = 0  # whose last example trains a stop token
    max_token_id: int = 0
    styles: list[str] = field(default_factory=list)  # the distinct values of RenderedRow.style
    systems: list[str | None] = field(default_factory=list)  # at most two, which shows that they differ
    dropped: dict[str, Tally] = field(default_factory=dict)  # by reason
    changed: dict[str, Tally] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # about single rows that were skipped
    first_error: str | None = None  # why the first skipped row was skipped; it may quote the data

    def add(self, row: RenderedRow, stop_ids: set[int]) -> None:
        self.rows += 1
        if row.style and row.style not in self.styles:
            self.styles.append(row.style)
        if row.style in ("chat", "completion") and row.system not in self.systems and len(self.systems) < 2:
            self.systems.append(row.system)
        if row.notice:
            self.notices.append(row.notice)
        self.first_error = self.first_error or row.error
        if row.dropped:
            _count(self.dropped, row.dropped, row.number)
            return
        for change in sorted(row.changes):
            _count(self.changed, change, row.number)
        self.max_token_id = max(self.max_token_id, *(int(e.input_ids.max()) for e in row.examples))
        targets = row.examples[-1].input_ids[row.examples[-1].is_target]
        # The stop token is nearly always the last target, which saves building the list.
        self.rows_with_stop += int(targets[-1]) in stop_ids or not stop_ids.isdisjoint(targets.tolist())


@dataclass(frozen=True)
class SourceSummary:
    """Everything that the report says about one source."""

    format: str
    columns: dict[str, str]  # the column that each field was read from
    unused_columns: list[str]
    notices: list[str]
    counts: RowCounts


def _count(tallies: dict[str, Tally], reason: str, number: int) -> None:
    tally = tallies.setdefault(reason, {"count": 0, "rows": []})
    tally["count"] += 1
    if len(tally["rows"]) < ROWS_LISTED and number not in tally["rows"]:
        tally["rows"].append(number)
