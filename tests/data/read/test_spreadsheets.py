"""What spreadsheet programs leave in a table."""

import openpyxl
import pytest

from tests.data.bench import exchanges


def workbook(prepare, rows, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(prepare.folder / "book.xlsx")
    return prepare.folder / "book.xlsx"


def test_errors_and_formulas_without_a_value_are_dropped_and_counted(prepare):
    rows = [["question", "answer", "note"], ["Sum?", "=1+1"], ["Where?", "#N/A"], ["Open?", "No.", "#REF!"]]
    data = prepare(workbook(prepare, rows))
    assert exchanges(data) == [("Open?", "No.")]
    reasons = {tuple(tally["rows"]): why for why, tally in data.report.sources[0]["dropped"].items()}
    assert "formula has no value" in reasons[1,] and "#N/A" in reasons[2,]


@pytest.mark.parametrize("kind", ["xlsx", "csv"])
def test_a_table_that_is_as_wide_as_a_sheet(prepare, kind):
    rows = [["question", "answer"], ["Open?", "No."]]
    if kind == "xlsx":
        path = workbook(prepare, rows, XFD1=" ", XFD2=" ", A50000=" ")
    else:
        path = prepare.file("wide.csv", "".join(",".join(row) + "," * 16_382 + "\n" for row in rows))
    assert exchanges(prepare(path)) == [("Open?", "No.")]
