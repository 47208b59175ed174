"""Files as people save them give the tokens that the clean file gives."""

import csv
import gzip
import io
import json
import time
import tracemalloc

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from looptrain.data.read.json_rows import json_rows
from looptrain.data.read.known_columns import KnownColumns
from looptrain.data.read.row import MAX_ROW_CHARACTERS
from looptrain.data.read.tables import TableSettings, csv_rows
from looptrain.data.read.text_files import text_file
from looptrain.data.render.rows import Dropped
from looptrain.errors import InputError
from tests.data.bench import END, chat, examples, seeded, targets, texts, word_tokenizer

PAIRS = [
    ("Which café, exactly?", "“Zoë’s”;\nupstairs"),
    ("Code?", "007"),
    ('Say "null"', "null"),
    ("Gap?", "NA"),
]
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
EXPECTED = [f"<|im_start|>user\n{p}{END}\n<|im_start|>assistant\n{a}{END}" for p, a in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def workbook(*rows, number_format=None):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet("Rows")
    for row in rows:
        sheet.append(row)
    if number_format:
        sheet["B2"].number_format = number_format
    return saved(book.save)


FILES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "blank.jsonl": "\n" + LINES.replace("}\n", "}\n  \n"),
    "fenced.jsonl": f"```json\n// made by hand\n{LINES}```\n",
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"authors": [{"name": "x"}], "data": ROWS}, indent=1),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "keys.jsonl": LINES.replace('"prompt"', '" Prompt"', 2),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstd(line.encode()) for line in LINES.splitlines(True)),
    "utf32.jsonl": LINES.encode("utf-32"),
    "misnamed.jsonl": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "LOUD.JSONL.ZSTD": zstd(LINES.encode()),
    "commented.json": "// made by hand\n" + json.dumps(ROWS, indent=1).replace("}\n]", "},\n]"),
    "clean.csv": table(),
    "crlf.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": table().encode("cp1252"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "unicode.txt": table("\t").encode("utf-16"),
    "headers.csv": table(header=(" Question ", "ANSWER")),
    "spaced.csv": "prompt, completion\n"
    + "".join('"{}", "{}"\n'.format(p.replace('"', '""'), a) for p, a in PAIRS),
    "half-spaced.csv": 'prompt, completion\n"Which café, exactly?","“Zoë’s”;\nupstairs"\n'
    + 'Code?, 007\n"Say ""null""", null\nGap?, NA\n',
    "joined.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(header=("Prompt", "Completion"), rows=PAIRS[2:]),
    "title.csv": "Our questions, 2024\n,\n" + table() + ",\n\n",
    "book.xlsx": workbook(["A title"], [], ["Prompt", "Completion"], *PAIRS),
    "rows.parquet": saved(lambda file: parquet.write_table(pa.Table.from_pylist(ROWS), file)),
    "rows.arrow": saved(lambda file: feather.write_feather(pa.Table.from_pylist(ROWS), file)),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_text(prepare, name):
    assert texts(prepare(prepare.file(name, FILES[name]))) == EXPECTED


@pytest.mark.oldest
def test_a_saved_data_set_is_read_by_split(prepare):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(folder := prepare.folder / "saved")
    data = prepare(folder, eval_path=str(folder))
    assert (texts(data), texts(data, data.eval), data.report.eval_overlap) == (EXPECTED, EXPECTED[:1], 1)
    with pytest.raises(InputError, match="no split dev.*test, train"):
        prepare(folder, split="dev")


def test_a_folder_leaves_out_its_test_file_and_a_glob_takes_what_it_names(prepare):
    prepare.file("set/train-1.jsonl", ROWS[:2])
    prepare.file("set/train-2.csv", table(rows=PAIRS[2:]))
    prepare.file("set/test.jsonl", ROWS[:1])
    prepare.file("set/README.md", "About this set")
    data = prepare(prepare.folder / "set")
    assert texts(data) == EXPECTED
    assert "README.md, test.jsonl" in data.report.warnings[0]
    assert texts(prepare(prepare.folder / "set/*.jsonl", limit=2)) == EXPECTED[:1] * 2


@pytest.mark.parametrize(
    ("read", "left", "settings"),
    [
        ("train1.jsonl", "test1.jsonl", {}),
        ("training.jsonl", "validation.jsonl", {}),
        ("train.jsonl", "testing/rows.jsonl", {}),
        ("testing_guide_for_train.jsonl", "LICENSE.txt", {}),
        ("main/train.jsonl", "socratic/train.jsonl", {"subset": "main"}),
    ],
)
def test_a_folder_leaves_out_what_is_not_its_training_data(prepare, read, left, settings):
    prepare.file(f"set/{read}", ROWS)
    prepare.file(f"set/{left}", ROWS[:1])
    (prepare.folder / "set/linked").symlink_to(prepare.file("other/a.jsonl", ROWS).parent)
    data = prepare(prepare.folder / "set", **settings)
    assert texts(data) == EXPECTED
    assert left in data.report.warnings[0] and "linked" in data.report.warnings[0]


@pytest.mark.parametrize(
    "row",
    [
        chat("q", "a", sources=[{"url": "u", "text": "retrieved"}]),
        {"question": "q", "answer": "a", "found": [{"content": "retrieved"}]},
        {"messages": [message | {"message_id": 1} for message in chat("q", "a")["messages"]]},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_list_in_it(prepare, row):
    assert targets(prepare(prepare.file("one.json", json.dumps(row, indent=1)))) == [f"a{END}"]


def test_quotes_in_a_table_that_does_not_quote_are_text(prepare):
    answers = ['"Hi"', '"It was late', "plain", "He is 6'2\""]
    file = prepare.file("plain.tsv", "q\ta\n" + "".join(f"x\t{answer}\n" for answer in answers))
    assert targets(prepare(file)) == [f"{answer}{END}" for answer in answers]


def test_lines_that_an_open_quote_swallows_are_counted(prepare):
    data = prepare(prepare.file("open.csv", table() + 'a,"b\n' + "c,d\n" * 50), bad_rows="skip")
    assert any("line 7: an open quote made one broken row of 51 lines" in w for w in data.report.warnings)


@pytest.mark.parametrize("rows", ["Wo?,Da.,text\n", "a,b,faq\nc,d,Content\n"])
def test_a_value_is_not_taken_for_the_header(prepare, rows):
    with pytest.raises(InputError, match='The columns are:\n  "Frage": '):
        prepare(prepare.file("faq.csv", f"Frage,Antwort,Typ\n{rows}Wann?,Bald.,faq\n"))


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [(2.5, "0", "3"), (1.005, "0.00", "1.01"), (0.125, "0%", "13%"), (-7, "000", "-007")],
)
def test_a_workbook_rounds_halves_away_from_zero(prepare, value, number_format, shown):
    book = workbook(["q", "a"], ["a", value], ["no answer"], number_format=number_format)
    data = prepare(prepare.file("n.xlsx", book))
    assert (targets(data), data.report.dropped) == ([f"{shown}{END}"], {"no answer to train": 1})


def test_a_table_of_one_column(prepare):
    assert texts(prepare(prepare.file("one.csv", 'text\n"a, b"\nc; d\n'))) == [f"a, b{END}", f"c; d{END}"]


def test_numbers_keep_their_spelling(prepare):
    lines = '{"q": "a", "a": 1.50}\n{"q": "b", "a": 0}\n{"q": "c", "a": false}\n'
    assert targets(prepare(prepare.file("n.jsonl", lines))) == [f"1.50{END}", f"0{END}", f"false{END}"]
    book = workbook(["q", "a"], ["a", 7], ["b", 0.1 + 0.2], ["c", 42.0], number_format="000")
    assert targets(prepare(prepare.file("n.xlsx", book))) == [f"007{END}", f"0.3{END}", f"42{END}"]


def test_an_array_keeps_what_a_line_keeps(prepare):
    array = '[{"q": "a", "a": 1e3, "gap": NaN}, {"q": "b", "a": 0.00000010}, {"q": "c", "a": "two\nlines"}]'
    assert targets(prepare(prepare.file("n.json", array))) == [
        f"{answer}{END}" for answer in ("1e3", "0.00000010", "two\nlines")
    ]


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [("cp1250", "Żółta łódź"), ("cp1251", "Жёлтая лодка"), ("gbk", "黄色的船"), ("shift_jis", "黄色い船")],
)
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.csv.gz"])
def test_a_named_encoding_is_used(prepare, name, encoding, answer):
    text = f"q,a\nx,{answer}\n" if ".csv" in name else f'{{"q": "x", "a": "{answer}"}}\n'
    content = text.encode(encoding)
    data = prepare(
        prepare.file(name, gzip.compress(content) if ".gz" in name else content), encoding=encoding
    )
    assert (targets(data), data.report.warnings) == ([f"{answer}{END}"], [])


def test_each_source_has_its_own_encoding_and_a_change_is_not_hidden_by_the_cache(prepare):
    path = str(prepare.file("rows.csv", b"q,a\nx,\xe8\n"))
    data = prepare(encoding="cp1250", sources=[{"path": path}, {"path": path, "encoding": "cp1251"}])
    assert targets(data) == [f"č{END}", f"и{END}"]


def test_an_accent_after_megabytes_of_ascii_decides_the_encoding(prepare):
    path = prepare.file("late.txt", b"plain words\n" * 300_000 + "Le café est fermé.".encode("cp1252"))
    with text_file(path, None).open() as file:
        assert file.read().endswith("Le café est fermé.")


def test_a_bad_byte_in_an_unused_column_does_not_garble_the_rest(prepare):
    content = LINES.encode().replace(b"}", b', "note": "\xe9"}', 1)
    assert texts(prepare(prepare.file("stray.jsonl", content))) == EXPECTED


def test_naming_utf_8_still_drops_the_byte_order_mark(prepare):
    path = prepare.file("book.txt", "low tide".encode("utf-8-sig"))
    assert texts(prepare(path, encoding="UTF8")) == [f"low tide{END}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_wrong_encoding_names_the_file_and_the_setting(prepare, encoding):
    with pytest.raises(InputError, match="(?s)windows.csv.*data.encoding"):
        prepare(prepare.file("windows.csv", FILES["windows.csv"]), encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp-nothing", "base64"])
def test_a_name_that_is_no_text_encoding_is_refused(prepare, encoding):
    with pytest.raises(InputError, match="data.encoding.*text encoding"):
        prepare(ROWS, encoding=encoding)


def test_a_limit_counts_rows_across_files_and_leaves_later_files_unopened(prepare):
    prepare.file("set/1.jsonl", ROWS[:2])
    prepare.file("set/2.csv", table(rows=PAIRS[2:]))
    prepare.file("set/3.parquet", "damaged")
    data = prepare(prepare.folder / "set", limit=3)
    assert (texts(data), [example.row for example in examples(data.train)]) == (EXPECTED[:3], [1, 2, 3])
    assert data.report.sources[0]["format"] == "prompt_completion"


def test_a_header_is_found_by_the_columns_that_the_user_names(prepare):
    path = prepare.file("faq.csv", "Stand;Mai 2024\n\n" + table(";", header=("Frage", "Antwort")))
    data = prepare(path, columns={"prompt": "frage", "completion": "Antwort"})
    assert (texts(data), data.report.warnings) == (EXPECTED, ["faq: 1 line above the header was not read."])


def test_unused_fields_may_hold_anything_and_a_line_separator_is_text(prepare):
    lines = '{"q": "a", "a": "x\u2028y", "id": 1}\n{"q": "b", "a": "z", "id": "b", "odd": ["\\ud83d", NaN]}\n'
    assert targets(prepare(prepare.file("a.jsonl", lines))) == [f"x\u2028y{END}", f"z{END}"]


BROKEN = {
    "cut.jsonl": (LINES + '{"prompt": "a", "comp\n', "line 5: the row is not valid JSON"),
    "first.jsonl": ("{oops\n" + LINES, "line 1: the row is not valid JSON"),
    "lacks.jsonl": ('\n{"prompt": "a"}\n' + LINES, 'line 2: it has no "completion"'),
    "null.json": (json.dumps([*ROWS, None], indent=0), "line 18 .row 5.*is not a row"),
    "byte.jsonl": (LINES.encode() + b'{"prompt": "\xff", "completion": "b"}', "line 5: .*no character"),
    "wide.csv": (table() + "a,b,c\n", "line 7: it has 3 cells for 2 headers"),
    "quote.csv": (table() + 'a,"b\n', "line 7: the quotes do not pair up"),
    "deep.jsonl": (LINES + "[" * 100_000 + "\n", "line 5: .*deeper than the limit"),
    "nested.jsonl": (LINES + '{"x": ' + "[" * 101 + "]" * 101 + "}\n", "line 5: .*deeper than the limit"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_is_named_or_skipped_and_counted(prepare, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}, {message}.*bad_rows"):
        prepare(prepare.file(name, content))
    data = prepare(prepare.folder / name, bad_rows="skip")
    assert (texts(data), data.report.rows) == (EXPECTED, 5)
    number = 1 if name in ("first.jsonl", "lacks.jsonl") else 5
    assert data.report.sources[0]["dropped"] == {Dropped.UNREADABLE: {"count": 1, "rows": [number]}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jsonl", "", "has no rows"),
        ("header.csv", "prompt,completion\n", "has no rows"),
        ("cut.json", json.dumps(ROWS, indent=0)[:-2], "line 17: a comma or ] is missing"),
        ("syntax.json", '[\n{"prompt": "a",\n"completion" "b"}]', "line 3: not valid JSON"),
        ("cut.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Cannot read"),
        ("cut.jsonl.zst", zstd(LINES.encode())[:-12], "Cannot read"),
        ("false.parquet", LINES, "Cannot read"),
        ("old.xls", b"\xd0\xcf\x11\xe0", "does not read.*xlsx"),
        ("two.json", json.dumps({"a": ROWS, "b": ROWS}), 'split = "a"'),
        ("twice.csv", "prompt,answer,answer\na,b,c\n", "more than one way"),
        ("columns.json", '{"prompt": ["a", "b"], "completion": ["c", "d"]}', "and not text"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(prepare, name, content, message):
    with pytest.raises(InputError, match=f"(?s)(?=.*{name}).*{message}"):
        prepare(prepare.file(name, content))


def test_a_missing_file_is_not_looked_for_on_the_hub(prepare):
    with pytest.raises(InputError, match="No data file is at data/absent.jsonl"):
        prepare("data/absent.jsonl")


@pytest.mark.parametrize(
    ("name", "opening"), [("a.jsonl", LINES + '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")]
)
def test_a_huge_row_is_refused_quickly_in_bounded_memory(prepare, name, opening):
    frame = zstd(b"a" * MAX_ROW_CHARACTERS)
    path = prepare.file(f"{name}.zst", zstd(opening.encode()) + frame * 30)
    tracemalloc.start()
    start = time.process_time()
    with pytest.raises(InputError, match="larger than the limit of 16,000,000"):
        prepare(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6 and time.process_time() - start < 10


def test_a_limit_reads_little_of_a_small_parquet_file_with_huge_rows(prepare):
    path = prepare.folder / "huge.parquet"
    column = pa.DictionaryArray.from_arrays([0] * 400, ["word " * 400_000])
    parquet.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False)
    pool = pa.proxy_memory_pool(usual := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        assert len(prepare(path, limit=2).train) == 2
    finally:
        pa.set_memory_pool(usual)
    assert 0 < pool.max_memory() < 100e6  # all rows are 800 MB


def test_too_many_messages_are_refused(prepare):
    with pytest.raises(InputError, match="2,002 messages, and the limit is 2,000"):
        prepare([chat(*"ab" * 1001)])


def test_a_text_file_is_cut_into_full_blocks_of_its_own_tokens(prepare, monkeypatch):
    monkeypatch.setattr("looptrain.data.read.text_files.PASSAGE_CHARACTERS", 50)
    text = "the red sky\n\nis blue, the sky is red\n" * 40
    tokenizer = word_tokenizer()
    data = prepare(prepare.file("book.md", text.replace("\n", "\r\n")), tokenizer=tokenizer, max_length=33)
    blocks = [example.input_ids.tolist() for example in examples(data.train)]
    assert {len(block) for block in blocks[:-1]} == {33} and {block[0] for block in blocks} == {0}
    assert [token for block in blocks for token in block[1:]] == tokenizer(text + "</s>").input_ids[1:]
    assert data.report.targets == data.report.tokens - len(blocks)


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)
values = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)


@hypothesis_settings(seeded, max_examples=25)
@given(
    st.lists(st.fixed_dictionaries({"text": cells, "other": values}), min_size=1, max_size=6),
    st.sampled_from([None, 0, 2, "lines"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 40),
)
def test_any_json_is_read_back_wherever_a_read_ends(prepare, monkeypatch, rows, layout, encoding, chunk):
    monkeypatch.setattr("looptrain.data.read.json_rows.CHUNK", chunk)
    text = "\n".join(map(json.dumps, rows)) if layout == "lines" else json.dumps(rows, indent=layout)
    path = prepare.file("any.json", text.encode(encoding))
    known = KnownColumns([[frozenset(["text"])]])
    assert [row.value for row in json_rows(text_file(path, None), "train", known)] == rows


@hypothesis_settings(seeded, max_examples=25)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_any_table_is_read_back(prepare, pairs, separator, crlf):
    text = table(separator, rows=pairs).replace("\n", "\r\n" if crlf else "\n")
    known = KnownColumns([[frozenset(["completion"])]])
    rows = csv_rows(text_file(prepare.file("any.csv", text), None), TableSettings(known)).rows
    assert [tuple(row.value.values()) for row in rows] == pairs


@pytest.mark.parametrize("answer", ["“Zoë’s”", "±2 °C", "«Là»"])
def test_a_short_windows_file_is_not_taken_for_utf16(prepare, answer):
    for prompt in "a", "ab":  # only an even number of bytes could be UTF-16
        file = prepare.file("short.csv", f"q,a\n{prompt},{answer}\n".encode("cp1252"))
        assert targets(prepare(file)) == [f"{answer}{END}"]


@pytest.mark.parametrize(
    "content",
    [b"q,a\nx,caf\xe9\ny,\x9d\n", b"\xef\xbb\xbfq,a\nx,caf\xc3\xa9\ny,\xe9 \xe9 \xe9\n"],
    ids=["windows-1252", "marked utf-8"],
)
def test_stray_bytes_cost_only_their_row(prepare, content):
    assert targets(prepare(prepare.file("stray.csv", content), bad_rows="skip")) == [f"café{END}"]
