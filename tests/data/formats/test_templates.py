"""Templates over columns, and dotted paths."""

import json

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from looptrain.errors import InputError
from tests.data.bench import exchanges, seeded, texts, words

ROW = {"Word": "reef", "meta": {"tags": ["sail", "knot"], "level": 2}, "answer": "To shorten a sail."}
KEYS = st.sampled_from(["de", "en", "best text", "x_1", "été"])
STEPS = st.lists(KEYS | st.integers(-2, 2), max_size=4)
LITERALS = st.sampled_from(["", " ", "\n", "Q: ", '{"a": 1}', "{}", "\\sqrt{1 + x}", "%s $1 \\n", "東"])


def nested(steps, value):
    """A value in which these steps lead to `value`, among decoys."""
    for step in reversed(steps):
        if isinstance(step, str):
            value = {"decoy": "wrong", step: value}
        else:
            value, item = ["wrong"] * 3, value
            value[step] = item
    return value


@hypothesis_settings(seeded, max_examples=25)
@given(STEPS, STEPS, words, words, st.sampled_from(["columns", "templates"]), st.booleans())
def test_a_dotted_path_reaches_any_depth(prepare, first, second, prompt, answer, key, as_json):
    row = {"in": nested(first, prompt), "out": nested(second, answer)}
    if as_json:  # as a table holds them
        row = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
    paths = {"prompt": ".".join(["in", *map(str, first)]), "completion": ".".join(["out", *map(str, second)])}
    settings = {"columns": paths} if key == "columns" else {k: f"{{{path}}}" for k, path in paths.items()}
    assert exchanges(prepare([row], **settings)) == [(prompt, answer)]


@hypothesis_settings(seeded, max_examples=25)
@given(st.lists(st.tuples(LITERALS, words | st.lists(words, min_size=1, max_size=3)), min_size=2, max_size=5))
def test_a_template_is_its_text_with_each_value_put_in_once(prepare, pieces):
    row = {f"c{n}": value for n, (_, value) in enumerate(pieces)}
    written = [f"{text}{{c{n}}}" for n, (text, _) in enumerate(pieces)]
    filled = [text + ("\n".join(value) if isinstance(value, list) else value) for text, value in pieces]
    data = prepare([row], prompt="".join(written[:-1]), completion=written[-1])
    assert exchanges(data) == [("".join(filled[:-1]), filled[-1])]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{word}: {meta.tags}", "reef: sail\nknot"),
        ("{Word} {meta.tags[1]} {meta.level}", "reef knot 2"),
        ("{meta.tags:A}, {meta.tags:1}", "A. sail\nB. knot, 1. sail\n2. knot"),
        ("{word} in {{answer}}", "reef in {answer}"),
        ("\\boxed{{{word}}}", "\\boxed{reef}"),
    ],
)
def test_braces(prepare, template, expected):
    assert exchanges(prepare([ROW], prompt=template)) == [(expected, ROW["answer"])]


def test_a_name_picks_from_each_item_of_a_list(prepare):
    row = {
        "q": "Which?",
        "choices": [{"label": "A", "text": "reef"}, {"label": "B", "text": "bend"}],
        "k": "B",
    }
    data = prepare([row], prompt="{q}\n{choices.text}", completion="It is {k}.")
    assert exchanges(data) == [("Which?\nreef\nbend", "It is B.")]
    assert data.report.sources[0]["columns"] == {"prompt": "{q}\n{choices.text}", "completion": "It is {k}."}


@pytest.mark.parametrize(
    "settings",
    [
        {"system": "Put it in \\boxed{answer}."},
        {"system": {"column": "question", "default": "It is {ANSWER}.", "values": {}}},
        {"prompt": "{question} {answer}"},
        {"prompt": "{question} {answer}", "completion": "So: {answer}"},
        {"prompt": "{question} {meta}", "columns": {"completion": "meta.best"}},
    ],
)
def test_a_prompt_that_would_hold_its_answer_is_refused(prepare, settings):
    with pytest.raises(InputError, match=r"holds the answer.*\{\{ \}\}"):
        prepare([{"question": "Loop?", "answer": "Bowline.", "meta": {"best": "Bowline."}}], **settings)


