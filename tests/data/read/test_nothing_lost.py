"""No row, sheet or file is lost or misread by a guess, and an old run still gets the rows that it had."""

import openpyxl
import pytest

from looptrain.config.schema import SourceConfig
from looptrain.data.read.cells import BrokenCell
from looptrain.data.read.sources import Source, find_source
from looptrain.errors import InputError
from tests.data.bench import exchanges, texts

BODY = "Is it open?,Until six.\nIs it far?,Ten minutes.\n"
PAIRS = [("Is it open?", "Until six."), ("Is it far?", "Ten minutes.")]
TABLE = "question,answer\n" + BODY
DUTCH = {"columns": {"prompt": "Vraag", "completion": "Antwoord"}}
NUMBERED = {"columns": {"prompt": "column 1", "completion": "column 2"}}


def rows_of(path, stored_format=None, **settings):
    config = SourceConfig(path=str(path), **settings)
    files = find_source(Source(config, stored_format=stored_format))
    return [row.value for open_file in files.openers for row in open_file().rows]


def saved(prepare, kind="xlsx", **sheets):
    if kind == "csv":
        return prepare.file("rows.csv", *sheets.values())
    book = openpyxl.Workbook()
    for title, text in sheets.items():
        sheet = book.create_sheet(title)
        for line in text.splitlines():
            sheet.append(line.split(","))
    book.save(prepare.folder / "rows.xlsx")
    return prepare.folder / "rows.xlsx"


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("text", "settings", "line"),
    [
        ("Is it free?,On Sundays.\n\n" + TABLE, {}, 3),
        ("Prompt,Response\n" + TABLE, {}, 2),
        ("Prompt,Response\nquestion,answer,id\n" + BODY.replace("\n", ",7\n"), {}, 2),
        ("Text,Museum guide\nVraag,Antwoord\n" + BODY, DUTCH, 2),
        ("Museum guide,May\nVraag,Antwoord\n" + BODY, DUTCH, 2),
        ("Exported,2024-05-01\nBy,Front desk\nVraag,Antwoord\n" + BODY, DUTCH, 3),
    ],
)
def test_an_unclear_header_is_asked_for(prepare, kind, text, settings, line):
    path = saved(prepare, kind, Rows=text)
    with pytest.raises(InputError, match=f"(?s)rows.{kind}.*data.header"):
        prepare(path)
    with pytest.raises(InputError, match=f"(?s)rows.{kind}.*line 1: .*data.header = {line}"):
        rows_of(path, **settings)
    assert exchanges(prepare(path, header=line, **settings)) == PAIRS


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
@pytest.mark.parametrize("text", [BODY, "warm,good\ncold,bad\nkind,good\n", "two,2\nsix,6\n"])
def test_a_first_row_of_data_does_not_become_the_header(prepare, kind, text):
    path = saved(prepare, kind, Rows=text)
    with pytest.raises(InputError, match='(?s)line 1: .*If there is no header, set data.header = "none"'):
        rows_of(path)
    pairs = [tuple(line.split(",")) for line in text.splitlines()]
    assert exchanges(prepare(path, header="none", **NUMBERED)) == pairs


@pytest.mark.parametrize(
    ("text", "settings", "first"),
    [
        ("Museum guide\n" + TABLE, {}, "Is it open?"),
        ("Exported,2024-05-01\n\n" + TABLE, {}, "Is it open?"),
        ("Visitor,,Staff\nid,question,answer\n1,Open?,Yes.\n", {}, "1"),
        ("Exported,today\nid,question,answer\n1,Open?,Yes.\n", {}, "1"),
        ("Nr.,Vraag,Antwoord\n1,Open?,Ja.\n", {}, "1"),
        ("text,label\nGreat,good\nIt was far too long.,bad\n", {}, "Great"),
        ("question,A,B,correct\nLargest,Sun,Moon,A\n", {"prompt": "{question} {A} {B}"}, "Largest"),
        (
            "text,Is it spam?\nHello,no\n",
            {"columns": {"prompt": "text", "completion": "Is it spam?"}},
            "Hello",
        ),
        (TABLE + TABLE, {}, "Is it open?"),
    ],
)
def test_an_ordinary_table_needs_no_header_setting(prepare, text, settings, first):
    assert next(iter(rows_of(prepare.file("rows.csv", text), **settings)[0].values())) == first


def test_a_header_on_an_empty_line_is_refused(prepare):
    with pytest.raises(InputError, match="line 2 holds no header"):
        rows_of(prepare.file("rows.csv", "Guide\n\n" + TABLE), header=2)


def test_an_eval_file_without_the_title_stops_the_run(prepare):
    held_out = str(prepare.file("held.csv", TABLE))
    with pytest.raises(InputError, match="(?s)held.csv.*header line"):
        prepare(prepare.file("rows.csv", "Prompt,Response\n" + TABLE), header=2, eval_path=held_out)


@pytest.mark.parametrize("second", [TABLE, BODY, "Vraag,Antwoord\n" + BODY])
def test_a_second_sheet_with_data_is_asked_about(prepare, second):
    path = saved(prepare, Notes="Made in May", May=TABLE, June=second)
    with pytest.raises(InputError, match='several sheets: May, June.*subset = "May"'):
        rows_of(path)
    assert len(rows_of(path, subset="May")) == 2


