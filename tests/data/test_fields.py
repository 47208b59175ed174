"""`data.fields` makes the answer a JSON object of columns, and changes no value."""

import datetime
import json
from decimal import Decimal

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from looptrain.config.schema import SourceConfig, SourceSettings
from looptrain.data.formats.images import references_of
from looptrain.data.prompt_rows import PromptReader, TrainedSource, find_prompt_files, rows_in
from looptrain.data.read.sources import Source
from looptrain.data.source_records import records_of
from looptrain.errors import InputError
from tests.data.bench import exchanges

ORDERS = "text,name,item,qty\nZoë wants 2 ropes,Zoë,rope,2\nHello there,,,\n"
FIELDS = ["name", "item", "qty"]


def records(path, kind="answers", **settings):
    return list(records_of(Source(SourceConfig(path=str(path), **settings), kind=kind)))


def answers(path, **settings):
    return [record.messages[-1]["content"] for record in records(path, **settings)]


def test_a_table_needs_no_other_setting_and_an_empty_row_is_kept(prepare):
    assert exchanges(prepare(prepare.file("orders.csv", ORDERS), fields=FIELDS)) == [
        ("Zoë wants 2 ropes", '{"name": "Zoë", "item": "rope", "qty": 2}'),
        ("Hello there", '{"name": null, "item": null, "qty": null}'),
    ]


def test_other_fields_are_not_taken_from_the_cache(prepare):
    path = prepare.file("orders.csv", ORDERS)
    assert exchanges(prepare(path, fields=["item", "qty"]))[0][1] == '{"item": "rope", "qty": 2}'
    assert exchanges(prepare(path, fields=["qty", "item"]))[0][1] == '{"qty": 2, "item": "rope"}'


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["3", "2.50", "-7", "", "NaN", "1e-05"], [3, 2.5, -7, None, None, 1e-05]),
        (["TRUE", "false"], [True, False]),
        (["[1]", "{}"], [[1], {}]),
        (["Kim", "NaN", "true", " "], ["Kim", "NaN", "true", None]),
    ],
)
def test_a_tables_column_has_one_type(prepare, cells, values):
    path = prepare.file("rows.csv", "text,x\n" + "".join(f"Row,{cell}\n" for cell in cells))
    assert answers(path, fields=["x"]) == [json.dumps({"x": value}) for value in values]


@pytest.mark.parametrize("cell", ["A12", "02134", "+4412", "12e4", "1" * 20, "0." + "1" * 20, "1_000", "٣"])
def test_one_cell_of_text_in_any_row_or_file_keeps_its_column_as_text(prepare, cell):
    prepare.file("rows/a.csv", "text,x\n" + "Row,77\n" * 150)
    folder = prepare.file("rows/b.csv", f"text,x\nRow,{cell}\n").parent
    assert [json.loads(each)["x"] for each in answers(folder, fields=["x"])] == ["77"] * 150 + [cell]


def test_json_and_parquet_keep_their_types(prepare):
    row = {"text": "Row", "a": "3", "b": True, "c": [], "d": {"e": [1.5, float("nan")]}, "f": float("nan")}
    path = prepare.file("rows.jsonl", [row, {"text": "Row", "a": ""}])
    assert answers(path, fields=list("abcdf")) == [
        '{"a": "3", "b": true, "c": [], "d": {"e": [1.5, null]}, "f": null}',
        '{"a": null, "b": null, "c": null, "d": null, "f": null}',
    ]
    row = {"text": "Row", "zip": "10115", "price": Decimal("2.50"), "day": datetime.date(2020, 3, 1)}
    parquet.write_table(pyarrow.Table.from_pylist([row]), path := prepare.folder / "rows.parquet")
    assert answers(path, fields=list(row)[1:]) == ['{"zip": "10115", "price": 2.5, "day": "2020-03-01"}']