def test_the_remedy_for_that_keeps_the_braces(prepare):
    data = prepare([{"question": "Loop?", "answer": "Bowline."}], system="Put it in \\boxed{{answer}}.")
    assert texts(data)[0].startswith("<|im_start|>system\nPut it in \\boxed{answer}.<|im_end|>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{wrd}", r'names \{wrd\}, which the rows lack. The columns are "Word"'),
        ("{meta.tags.5}", "which the rows lack"),
        ("{word} {meta[word]}", "meta.*data.transform"),
        ("{word:A}", "is not a list"),
        ("word", r"Write \{word\} in it"),
        ("{word} {word:>8}", "cannot format"),
    ],
)
def test_a_mistake_in_a_template_is_named(prepare, template, message):
    with pytest.raises(InputError, match=message):
        prepare([ROW], prompt=template)


def test_a_later_row_that_lacks_a_column_is_named(prepare):
    with pytest.raises(InputError, match='line 2: data.prompt names the column "meta.level"'):
        prepare([ROW, ROW | {"meta": {}}], prompt="{word} {meta.level}")


def test_an_object_in_a_template_is_counted(prepare):
    assert prepare([ROW], prompt="{meta}").report.changed == {
        "a prompt that holds an object was written as JSON": 1
    }


def test_each_source_has_its_own_template_and_an_edit_rebuilds_the_cache(prepare):
    path = str(prepare.file("words.jsonl", [ROW]))
    for verb in "Define", "Explain":
        data = prepare(sources=[{"path": path}, {"path": path, "prompt": verb + " {word}"}], prompt="{word}?")
        assert [prompt for prompt, _ in exchanges(data)] == ["reef?", f"{verb} reef"]


def test_a_command_that_would_lose_its_braces_is_refused(prepare):
    with pytest.raises(InputError, match=r"Write \\boxed\{\{\{answer\}\}\}"):
        prepare([ROW], prompt="{word}", completion="\\boxed{answer}")


def test_a_source_can_turn_a_shared_template_off(prepare):
    words, pairs = (
        prepare.file("words.jsonl", [ROW]),
        prepare.file("pairs.jsonl", [{"q": "Loop?", "a": "Yes."}]),
    )
    data = prepare(sources=[{"path": str(words)}, {"path": str(pairs), "prompt": ""}], prompt="{word}?")
    assert [prompt for prompt, _ in exchanges(data)] == ["reef?", "Loop?"]


@pytest.mark.parametrize("fence", ["", "Here:\n```json\n"])
@pytest.mark.parametrize(
    ("cell", "value"),
    [("3", 3), ("007", "007"), ("", None), (["a"], ["a"]), ('a "b"', 'a "b"'), ("NaN", "NaN")],
)
def test_values_inside_a_json_answer_are_escaped(prepare, fence, cell, value):
    row = {"order": "One.", "item": '3" hook\\\né', "qty": cell}
    template = fence + '{"item": "a \\"{item}", "qty": {qty}}'
    [(_, answer)] = exchanges(prepare([row], prompt="{order}", completion=template))
    assert json.loads(answer.removeprefix(fence)) == {"item": f'a "{row["item"]}', "qty": value}


def test_other_answers_and_runs_of_format_1_get_values_as_they_are(prepare, as_format_1):
    rows = [{"order": "One.", "item": '3" hook'}]
    assert exchanges(prepare(rows, prompt="{order}", completion='"{item}" [{item}]')) == [
        ("One.", '"3" hook" [3" hook]')
    ]
    as_format_1()
    assert exchanges(prepare(rows, prompt="{order}", completion='["{item}"]')) == [("One.", '["3" hook"]')]
