"""No column that may matter is left out by a guess, and the lines that the message shows lead on."""

import re
import tomllib

import pytest

from looptrain.errors import InputError
from tests.data.bench import END, chat, exchanges, say, targets, texts

ASKED, TOLD = "Which knot makes a loop?", "The bowline does."
STORY = "The mate tied a bowline round the post."
PAIR = {"question": ASKED, "answer": TOLD}
CHAT = chat(ASKED, TOLD)["messages"]
LETTERED = f"{ASKED}\n\nA. hitch\nB. bowline\nC. bend"
KNOTS = ["hitch", "bowline", "bend"]


def message_for(prepare, rows, **settings):
    with pytest.raises(InputError) as raised:
        prepare(rows, **settings)
    return str(raised.value)


def shown(message, **columns):
    """The `columns` line of the message, with these columns in place of the capitals."""
    [line] = re.findall(r"  columns = .*", message)
    return tomllib.loads(re.sub("[A-Z_]{3,}", lambda word: columns[word[0]], line))


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"user": "k77", "message": ASKED, "response": TOLD}, "message"),
        ({"user": "Kim", "wish": "Loop knots, please", "response": TOLD}, "wish"),
        ({"source": "forum", "text": ASKED, "target": "question"}, "text"),
        ({"story": STORY, **PAIR}, "story"),
        ({"Vorgeschichte": STORY, **PAIR}, "Vorgeschichte"),
        ({"背景": "大副在柱子上系了一个称人结然后离开了", **PAIR}, "背景"),
        ({"instruction": "Shorten.", "source_text": STORY, "output": "Tied."}, "source_text"),
        ({"instruction": "Shorten.", "text": STORY, "output": "bowline"}, "text"),
        ({"schema": "knots(name)", **PAIR}, "schema"),
        ({**PAIR, "explanation": "Its loop neither slips nor jams."}, "explanation"),
        ({"context": STORY, "messages": CHAT}, "context"),
        ({"prompt": ASKED, "review": STORY, "chosen": TOLD, "rejected": "None."}, "review"),
        ({"text": STORY, "mood": "calm"}, "mood"),
        ({"text": STORY, "category": "knots"}, "category"),
        ({"text": STORY, "url": "https://example.com/1", "label": 1}, "label"),
        ({"text": "Kim wants 2 ropes", "name": "Kim", "item": "rope", "qty": 2}, 'name", "item", "qty'),
        ({"role": "user", "text": ASKED}, "role"),
    ],
)
def test_a_column_that_may_be_the_input_or_the_answer_stops_the_run(prepare, row, lost):
    message = message_for(prepare, [row])
    assert "rows.jsonl, line 1" in message and f'would lose "{lost}",' in message
    assert all(f'\n  "{name}": "' in message for name in row)


@pytest.mark.parametrize("name", ["x", "title", "topic"])
def test_the_column_that_tells_equal_prompts_apart_is_the_input(prepare, name):
    rows = [{"id": n, "instruction": "Double it.", name: n, "output": 2 * n} for n in range(3)]
    assert f'would lose "{name}",' in message_for(prepare, rows)


@pytest.mark.parametrize("name", ["original_text", "raw_context", "source", "product_info", "notes"])
@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("columns", [{}, {"completion": "output"}])
def test_no_name_excuses_the_text_that_a_few_instructions_work_on(prepare, name, tasks, columns):
    rows = [{"instruction": f"Task {n % tasks}.", name: f"{STORY} {n}", "output": f"{n}"} for n in range(15)]
    assert f'would lose "{name}",' in message_for(prepare, rows, columns=columns)


def test_several_answers_to_a_prompt_may_have_tags_and_codes(prepare):
    tags = [{"model": f"m{n % 4}", "created_at": n, "language_code": "en", "score": n} for n in range(16)]
    rows = [{"question": f"Knot {n // 8}?", "answer": f"Number {n}."} | each for n, each in enumerate(tags)]
    assert len(prepare(rows).train) == 16


@pytest.mark.parametrize(
    "picture",
    [
        {"image_path": "My Knots/Trip 2/1.jpg"},
        {"image_url": "https://example.com/p-1"},
        {"source_image": "a.png"},
    ],
)
def test_pictures_are_known_by_their_columns_name_too(prepare, picture):
    assert re.search("it has an image|holds media", message_for(prepare, [picture | PAIR]))


