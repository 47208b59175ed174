"""The counts that are kept about a source's rows, and stored beside them in the cache."""

import json
from dataclasses import dataclass, field
from typing import Any, TypedDict

from looptrain.data.read.row import Notice
from looptrain.data.render.rows import RenderedRow

_ROWS_LISTED = 10
TOOLS_KEPT = 64

NoticeCounts = dict[str, tuple[str, int]]  # for each kind of notice, the first text and how many there were


class Tally(TypedDict):
    """How many rows were dropped or changed for one reason, and the numbers of the first few."""

    count: int
    rows: list[int]


@dataclass
class RowCounts:
    """Totals over the rows of one source. `write_rows` adds them up."""

    rows: int = 0  # all rows, including those that were dropped
    max_token_id: int = 0
    styles: list[str] = field(default_factory=list)  # the distinct values of RenderedRow.style
    systems: list[str | None] = field(default_factory=list)  # two are enough to show a difference
    tools: list[str] = field(default_factory=list)  # as JSON: the first distinct ones, up to TOOLS_KEPT
    dropped: dict[str, Tally] = field(default_factory=dict)  # by reason
    changed: dict[str, Tally] = field(default_factory=dict)
    variables: dict[str, Any] | None = None  # the template variables that are the same in every chat
    notices: NoticeCounts = field(default_factory=dict)  # warnings about skipped rows
    first_error: str | None = None  # why the first skipped row was skipped; it may quote the data
    image_sides: list[int] = field(default_factory=list)  # the least and the most of the images' longer sides

    def add(self, row: RenderedRow) -> None:
        self.rows += 1
        if row.style and row.style not in self.styles:
            self.styles.append(row.style)
        if row.style in ("chat", "completion") and row.system not in self.systems and len(self.systems) < 2:
            self.systems.append(row.system)
        if row.notice:
            count_notice(self.notices, row.notice)
        self.first_error = self.first_error or row.error
        if row.dropped:
            self.drop(row.number, row.dropped)
            return
        if row.style == "chat":
            self.variables = in_common(self.variables, row.variables)
        for tool in row.tools:
            if len(self.tools) < TOOLS_KEPT and (text := json.dumps(tool, default=str)) not in self.tools:
                self.tools.append(text)
        for change in sorted(row.changes):
            _count(self.changed, change, row.number)
        if sides := [each.image.longer_side for example in row.examples for each in example.images]:
            self.image_sides = [min(sides + self.image_sides), max(sides + self.image_sides)]
        self.max_token_id = max(self.max_token_id, *(int(e.input_ids.max()) for e in row.examples))

    def drop(self, number: int, reason: str) -> None:
        _count(self.dropped, reason, number)


@dataclass
class SourceSummary:
    """Everything that the report says about one source. `SourceRecords` fills it in as it reads."""

    commit: str | None  # the commit of a Hub data set
    has_class_labels: bool  # its `label` column was found to hold classes, so it dropped no row
    formats: dict[str, None] = field(default_factory=dict)  # as an ordered set
    columns: dict[str, str] = field(default_factory=dict)  # the column or the template of each field
    unused_columns: list[str] = field(default_factory=list)
    prompt_form: list[str] = field(default_factory=list)  # see `Prompting.form`
    file_notices: NoticeCounts = field(default_factory=dict)
    counts: RowCounts = field(default_factory=RowCounts)
    share_read: float | None = 1.0  # below 1 for a sample; None if the total size is unknown

    @property
    def notices(self) -> list[str]:
        found = (self.file_notices | self.counts.notices).values()
        return [f"{text} ({count - 1:,} more like this.)" if count > 1 else text for text, count in found]


def in_common(first: dict[str, Any] | None, second: dict[str, Any] | None) -> dict[str, Any] | None:
    """The items that both have. Where one is None, the other is returned."""
    if first is None or second is None or first == second:
        return second if first is None else first
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def count_notice(notices: NoticeCounts, notice: Notice) -> None:
    text, count = notices.get(notice.kind, (notice.text, 0))
    notices[notice.kind] = text, count + 1


def _count(tallies: dict[str, Tally], reason: str, number: int) -> None:
    tally = tallies.setdefault(reason, {"count": 0, "rows": []})
    tally["count"] += 1
    if len(tally["rows"]) < _ROWS_LISTED and number not in tally["rows"]:
        tally["rows"].append(number)
