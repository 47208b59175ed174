"""A file's encoding is read rightly, or the run stops."""

import json

import pytest

from looptrain.data.read.text_files import text_file
from looptrain.errors import InputError
from tests.data.bench import exchanges

SAID = {
    "cp1250": "Zażółć gęślą jaźń, powiedział żeglarz",
    "cp1254": "Gemi yarın sabah ağır ağır kalkacak, değil mi",
    "cp1251": "Паром отходит в полдень",
    "koi8_r": "Паром отходит в полдень",
    "cp866": "Паром отходит в полдень",
    "cp1253": "Το πλοίο φεύγει το μεσημέρι",
    "cp1255": "המעבורת יוצאת בצהריים",
    "cp1256": "تغادر العبارة عند الظهر",
    "gbk": "渡船中午出发",
    "big5": "渡船中午出發，請準時",
    "shift_jis": "フェリーは正午に出ます",
    "cp949": "배는 정오에 출발합니다",
    "cp1252": "It’s 5 °C at Zoë’s café – “très” cold",
    "mac_roman": "Die Fähre fährt über den großen Fluß",
}


def text_of(prepare, content, **options):
    with text_file(prepare.file("rows.csv", content), None, **options).open() as file:
        return file.read()


@pytest.mark.parametrize("encoding", SAID)
def test_a_code_page_is_found_behind_any_amount_of_english(prepare, encoding):
    text = (
        "question,answer\n" + "When does it leave?,At noon.\n" * 50_000 + f'Say it,"{SAID[encoding]}"\n' * 3
    )
    assert text_of(prepare, text.encode(encoding)).endswith(f'"{SAID[encoding]}"\n')


@pytest.mark.parametrize("encoding", ["cp1251", "gbk"])
def test_another_scripts_answers_are_found_in_json_on_one_line(prepare, encoding):
    rows = [{"prompt": "Please say it in the other language", "completion": SAID[encoding]}] * 500
    text = json.dumps([{"prompt": "plain words", "completion": "only"}] * 9_000 + rows, ensure_ascii=False)
    assert text_of(prepare, text.encode(encoding)) == text


@pytest.mark.oldest
def test_the_report_names_the_encoding_with_a_word(prepare):
    data = prepare(prepare.file("pl.csv", f'q,a\nCo?,"{SAID["cp1250"]}"\n'.encode("cp1250")))
    assert exchanges(data) == [("Co?", SAID["cp1250"])]
    assert data.report.warnings == [
        'pl: pl.csv was read as cp1250, which gives "Zażółć". If that is wrong, set data.encoding.'
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("said", [SAID["gbk"], SAID["cp1251"], "At noon"])
def test_every_form_of_unicode(prepare, encoding, said):
    text = f"question,answer\n{said},{said}\n"
    assert text_of(prepare, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "start", ["plain words\n" * 300_000, "a ~{ab~}\n", "q,a\nx\0,y\n", "BM25,ID3\n"], ids=len
)
def test_valid_utf8_is_always_utf8(prepare, start):
    assert text_of(prepare, start + "é") == start + "é"


def test_a_stray_byte_long_before_the_first_accent_does_not_garble_it(prepare):
    content = b"It\x92s\n" + b"plain words\n" * 300_000 + "Le café est fermé.".encode()
    assert text_of(prepare, content).endswith("Le café est fermé.")


def test_rows_in_two_encodings_stop_at_the_first_that_is_not_utf8(prepare):
    content = "q,a\nWo?,Im Café\n".encode() + "Wann?,Früh für Gäste\n".encode("cp1252") * 4
    with pytest.raises(InputError, match="line 3: .*data.encoding"):
        prepare(prepare.file("mixed.csv", content))


def test_one_byte_that_windows_1252_lacks_does_not_garble_the_rest(prepare):
    content = "Le père achète une crème brûlée à côté\n".encode("cp1252") * 20 + b"\x9d\n"
    assert text_of(prepare, content).startswith("Le père achète une crème brûlée à côté")


@pytest.mark.parametrize(
    ("prompt", "answer", "encoding"),
    [("What did they say?", "Ça va très bien", "cp1252"), ("Say it", "Die Fähre fährt spät", "cp850")],
)
def test_too_few_letters_to_tell_are_never_misread(prepare, prompt, answer, encoding):
    path = prepare.file("few.csv", f"q,a\n{prompt},{answer}\n".encode(encoding))
    with pytest.raises(InputError, match="Cannot tell the encoding of .*few.csv.*data.encoding"):
        prepare(path)
    assert exchanges(prepare(path, encoding=encoding)) == [(prompt, answer)]


def test_one_polish_word_in_english(prepare):
    text = "q,a\nWhere did you go?,We went to Łódź today\n"
    assert text_of(prepare, text.encode("cp1250")) == text


def test_an_old_run_keeps_windows_1252(prepare):
    content = SAID["cp1250"].encode("cp1250")
    assert text_of(prepare, content, is_format_1=True) == content.decode("cp1252")