def test_each_way_in_the_message_reads_the_file(prepare):
    rows = [{"user": "k77", "story": STORY, "text": ASKED, "knots": KNOTS[:2], "response": TOLD}]
    message = message_for(prepare, rows)
    assert exchanges(prepare(rows, **shown(message, INPUT="text", ANSWER="response"))) == [(ASKED, TOLD)]
    template = tomllib.loads(re.findall('write (prompt = ".*")', message)[0])["prompt"]
    template = template.replace("CONTEXT", "story").replace("INPUT", "text").replace("OPTIONS", "knots")
    assert exchanges(prepare(rows, prompt=template)) == [(f"{STORY}\n{ASKED}\nA. hitch\nB. bowline", TOLD)]
    assert texts(prepare(rows, columns={"text": "text"})) == [ASKED + END]


def test_naming_only_the_answer_leaves_the_input_a_guess(prepare):
    row = {**PAIR, "solution": "Try each of the knots in turn."}
    assert exchanges(prepare([row], columns={"completion": "answer"})) == [(ASKED, TOLD)]
    assert '"story"' in message_for(prepare, [row | {"story": STORY}], columns={"completion": "answer"})


TURNS = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": TOLD}]
WORSE = chat(ASKED, "None.")["messages"]
# The columns of well-known public data sets, with values of our own.
ORDINARY = {
    "alpaca": {"instruction": ASKED, "input": "", "output": TOLD, "text": f"Task:\n{ASKED}\nReply:\n{TOLD}"},
    "dolly": {"instruction": ASKED, "context": "", "response": TOLD, "category": "open_qa"},
    "openorca": {"id": "niv.1", "system_prompt": "", "question": ASKED, "response": TOLD},
    "no_robots": {"prompt": ASKED, "prompt_id": "f0e3", "messages": CHAT, "category": "Open QA"},
    "ultrafeedback": {"prompt": ASKED, "prompt_id": "f0e3", "chosen": CHAT, "rejected": WORSE}
    | {"messages": CHAT, "score_chosen": 8.0, "score_rejected": 3.0},
    "openhermes": {"conversations": TURNS, "source": "camel ai", "custom_instruction": False, "views": 3}
    | {"avatarUrl": "https://example.com/a.png", "title": "A talk about how to tie knots", "topic": "knots"},
    "orca_dpo_pairs": {"system": "", "question": ASKED, "chosen": TOLD, "rejected": "None."},
    "numinamath": {"source": "olympiads", "problem": ASKED, "solution": TOLD, "messages": CHAT},
    "metamathqa": {"type": "Rephrased", "query": ASKED, "original_question": STORY, "response": TOLD},
    "faq": {
        **PAIR,
        "answer_html": f"<p>{TOLD}</p>",
        "name": "All that you ask about knots",
        "city": "Le Havre",
    }
    | {"last_update": "2020/03/17", "document": "knots.pdf", "metadata": {"why": STORY}},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_metadata_and_copies_beside_a_known_format_need_no_setting(prepare, name):
    assert exchanges(prepare([ORDINARY[name]])) == [(ASKED, TOLD)]


@pytest.mark.parametrize(
    "others",
    [
        {"timestamp": "2019-04-25T12:57:54Z", "url": "https://example.com/1"},
        {"id": "12", "url": "https://example.com/1", "title": "How to tie a bowline in the dark"},
        {"id": "<urn:uuid:1>", "dump": "CC-MAIN-2013-20", "url": "https://example.com/1", "date": "2013"}
        | {"file_path": "s3://a/b.gz", "language": "en", "language_score": 0.9, "token_count": 9, "score": 3},
        {"meta": {"set_name": "Books"}, "source": "books"},
    ],
)
def test_a_corpus_needs_no_setting(prepare, others):
    assert texts(prepare([{"text": STORY} | others])) == [STORY + END]


@pytest.mark.parametrize(
    "cell",
    ["photos/knot 1.JPG", ["a.png"], {"bytes": "AAAA", "path": None}, "https://example.com/a.webp?w=9"],
)
def test_pictures_stop_a_text_model_whatever_their_column_is_called(prepare, cell):
    assert re.search('it has an image|"shot" holds media', message_for(prepare, [{"shot": cell, **PAIR}]))
    assert '"shot": ' in message_for(prepare, [{"shot": cell, "knot": "bowline"}])


def test_a_path_is_no_prompt_and_pictures_can_be_left_out_by_name(prepare):
    assert "it has an image" in message_for(prepare, [{"input": "1.png", "output": "bowline"}])
    assert 'add images = ""' in message_for(prepare, [{"image": "1.png", **PAIR}])
    assert exchanges(prepare([{"image": "1.png", **PAIR}], columns={"images": ""})) == [(ASKED, TOLD)]


@pytest.mark.parametrize("position", [3, 120])
@pytest.mark.parametrize(
    "late", [{"story": STORY}, {"A": "hitch", "B": "bend"}, {"choices": KNOTS}, {"shot": "1.png"}], ids=str
)
@pytest.mark.parametrize("was_blank", [False, True])
def test_a_column_that_begins_late_is_judged_too(prepare, position, late, was_blank):
    rows = [PAIR | (dict.fromkeys(late, "") if was_blank else {})] * position
    rows.append({"question": ASKED, "answer": "B"} | late)
    if "choices" in late and was_blank and position == 3:
        assert exchanges(prepare(rows))[-1] == (LETTERED, "B")
    elif "shot" in late and position == 3:
        assert "line 4: it has an image" in message_for(prepare, rows)
    else:
        message = message_for(prepare, rows, bad_rows="skip")
        assert f'\n  "{next(iter(late))}": ' in message
        assert ("in a file of their own" in message) != was_blank


def test_late_metadata_and_a_late_context_need_no_setting(prepare):
    data = prepare([PAIR] * 101 + [PAIR | {"id": 7, "context": STORY}])
    assert exchanges(data)[-1] == (f"{ASKED}\n\n{STORY}", TOLD)


@pytest.mark.parametrize(
    "row",
    [
        {"choices": KNOTS, "answer": "B"},
        {"choices": str(KNOTS), "answer": "B"},
        {"options": KNOTS, "answer": "B", "answer_index": 1},
        {"options": ["A. hitch", "B. bowline", "C. bend"], "correct": "B"},
        {"options": dict(zip("ABC", KNOTS, strict=True)), "label": "B", "answer": None},
        {"id": "7", "choices": {"text": KNOTS, "label": list("ABC")}, "answerKey": "B"},
    ],
)
def test_options_get_the_letters_that_the_answer_uses(prepare, row):
    assert exchanges(prepare([{"question": ASKED} | row])) == [(LETTERED, "B")]


@pytest.mark.parametrize(("numbers", "letters"), [([1, 0], "BA"), ([2, 3], "BC"), (["0", "2"], "AC")])
def test_numbers_become_letters_where_the_rows_show_what_they_count_from(prepare, numbers, letters):
    rows = [{"question": ASKED, "subject": "knots", "choices": KNOTS, "answer": n} for n in numbers]
    assert exchanges(prepare(rows)) == [(LETTERED, letter) for letter in letters]


def test_numbers_that_could_count_from_0_or_1_stop_the_run(prepare):
    rows = [{"question": ASKED, "choices": KNOTS, "answer": n} for n in (1, 2)]
    message = message_for(prepare, rows)
    assert "may count from 0 or from 1" in message and "{choices:0} or {choices:1}" in message
    settings = {"prompt": "{question}\n{choices:0}"}
    assert exchanges(prepare(rows, **settings))[0] == (f"{ASKED}\n0. hitch\n1. bowline\n2. bend", "1")
    late = [rows[0] | {"answer": 0}] * 100 + [rows[0] | {"answer": 3}]
    assert 'line 101: its answer is "3", and its options count from 0' in message_for(prepare, late)


def test_answers_that_are_an_options_text_stay_as_they_are(prepare):
    rows = [{"question": "How many?", "choices": ["1", "2", "0"], "answer": n} for n in (0, 2)]
    assert exchanges(prepare(rows)) == [("How many?\n\n1\n2\n0", text) for text in "02"]


def test_options_in_columns_of_their_own_need_a_template(prepare):
    path = prepare.file("quiz.csv", f"question,A,B,correct\n{ASKED},hitch,bowline,B\n")
    assert "several columns" in message_for(prepare, path)
    data = prepare(path, prompt="{question}\nA. {A}\nB. {B}")
    assert exchanges(data) == [(f"{ASKED}\nA. hitch\nB. bowline", "B")]


@pytest.mark.parametrize(
    ("answer", "path"),
    [
        ({"value": "Bowline", "aliases": ["Bowline", "Boling"]}, "answer.value"),
        (["Bowline", "Boling"], "answer.0"),
        ("['Bowline', 'Boling']", "answer.0"),
    ],
)
def test_several_answers_are_not_trained_as_one(prepare, answer, path):
    rows = [{"question": ASKED, "answer": answer}]
    settings = shown(message_for(prepare, rows), INPUT="question", ANSWER=path)
    assert exchanges(prepare(rows, **settings)) == [(ASKED, "Bowline")]


def test_a_list_is_trained_whole_where_the_settings_say_so(prepare):
    assert targets(prepare([PAIR | {"answer": ["a"]}], columns={"completion": "answer"})) == [f'["a"]{END}']
    assert targets(prepare([PAIR | {"answer": "['a']"}], completion="{answer}")) == [f"['a']{END}"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": {"id": 4, "text": ASKED}, "completion": TOLD}, '"prompt" holds lists'),
        (PAIR | {"context": {"title": ["Knots"]}}, '"context" holds lists'),
        ({"prompt": ASKED, "response": {"choices": [{"message": CHAT[1]}]}}, '"response" holds lists'),
        ({"messages": CHAT[:1], "response": TOLD}, "may be its answer"),
    ],
)
def test_values_that_do_not_fit_their_names_stop_the_run(prepare, row, problem):
    assert problem in message_for(prepare, [row])


