"""Files that cannot be read without asking. Each line that the message offers is pasted back."""

import re
import tomllib

import pytest

from looptrain.errors import InputError
from tests.data.bench import exchanges, say, texts

KNOTS = "bowline,hitch,reef,bend"
ASKED = "Which knot makes a loop?"
LETTERED = f"{ASKED}\nA. bowline\nB. hitch\nC. reef\nD. bend"
OPTIONS = dict(zip("ABCD", KNOTS.split(","), strict=True))

# For each file: its content, and the prompt and the answer of every line that is offered.
FILES = {
    "letters.csv": (f"question,A,B,C,D,correct\n{ASKED},{KNOTS},A\n", [(LETTERED, "A")]),
    "indexed.csv": (f",Question,A,B,C,D,Answer\n0,{ASKED},{KNOTS},A\n", [(LETTERED, "A")]),
    "saved_otherwise.csv": (
        f"\ufeffThe quiz\r\n\r\nQUESTION;a;b;c;d;Correct\r\n{ASKED};{KNOTS.replace(',', ';')};A\r\n;;;;;\r\n",
        [(LETTERED, "A")],
    ),
    "named_options.csv": (
        f"id,question,option_a,option_b,option_c,option_d,answer\n7,{ASKED},{KNOTS},A\n",
        [(LETTERED, "A")],
    ),
    "object.jsonl": ([{"question": ASKED, "options": OPTIONS, "answer": "A"}], [(LETTERED, "A")]),
    "listed.jsonl": (
        [{"question": ASKED, "options": ["bowline", "hitch"], "answer": "bowline"}],
        [(f"{ASKED}\nbowline\nhitch", "bowline")],
    ),
    "with_passage.jsonl": (
        [{"passage": "A bowline holds.", "question": ASKED, **OPTIONS, "answer": "A"}],
        [(f"A bowline holds.\n\n{LETTERED}", "A")],
    ),
    "lettered_list.jsonl": (
        [
            {
                "question": ASKED,
                "choices": {"label": [*OPTIONS], "text": [*OPTIONS.values()]},
                "answerKey": "A",
            }
        ],
        [(LETTERED, "A")],
    ),
    "pandas.csv": (f'question,options,answer\n{ASKED},"{[*OPTIONS.values()]}",A\n', [(LETTERED, "A")]),
    "named_in_words.csv": (
        f"question,Option A,Option B,Option C,Option D,answer\n{ASKED},{KNOTS},Option A\n",
        [(LETTERED, "Option A")],
    ),
    "answers_and_label.jsonl": (
        [{"context": "Knots.", "question": ASKED, "answers": ["bowline", "hitch"], "label": 0}],
        [(f"Knots.\n\n{ASKED}\n0. bowline\n1. hitch", "0")],
    ),
    "answer_beside_chat.jsonl": (
        [
            {
                "messages": [say("user", "Hi."), say("assistant", "Hello."), say("user", ASKED)],
                "response": "A bowline.",
            }
        ],
        [(ASKED, "A bowline.")],
    ),
    "whole_reply.jsonl": (
        [
            {
                "request": {"messages": [say("user", ASKED)]},
                "response": {"id": "r1", "choices": [{"message": say("assistant", "A bowline.")}]},
            }
        ],
        [(ASKED, "A bowline.")],
    ),
    "nested.jsonl": (
        [{"translation": {"de": "ein Seil", "en": "a rope"}}],
        [("ein Seil", "a rope"), ("a rope", "ein Seil")],
    ),
    "ids_and_times.jsonl": (
        [{"id": "7", "created": "2026-01-01T10:00:00Z", "user_question": ASKED, "best_reply": "A bowline."}],
        [(ASKED, "A bowline.")],
    ),
    "context.jsonl": (
        [
            {
                "title": "Knots",
                "story": "A bowline holds.",
                "user_question": ASKED,
                "gold_answer": "A bowline.",
            }
        ],
        [(f"{ASKED}\n\nA bowline holds.", "A bowline.")],
    ),
    "wrapped_chat.jsonl": (
        [{"id": 1, "request": {"messages": [say("user", ASKED), say("assistant", "A bowline.")]}}],
        [(ASKED, "A bowline.")],
    ),
}


def message_for(prepare, path, **settings):
    with pytest.raises(InputError) as raised:
        prepare(path, **settings)
    return str(raised.value)


def offered(message):
    """Each indented block of the message as TOML reads it, with the comments that show what it gives."""
    blocks = re.findall(r"(?<=\n\n)((?:  \S.*\n)+)", message)
    return [(tomllib.loads(block), block) for block in blocks]


@pytest.mark.parametrize("name", FILES)
def test_each_offered_line_trains_what_it_shows(prepare, name):
    content, expected = FILES[name]
    path = prepare.file(name, content)
    message = message_for(prepare, path)
    assert name in message
    offers = offered(message)
    assert [exchanges(prepare(path, **settings))[0] for settings, _ in offers] == expected
    for (_, block), (prompt, answer) in zip(offers, expected, strict=True):
        assert f'gives the prompt "{prompt}"'.replace("\n", "\\n") in block and f'answer "{answer}"' in block