def test_a_sheet_with_a_title_and_an_error(prepare):
    book = openpyxl.Workbook()
    for cells in ["Orders"], ["mail", "qty", "paid"], ["Two", 2, True], ["Lost", "#N/A"], ["Hello"]:
        book.active.append(cells)
    book.save(path := prepare.folder / "rows.xlsx")
    assert exchanges(prepare(path, fields=["qty", "paid"])) == [
        ("Two", '{"qty": 2, "paid": true}'),
        ("Hello", '{"qty": null, "paid": null}'),
    ]


def test_a_transform_may_rename_the_columns(prepare):
    code = prepare.file("prep.py", "def rows(row):\n    return {'text': row['text'], 'count': row['qty']}\n")
    path = prepare.file("orders.csv", ORDERS)
    assert answers(path, fields=["count"], transform=f"{code}:rows") == ['{"count": 2}', '{"count": null}']


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"id": 1, "source": "web", "text": "Two ropes"}, {}),
        ({"id": 1, "mail": "Two ropes"}, {}),
        ({"question": "Two ropes", "category": "shop"}, {}),
        ({"mail": "Two ropes", "sender": "Kim"}, {"columns": {"prompt": "mail"}}),
        ({"mail": "ropes", "sender": "Kim"}, {"prompt": "Two {mail}"}),
    ],
)
def test_the_prompt_is_named_or_found(prepare, row, settings):
    data = prepare([row | {"a": 2, "b": "x.png", "label": False}], fields=["a", "b", "label"], **settings)
    assert exchanges(data) == [("Two ropes", '{"a": 2, "b": "x.png", "label": false}')]


def test_an_image_may_be_the_whole_prompt(prepare):
    [record] = records(prepare.file("rows.csv", "id,scan,total\n1,a.png,2.50\n"), fields=["total"])
    assert references_of(record.messages) == [str(prepare.folder / "a.png")]
    assert record.messages[-1]["content"] == '{"total": 2.5}'


def test_the_object_is_the_reference_of_a_prompt(prepare):
    [record] = records(prepare.file("rows.csv", "text,answer\nTwo,2\n"), "prompts", fields=["answer"])
    assert json.loads(record.row_json)["answer"] == '{"answer": 2}'


@pytest.mark.parametrize(
    ("content", "settings", "problem"),
    [
        (ORDERS, {"fields": ["item", "qyt"]}, 'data.fields names "qyt", which the first rows lack'),
        (ORDERS, {"fields": ["qty", "qty"]}, 'data.fields names "qty" twice'),
        (ORDERS, {"fields": FIELDS, "completion": "{qty}"}, "data.fields and data.completion both"),
        (ORDERS, {"fields": FIELDS, "columns": {"completion": "qty"}}, "`completion` in data.columns both"),
        (ORDERS, {"fields": FIELDS, "format": "text"}, "data.fields is for rows with a prompt"),
        (ORDERS, {}, "set data.fields = "),
        ("mail,sender,qty\nTwo,Kim,2\n", {"fields": ["qty"]}, "no column is known to be the prompt"),
        ("text,body,qty\nOrder,Two ropes,2\n", {"fields": ["qty"]}, 'would lose "body"'),
    ],
)
def test_mistakes_stop_the_run(prepare, content, settings, problem):
    with pytest.raises(InputError, match=problem):
        records(prepare.file("orders.csv", content), **settings)


def test_rows_to_predict_on_need_no_fields(prepare):
    config = SourceConfig(path=str(prepare.file("orders.csv", ORDERS)), fields=FIELDS)
    list(read := records_of(Source(config)))
    trained = [TrainedSource(config.path, config, ", ".join(read.summary.formats), read.summary.columns)]
    files = find_prompt_files(str(prepare.file("new.csv", "id,text\n1,One oar\n")), trained, SourceSettings())
    [(_, record)] = PromptReader(lambda: rows_in(files), trained, SourceSettings())
    assert record.is_prompt and record.messages == [{"role": "user", "content": "One oar"}]