def test_in_a_mixture_the_line_is_for_that_source_and_eval_path_gets_none(prepare):
    known = str(prepare.file("known.jsonl", [{"question": "Join?", "answer": "A bend."}]))
    other = str(prepare.file("other.jsonl", [{"Frage": "Schlinge?", "Antwort": "Palstek."}]))
    message = message_for(prepare, None, sources=[{"path": known}, {"path": other}])
    assert "source's [[data.sources]]" in message
    settings = shown(message, INPUT="Frage", ANSWER="Antwort")
    data = prepare(sources=[{"path": known}, {"path": other, **settings}])
    assert exchanges(data) == [("Join?", "A bend."), ("Schlinge?", "Palstek.")]
    message = message_for(prepare, known, eval_path=other)
    assert "columns =" not in message and "Give them its columns" in message


def test_grpo_leaves_other_columns_to_the_rewards_but_no_input(prepare, use_method):
    use_method("grpo")
    row = {"prompt": ASKED, "rubric": "Full marks for naming the bowline."}
    assert f"user\n{ASKED}{END}" in texts(prepare([row]))[0]
    assert 'would lose "story"' in message_for(prepare, [row | {"story": STORY}])


def sides(data):
    return [text.removesuffix(END) for text in targets(data)]


@pytest.mark.parametrize(
    ("row", "winner"),
    [
        ({"chosen_response": TOLD, "rejected_response": "None."}, None),
        ({"Good Answer": TOLD, "Bad Answer": "None."}, None),
        ({"response_0": "None.", "response_1": TOLD, "better": 1}, "better"),
        ({"response1": TOLD, "response2": "None.", "better": "1"}, "better"),
        ({"response_a": "None.", "response_b": TOLD, "winner": "model_b"}, None),
        ({"answer_a": TOLD, "answer_b": "None.", "pick": "A"}, "pick"),
    ],
)
def test_pairs_by_other_names_and_by_a_winner(prepare, use_method, row, winner):
    rows, columns = [{"prompt": ASKED} | row], {"winner": winner} if winner else {}
    assert sides(prepare(rows, columns=columns)) == [TOLD]
    for method in "dpo", "kto":
        use_method(method)
        assert sides(prepare(rows, columns=columns)) == [TOLD, "None."]


