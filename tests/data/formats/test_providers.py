"""One chat, as each provider and trainer saves it, against Transformers' rendering of its plain form."""

import json
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.data.bench import END, exchanges, say, seeded, targets, texts, trl_template, words
from tests.tiny import make_tokenizer

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "The tide now"}


class Exchange(NamedTuple):
    question: str
    calls: list[tuple[str, str]]  # the port that is asked about, and the result
    answer: str


def numbered(calls):
    return [(f"id{n}", {"port": port}, result) for n, (port, result) in enumerate(calls)]


def plain(system, chat):
    messages = [say("system", system)]
    for question, calls, answer in chat:
        made = [
            {"type": "function", "function": {"name": "tide", "arguments": {"port": p}}} for p, _ in calls
        ]
        messages += [say("user", question), *[say("assistant", "", tool_calls=made)] * bool(calls)]
        messages += [*(say("tool", result) for _, result in calls), say("assistant", answer)]
    return messages


def in_blocks(chat, message, text, call, result):
    """The three providers that put calls and results into the parts of two roles' messages."""
    messages = []
    for question, calls, answer in chat:
        messages.append(message("user", [text(question)]))
        if calls:
            messages.append(message("assistant", [call(id_, given) for id_, given, _ in numbered(calls)]))
            messages.append(message("user", [result(id_, found) for id_, _, found in numbered(calls)]))
        messages.append(message("assistant", [text(answer)]))
    return messages


def anthropic(system, chat):
    def text(value):
        return {"type": "text", "text": value}

    messages = in_blocks(
        chat,
        say,
        text,
        lambda id_, given: {"type": "tool_use", "id": id_, "name": "tide", "input": given},
        lambda id_, found: {"type": "tool_result", "tool_use_id": id_, "content": [text(found)]},
    )
    return {"system": [text(system)], "messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}]}


def bedrock(system, chat):
    messages = in_blocks(
        chat,
        say,
        lambda value: {"text": value},
        lambda id_, given: {"toolUse": {"toolUseId": id_, "name": "tide", "input": given}},
        lambda id_, found: {"toolResult": {"toolUseId": id_, "content": [{"text": found}]}},
    )
    tools = {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]}
    return {"schemaVersion": "v1", "system": [{"text": system}], "messages": messages, "toolConfig": tools}


def gemini(system, chat):
    contents = in_blocks(
        chat,
        lambda role, parts: {"role": role.replace("assistant", "model"), "parts": parts},
        lambda value: {"text": value},
        lambda _, given: {"functionCall": {"name": "tide", "args": given}},
        lambda _, found: {"functionResponse": {"name": "tide", "response": found}},
    )
    schema = {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}
    tools = [{"functionDeclarations": [TOOL | {"parameters": schema}]}]
    return {"systemInstruction": {"parts": [{"text": system}]}, "contents": contents, "tools": tools}


def responses(system, chat):
    items = []
    for question, calls, answer in chat:
        items.append(say("user", [{"type": "input_text", "text": question}]))
        for id_, given_, _ in numbered(calls):
            items.append(
                {"type": "function_call", "call_id": id_, "name": "tide", "arguments": json.dumps(given_)}
            )
        items += [
            {"type": "function_call_output", "call_id": i, "output": out} for i, _, out in numbered(calls)
        ]
        items.append(say("assistant", [{"type": "output_text", "text": answer}], type="message"))
    return {
        "instructions": system,
        "input": items,
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
    }


def chats(most_calls):
    calls = st.lists(st.tuples(words, words), max_size=most_calls)
    return st.lists(st.builds(Exchange, words, calls, words), min_size=1, max_size=3)


@pytest.mark.parametrize("saved_by", [anthropic, bedrock, gemini, responses])
@hypothesis_settings(seeded, max_examples=12)
@given(words, chats(most_calls=2))
def test_a_providers_chat_trains_its_calls_and_answers_after_the_plain_chats_text(
    prepare, saved_by, system, chat
):
    template = trl_template("qwen2_5")
    data = prepare([saved_by(system, chat)], template=template, max_length=10_000)
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    expected = make_tokenizer(template).apply_chat_template(plain(system, chat), tools, tokenize=False)
    assert texts(data) == [expected.removesuffix("\n")]
    answers = []
    for _, calls, answer in chat:
        made = [json.dumps({"name": "tide", "arguments": {"port": p}}, ensure_ascii=False) for p, _ in calls]
        answers += ["\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in made)] * bool(calls) + [answer]
    assert targets(data) == [answer + END for answer in answers]


@hypothesis_settings(seeded, max_examples=12)
@given(
    st.lists(chats(most_calls=0), min_size=1, max_size=3),
    st.sampled_from(["conversation", "conversations", "messages", "turns"]),
    st.sampled_from([("human", "assistant"), ("input", "output"), ("User", "Bot"), ("question", "answer")]),
)
def test_turns_as_pairs_are_one_chat_a_line(prepare, rows, column, keys):
    pairs = [[(question, answer) for question, _, answer in chat] for chat in rows]
    data = prepare(
        [{"id": 1, column: [dict(zip(keys, pair, strict=True)) for pair in chat]} for chat in pairs]
    )
    assert len(data.train) == len(rows) and exchanges(data) == [pair for chat in pairs for pair in chat]


CONTEXT = "The lock opens at noon, and closes at six."
QUESTIONS = [
    {"id": "1", "question": "When does it open?", "answers": [{"answer_start": 15, "text": "at noon"}]},
    {"id": "2", "question": "Who keeps it?", "answers": [], "is_impossible": True},
]
FLAT = [
    {"title": "Locks", "context": CONTEXT, **each}
    | {"answers": {key: [answer[key] for answer in each["answers"]] for key in ("text", "answer_start")}}
    for each in QUESTIONS
]
NESTED = {
    "version": "2.0",
    "data": [{"title": "Locks", "paragraphs": [{"context": CONTEXT, "qas": QUESTIONS}]}],
}


@pytest.mark.parametrize(("name", "content"), [("flat.jsonl", FLAT), ("nested.json", json.dumps(NESTED))])
def test_squad_in_both_forms(prepare, name, content):
    data = prepare(prepare.file(name, content))
    assert exchanges(data) == [(f"{CONTEXT}\n\nWhen does it open?", "at noon")]
    assert data.report.dropped == {"a question that has no answer": 1}


def test_a_context_beside_a_prompt_of_messages_is_kept(prepare):
    row = {"prompt": [say("user", "When?")], "context": CONTEXT, "completion": [say("assistant", "At noon.")]}
    assert exchanges(prepare([row])) == [(f"When?\n\n{CONTEXT}", "At noon.")]


def test_a_prompt_that_is_guessed_from_two_answers_is_counted(prepare):
    data = prepare([{"chosen": "The lock opens at noon.", "rejected": "The lock opens never."}])
    [(change, count)] = data.report.changed.items()
    assert targets(data) == [" at noon." + END] and "mid-sentence" in change and count == 1


@pytest.mark.parametrize(
    "row",
    [
        {"messages": str([say("user", "When?"), say("assistant", "At noon.")])},  # as pandas writes a cell
        {"input": [say("user", "When?")], "output": "At noon.", "reasoning": "off"},
        {"prompt": "When?", "completion": [{"type": "text", "text": "At noon."}]},
        {"prompt": "When?", "completion": "At noon.", "documents": [{"id": 17}, 3]},
    ],
)
def test_what_is_not_the_exchanges_text_is_not_trained(prepare, row):
    assert texts(prepare([row])) == texts(prepare([{"prompt": "When?", "completion": "At noon."}]))
