"""One source's records: its files read in turn, transformed, numbered and converted."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from looptrain.data.formats.convert import FileRecords, with_columns
from looptrain.data.formats.converter import BAD_ANSWER, ClassLabels, RowConverter
from looptrain.data.formats.records import DroppedRecord, Record
from looptrain.data.formats.squad import one_for_each_question
from looptrain.data.formats.transform import as_one_row, transformed
from looptrain.data.read.cells import excerpt
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import FileRows, Row, size_of
from looptrain.data.read.sources import Source, SourceFiles
from looptrain.data.store.counts import NoticeCounts, count_notice
from looptrain.errors import InputError
from looptrain.user_code import UserFunction

SAMPLE_ROWS, SAMPLE_CHARACTERS = 20_000, 4_000_000


class SourceRecords:
    """Iterate over it once. Its attributes then tell how the source was read.

    With `verdicts`, a false `label` drops its row, and a label that is no verdict raises ClassLabels.
    Rows are dropped only where the column was named for that, since 0 and 1 may be classes too.
    """

    def __init__(
        self, source: Source, files: SourceFiles, transform: UserFunction | None, verdicts: bool
    ) -> None:
        self._source, self._files, self._transform, self._verdicts = source, files, transform, verdicts
        self.formats: dict[str, None] = {}  # as an ordered set
        self.columns: dict[str, str] = {}
        self.unused_columns: list[str] = []
        self.prompt_form: list[str] = []
        self.notices: NoticeCounts = {}
        self._sizes = [path.stat().st_size + 1 for path in files.paths][: len(files.openers)] or [1]
        self._file: FileRows | None = None
        self._files_done = self._rows = self._rows_before_file = self._characters = 0

    def __iter__(self) -> Iterator[Record]:
        for notice in self._files.notices:
            count_notice(self.notices, notice)
        dropped_at = ""  # the place of the first row that its label dropped
        for open_file in self._files.openers:
            self._file, self._rows_before_file = open_file(), self._rows
            rows = self._rows_of(self._file)
            records = FileRecords(
                self._transformed(self._numbered(rows)),
                self._source.config,
                self._verdicts,
                self._source.kind,
                self._source.stored_format,
            )
            for record in self._described(self._file, records):
                if isinstance(record, DroppedRecord) and record.reason == BAD_ANSWER:
                    dropped_at = dropped_at or record.place
                yield record
            if self._has_enough():
                if dropped_at and records.converter and "label" not in self._source.config.columns:
                    self._check_remaining_labels(rows, records.converter)
                break
            self._files_done += 1
        column = self.columns.get("label", "label")
        is_named = "label" in self._source.config.columns or normalized(column) == "kto_tag"
        if dropped_at and not is_named and self._source.stored_format != 1:
            raise InputError(
                f"{dropped_at}: {excerpt(column)} is false or 0, which may mark a bad answer or be a class. "
                f"To leave such rows out, add label = {excerpt(column)} to data.columns. "
                'To train them all, add label = "".'
            )

    def rows(self) -> Iterator[tuple[int, Row]]:
        """In place of the records: the numbered rows that they are made from, after any transform."""
        for open_file in self._files.openers:
            yield from self._transformed(self._numbered(self._rows_of(open_file())))

    def share_read(self) -> float | None:
        """How much of what is to be read has been read so far, if that is known."""
        if self._files_done == len(self._files.openers) or self._rows == self._source.config.limit:
            return 1.0
        in_file = self._file.share_read(self._rows - self._rows_before_file) if self._file else None
        if in_file is None and len(self._sizes) == 1:
            return None
        done = sum(self._sizes[: self._files_done]) + self._sizes[self._files_done] * (in_file or 0.5)
        limit = self._source.config.limit
        return max(done / sum(self._sizes), self._rows / limit if limit else 0)

    def _rows_of(self, file: FileRows) -> Iterator[Row]:
        if self._transform:  # it gets each row as it was saved
            return map(with_columns, as_one_row(file.rows))
        return chain.from_iterable(map(one_for_each_question, map(with_columns, file.rows)))

    def _numbered(self, rows: Iterator[Row]) -> Iterator[tuple[int, Row]]:
        """Number a file's rows, counting on from the file before it. None is read after the last wanted."""
        for row in rows:
            self._rows += 1
            self._characters += size_of(row.value) if self._source.sampled else 0
            yield self._rows, row
            if self._has_enough():
                return

    def _transformed(self, rows: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
        """The rows that the transform makes of one keep its number."""
        if not (function := self._transform):
            return rows
        return (
            (number, question)
            for number, row in rows
            for made in transformed(row, function)
            for question in one_for_each_question(made)
        )

    def _has_enough(self) -> bool:
        has_sample = self._rows >= SAMPLE_ROWS or self._characters >= SAMPLE_CHARACTERS
        return self._rows == self._source.config.limit or (self._source.sampled and has_sample)

    def _described(self, file: FileRows, records: FileRecords) -> Iterator[Record]:
        """Yield the records, and note the file's format as soon as it is known."""
        for notice in file.notices:
            count_notice(self.notices, notice)
        found = None
        for record in records:
            if not found and (found := records.format):
                self.formats[found.name] = None
                self.columns |= found.columns
                self.unused_columns = found.unused_columns
                self.prompt_form = found.prompt_form
                for notice in found.notices:
                    count_notice(self.notices, notice)
            yield record

    def _check_remaining_labels(self, rest_of_file: Iterator[Row], converter: RowConverter) -> None:
        """Read on past `limit`, since only the whole source shows that a label is a verdict."""
        if self._source.sampled:
            raise ClassLabels  # a sample cannot tell, so it keeps every row
        later = (
            self._rows_of(open_file())
            for open_file in islice(self._files.openers, self._files_done + 1, None)
        )
        with suppress(InputError):  # a fault in rows that are not wanted
            for _, row in self._transformed(enumerate(chain(rest_of_file, chain.from_iterable(later)))):
                if isinstance(row.value, dict):
                    converter.check_label(row.value)