def test_sheets_that_are_named_for_splits_are_those_splits(prepare):
    sheets = {name: f"question,answer\n{name}?,Yes." for name in ("Train", "Test")}
    path = saved(prepare, **sheets)
    for settings in {}, {"subset": "Train"}:
        data = prepare(path, eval_path=str(path), **settings)
        assert exchanges(data) == [("Train?", "Yes.")] and "Test?" in texts(data, data.eval)[0]


def test_a_hidden_sheet_is_no_rival(prepare):
    path = saved(prepare, Rows="question,answer\nOpen?,Yes.", Lists="colour,size\nred,S")
    book = openpyxl.load_workbook(path)
    book["Lists"].sheet_state = "hidden"
    book.save(path)
    assert exchanges(prepare(path)) == [("Open?", "Yes.")]


@pytest.mark.parametrize(
    ("own", "other"), [("train", "testset"), ("trainData", "testData"), ("data", "holdout")]
)
def test_other_spellings_of_a_test_file_are_left_out(prepare, own, other):
    for name in own, other:
        file = prepare.file(f"folder/{name}.csv", f"question,answer\n{name}?,Yes.\n")
    assert exchanges(prepare(file.parent)) == [(f"{own}?", "Yes.")]


def test_all_sheets_can_be_read(prepare):
    path = saved(prepare, Notes="Made in May", May=TABLE, June="Answer,Question\nYes.,Free?")
    data = prepare(path, subset="*")
    assert exchanges(data) == [*PAIRS, ("Free?", "Yes.")] and "not read: Notes" in data.report.warnings[0]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_error_values_are_dropped_and_counted_and_words_are_answers(prepare, kind):
    answers = ["#N/A", "N/A", "#DIV/0!", "None", "#WERT!", "#1", "Excel shows #N/A"]
    data = prepare(saved(prepare, kind, Rows="question,answer\n" + "".join(f"Why?,{a}\n" for a in answers)))
    assert [answer for _, answer in exchanges(data)] == ["N/A", "None", "#1", "Excel shows #N/A"]
    assert data.report.dropped == {"a cell holds a spreadsheet's error, such as #N/A": 3}


@pytest.mark.parametrize("left", ["test.csv", "validation/a.csv", "dataset_info.json", "README_zh.md"])
def test_a_folder_without_a_train_file_leaves_out_what_is_not_for_training(prepare, left):
    folder = prepare.file("set/museum.csv", TABLE).parent
    prepare.file(f"set/{left}", '{"museum": {"file_name": "museum.csv"}}' if "info" in left else TABLE)
    data = prepare(folder)
    assert exchanges(data) == PAIRS and left in data.report.warnings[0]


def test_evaluation_takes_only_the_files_of_its_split(prepare):
    prepare.file("set/test.csv", "question,answer\nIs it free?,On Sundays.\n")
    folder = prepare.file("set/museum.csv", TABLE).parent
    report = prepare(folder, eval_path=str(folder)).report
    assert (report.train_rows, report.eval_rows) == (2, 1)


def test_a_name_that_may_mean_a_split_is_asked_about(prepare):
    folder = prepare.file("set/blood_test.csv", TABLE).parent
    assert len(rows_of(folder)) == 2
    prepare.file("set/diet.csv", TABLE)
    with pytest.raises(InputError, match="blood_test.csv may be meant for evaluation") as caught:
        rows_of(folder)
    assert len(rows_of(str(caught.value).partition("the glob ")[2])) == 4


PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n"


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("guide.pdf", PDF, {}, "does not read. Save its text as .txt"),
        ("guide.pdf", PDF, {"format": "text", "encoding": "latin-1"}, "does not read"),
        ("guide.docx", b"PK\3\4\0\0", {}, "does not read. Save its text as .txt"),
        ("guide.txt", PDF, {}, "is not text.*application/pdf"),
        ("rows.csv", b"PK\3\4" + bytes(40), {}, "is not text.*application/zip"),
        ("dataset_info.json", '{"a": {"file_name": "a.json"}}', {}, "describes data sets"),
        ("run.yaml", "base_model: m\nlora_r: 8\n", {}, "is a YAML file.*TOML.*jsonl"),
        ("run.toml", "[model]\n", {}, "Give it as --config"),
    ],
)
def test_what_is_not_data_gets_a_plain_no(prepare, name, content, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        rows_of(prepare.file(name, content), **settings)
    assert "format =" not in str(caught.value) and "data.encoding" not in str(caught.value)


def test_a_folder_of_documents_gets_the_same_answer(prepare):
    with pytest.raises(InputError, match="holds no data file.*guide.pdf.*Save its text"):
        rows_of(prepare.file("set/guide.pdf", PDF).parent)


def test_an_old_run_gets_its_old_rows(prepare):
    clean = rows_of(prepare.file("set/museum.csv", TABLE))
    assert rows_of(prepare.file("late.csv", "Is it free?,On Sundays.\n" + TABLE), 1) == clean
    assert rows_of(prepare.file("titled.csv", "Input,Output\nq,a\n"), 1) == [{"Input": "q", "Output": "a"}]
    assert rows_of(saved(prepare, May=TABLE, June=TABLE), 1) == clean
    assert rows_of(prepare.file("set/test.csv", TABLE).parent, 1) == clean * 2
    [row] = rows_of(prepare.file("errors.csv", "q,a\nŁódź,#N/A\n".encode("cp1250")), 1)
    assert row == {"q": "£ódŸ", "a": "#N/A"} and not isinstance(row["a"], BrokenCell)