def test_a_tie_is_dropped_and_a_number_that_could_mean_either_side_is_refused(prepare, use_method):
    use_method("dpo")
    rows = [{"prompt": ASKED, "left": "None.", "right": TOLD, "best": best} for best in ("right", "tie", "a")]
    assert "answer_a, answer_b and winner" in message_for(prepare, rows)
    settings = {"columns": {"answer_a": "left", "answer_b": "right", "winner": "best"}}
    data = prepare(rows, **settings)
    assert sides(data) == [TOLD, "None.", "None.", TOLD]
    assert data.report.dropped == {"neither answer is the winner": 1}
    assert 'its winner is "1"' in message_for(prepare, [rows[0] | {"best": 1}], **settings)


def test_the_shapes_are_those_of_the_method(prepare, use_method):
    use_method("dpo")
    rows = [{"instruction": ASKED, "output": [TOLD, "A hitch.", "None."]}]
    message = message_for(prepare, rows)
    settings = shown(message, INPUT="instruction", BETTER="output.0", WORSE="output.-1")
    assert "completion =" not in message and sides(prepare(rows, **settings)) == [TOLD, "None."]
    use_method("kto")
    rows = [PAIR | {"story": STORY, "liked": False}]
    data = prepare(
        rows, **shown(message_for(prepare, rows), INPUT="question", ANSWER="answer", IS_GOOD="liked")
    )
    assert exchanges(data) == [(ASKED, TOLD)] and data.train.examples(0)[0].side == "rejected"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"user": "k77", "message": ASKED, "response": TOLD}, ("k77", TOLD)),
        ({"question": ASKED, "choices": KNOTS, "answer": 1}, (f"{ASKED}\n\nhitch\nbowline\nbend", "1")),
        ({"question": ASKED, "answer": "['a']"}, (ASKED, "['a']")),
        ({"messages": [CHAT[0], say("assistant", TOLD, weight=0.5)]}, (ASKED, TOLD)),
    ],
)
def test_a_run_of_format_1_keeps_the_reading_that_it_began_with(prepare, as_format_1, row, expected):
    as_format_1()
    assert exchanges(prepare([row])) == [expected]