def test_the_message_shows_each_column_with_a_sample(prepare):
    message = message_for(prepare, prepare.file("letters.csv", FILES["letters.csv"][0]))
    assert all(f'"{column}": "{value}"' in message for column, value in OPTIONS.items())


def test_expected_calls_beside_a_request_are_trained_with_its_tools(prepare):
    tool = {"type": "function", "name": "tie", "description": "Ties a knot", "parameters": {"type": "object"}}
    row = {
        "id": 0,
        "params": {"input": [say("user", "A loop, please.")], "tools": [tool]},
        "expected_answers": [{"name": "tie", "arguments": {"knot": "bowline"}}],
    }
    [(settings, _)] = offered(message_for(prepare, [row]))
    data = prepare([row], **settings)
    call = '<tool_call>\n{"name": "tie", "arguments": {"knot": "bowline"}}\n</tool_call>'
    assert exchanges(data) == [("A loop, please.", call)] and "Ties a knot" in texts(data)[0]


@pytest.mark.parametrize("nested", [True, False])
def test_a_log_of_messages_gets_a_transform_that_works(prepare, nested):
    log = [("c1", "user", "Loop?"), ("c2", "user", "Join?"), ("c1", "assistant", "Bowline.")]
    log += [("c2", "assistant", "Bend."), ("c1", "user", "Sure?"), ("c1", "assistant", "Yes.")]
    rows = [
        {"timestamp": f"2026-01-01T10:00:0{second}Z", "chatId": chat}
        | ({"message": say(role, text)} if nested else {"role": role, "text": text})
        for second, (chat, role, text) in enumerate(log)
    ]
    message = message_for(prepare, rows)
    code = prepare.file("prep.py", re.sub("(?m)^    ", "", message.partition("In prep.py:\n")[2]))
    data = prepare(rows, transform=f"{code}:rows", train_on="last", split_by="prompt")
    assert exchanges(data) == [("Loop?", "Bowline."), ("Join?", "Bend."), ("Sure?", "Yes.")]
    assert "Bowline." in texts(data)[2] and "2026" not in "".join(texts(data))


def test_a_log_that_names_no_chats_gets_one_for_its_exchanges(prepare):
    rows = [
        say("user", "Loop?"),
        say("assistant", "Bowline."),
        say("user", "Join?"),
        say("assistant", "Bend."),
    ]
    code = re.sub("(?m)^    ", "", message_for(prepare, rows).partition("In prep.py:\n")[2])
    data = prepare(rows, transform=f"{prepare.file('prep.py', code)}:rows")
    assert exchanges(data) == [("Loop?", "Bowline."), ("Join?", "Bend.")]


def test_no_line_is_offered_that_fails_on_a_later_row(prepare):
    rows = [{"pair": {"de": f"Seil {n}", "en": f"rope {n}"}} for n in range(50)] + [{"pair": {"de": "Tau"}}]
    message = message_for(prepare, rows)
    assert "columns =" not in message and 'transform = "prep.py:rows"' in message


def test_an_object_is_never_a_prompt_by_accident(prepare):
    rows = [{"prompt": {"id": 4, "text": ASKED}, "completion": "A bowline."}]
    [(settings, _), *_] = offered(message_for(prepare, rows))
    assert exchanges(prepare(rows, **settings)) == [(ASKED, "A bowline.")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "question": ASKED,
            "answer": "Bowline",
            "context": {"title": ["Knots"], "sentences": [["A.", "B."]]},
        },
        {"passage": "A bowline holds.", "question": ASKED, "answers_spans": {"spans": ["bowline"]}},
        {"id": "b1", "response": {"status_code": 200, "body": {"object": "chat.completion", "model": "m"}}},
    ],
)
def test_no_line_is_offered_that_loses_a_context_or_trains_a_structure(prepare, row):
    assert "No line of settings reads these rows well" in message_for(prepare, [row])


def test_in_a_mixture_the_line_is_for_that_source_and_eval_path_gets_none(prepare):
    known = str(prepare.file("known.jsonl", [{"question": "Join?", "answer": "A bend."}]))
    other = str(prepare.file("other.jsonl", [{"Frage": "Schlinge?", "Antwort": "Palstek."}]))
    message = message_for(prepare, None, sources=[{"path": known}, {"path": other}])
    assert "under this source's [[data.sources]]" in message
    data = prepare(sources=[{"path": known}, {"path": other, **offered(message)[0][0]}])
    assert exchanges(data) == [("Join?", "A bend."), ("Schlinge?", "Palstek.")]
    message = message_for(prepare, known, eval_path=other)
    assert not offered(message) and "Give them its columns" in message


@pytest.mark.parametrize(
    ("row", "warned"),
    [
        ({"schema": "CREATE TABLE knots", "question": ASKED, "answer": "SELECT 1"}, "schema"),
        (
            {"context": "A bowline holds.", "messages": [say("user", ASKED), say("assistant", "Yes.")]},
            "context",
        ),
        ({"question": ASKED, "answer": "['bowline', 'loop']"}, "answer"),
        ({"instruction": ASKED, "output": "Bowline", "text": f"{ASKED} Bowline"}, None),
    ],
)
def test_a_column_that_may_be_misread_is_warned_of(prepare, row, warned):
    warnings = prepare([row]).report.warnings
    assert [re.search('column "(\\w+)"', text)[1] for text in warnings] == [warned] * bool(warned)
