"""Text that already has a chat's markers, or a tool result's tags, does not get them twice."""

import pytest

from looptrain.errors import InputError
from tests.data.bench import END, chat, say, targets, texts, trl_template

OPENING = "\n\nHuman: Loop?\n\nAssistant: Bowline.\n\nHuman: Sure?\n\nAssistant:"
RENDERED = "<|im_start|>user\nLoop?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{OPENING} Yes.", "rejected": f"{OPENING} No."},
        {"prompt": OPENING, "chosen": " Yes.", "rejected": " No."},
    ],
)
def test_a_transcript_is_read_as_turns(prepare, use_method, as_format_1, row):
    use_method("dpo")
    turns = [chat("Loop?", "Bowline.", "Sure?", last)["messages"] for last in ("Yes.", "No.")]
    data = prepare([row])
    assert texts(data) == texts(prepare([{"chosen": turns[0], "rejected": turns[1]}]))
    assert targets(data) == [f"Yes.{END}", f"No.{END}"]
    as_format_1()
    assert OPENING in texts(prepare([row]))[0]


@pytest.mark.parametrize("prompt", [f"{OPENING} Yes.\n\nSum that up.", "What is <|im_start|>assistant for?"])
def test_a_prompt_about_a_chat_stays_one_prompt(prepare, prompt):
    assert texts(prepare([{"prompt": prompt, "completion": "A."}]))[0].startswith(
        f"<|im_start|>user\n{prompt}"
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_rendered_prompt_stops_the_run_and_can_be_trained_as_it_is(prepare, as_format_1, is_chat):
    rows = [{"prompt": [say("user", RENDERED)] if is_chat else RENDERED, "completion": "Bowline."}]
    with pytest.raises(InputError, match='line 1: its prompt already has a chat template.*= "none"'):
        prepare(rows)
    columns = {"prompt": "prompt.0.content"} if is_chat else {}
    data = prepare(rows, model={"chat_template": "none"}, separator="", columns=columns)
    assert texts(data) == [f"{RENDERED}Bowline.{END}"]
    as_format_1()
    assert texts(prepare(rows))[0].startswith(f"<|im_start|>user\n{RENDERED}")


@pytest.mark.parametrize("template", ["qwen2_5", None])
def test_tool_results_get_their_tags_once(prepare, as_format_1, template):
    tagged = "<tool_response>\nhigh\n</tool_response>\n<tool_response>\nlow\n</tool_response>"
    turns = [
        ("human", "Tides?"),
        ("gpt", "<tool_call>\n{}\n</tool_call>"),
        ("tool", tagged),
        ("gpt", "Both."),
    ]
    rows = [{"conversations": [{"from": role, "value": text} for role, text in turns]}]
    settings = {"template": trl_template(template)} if template else {}
    assert f"<|im_start|>user\n{tagged}{END}" in texts(prepare(rows, **settings))[0]
    as_format_1()
    assert "<tool_response>\n<tool_response>" in texts(prepare(rows, **settings))[0]
