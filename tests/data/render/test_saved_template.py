"""The saved template, through stock `apply_chat_template`, against the trained tokens."""

from collections import Counter
from datetime import datetime
from unittest.mock import Mock

import pytest

from benchmarks.templates import tokenizer_for, trained_turns
from looptrain.data.render.preamble import saved_template
from looptrain.data.render.rows import Adaptation
from looptrain.data.render.template import Template
from looptrain.errors import InputError
from tests.data.bench import chat, say, texts, trl_template
from tests.tiny import TEMPLATE, make_tokenizer
from tests.tool_rows import CALLING, PARALLEL, ROUND_TRIP, TIDES, prompts_of, result

REASONED = [
    say("user", "Why?"),
    say("assistant", "<think>Inline.</think>\nSo.", reasoning_content="\nGiven.\n"),
    say("user", "Tides?"),
    CALLING | {"reasoning_content": "Look."},
    result("Low."),
    say("assistant", "Low.", reasoning_content="Done."),
]
LATE_SYSTEM = [*chat("A?", "B.")["messages"], say("system", "Now rhyme."), *chat("C?", "D.")["messages"]]
CHATS = [(ROUND_TRIP, [TIDES]), (PARALLEL, [TIDES, TIDES]), (REASONED, [TIDES]), (LATE_SYSTEM, None)]
# One of each set of features that a template can lack.
KINDS = ["smollm2", "gemma", "mistral", "lfm2", "smolvlm", "deepseekv3", "deepseekv3_v5", "qwen2_5"]
KINDS += ["diffusion_gemma", "gemma4", "gptoss", "lfm2_v2", "llama3_1"]


@pytest.fixture(autouse=True)
def _the_date_of_training(monkeypatch):
    clock = Mock(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def prompt(tokenizer, messages, tools=None, **options):
    return tokenizer.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False, **options
    )


def compare(name):
    """Compare each prompt of each chat that was adapted. Returns how many chats were."""
    own = trl_template(name)
    tokenizer, adapted = tokenizer_for(own), 0
    for messages, tools in CHATS:
        tokenizer.chat_template = own
        try:
            turns, changes, _ = trained_turns(tokenizer, messages, tools)
        except InputError:
            continue
        tokenizer.chat_template = saved_template(tokenizer, Counter(changes), rows=1)
        if tokenizer.chat_template != own and not (
            messages is REASONED and Template(tokenizer).has_reasoning
        ):
            adapted += 1
            requests = prompts_of(messages)
            if Adaptation.CALLS_SPLIT in changes:  # the second call is asked for after the first one's result
                asked, calling, first_result = messages[:3]
                requests.insert(1, [asked, calling | {"tool_calls": calling["tool_calls"][:1]}, first_result])
            built = [prompt(tokenizer, before, tools) for before in requests]
            assert built == [tokenizer.decode(ids) for ids, _ in turns], name
    return adapted


@pytest.mark.parametrize("name", KINDS)
def test_the_saved_template_builds_the_trained_prompts(name):
    assert compare(name)


@pytest.mark.parametrize("name", ["smollm2", "gemma", "qwen3"])
def test_rows_that_need_no_adaptation_keep_the_template(prepare, name):
    rows = [{"messages": ROUND_TRIP, "tools": [TIDES]}] if name == "qwen3" else [chat("Q", "A")]
    assert prepare(rows, template=trl_template(name)).tokenizer.chat_template == trl_template(name)


def test_a_result_that_is_trained_again_is_adapted_once_and_keeps_what_it_learnt(prepare):
    rows = [{"messages": ROUND_TRIP, "tools": [TIDES]}]
    first = prepare(rows, template=trl_template("gemma"))
    saved = first.tokenizer.chat_template
    second = prepare(rows, template=saved)
    assert (second.fingerprint, second.report.changed) == (first.fingerprint, first.report.changed)
    assert second.tokenizer.chat_template == saved
    assert prepare([chat("Q", "A")], template=saved).tokenizer.chat_template == saved
    reasoned = [say("user", "Q"), say("assistant", "A", reasoning="R"), say("user", "Q2")]
    third = prepare([{"messages": reasoned}], template=saved).tokenizer
    assert prompt(third, ROUND_TRIP[:4], [TIDES]) == prompt(first.tokenizer, ROUND_TRIP[:4], [TIDES])
    assert "<think>\nR\n</think>\n\nA" in prompt(third, reasoned)


@pytest.mark.parametrize("start", ["", "\n\n", "  ", "  {% if true %}\n{% endif %}"])
def test_a_request_that_needs_no_adaptation_gets_the_prompt_that_it_got_before(prepare, start):
    saved = prepare([{"messages": ROUND_TRIP, "tools": [TIDES]}], template=start + TEMPLATE).tokenizer
    assert prompt(saved, LATE_SYSTEM) == prompt(make_tokenizer(start + TEMPLATE), LATE_SYSTEM)


def test_requests_as_clients_write_them(prepare):
    tokenizer = prepare([{"messages": ROUND_TRIP, "tools": [TIDES]}]).tokenizer
    function = {"name": "tides", "arguments": '{"port": "Bréhat", "days": 2}'}
    written = [
        say("system", [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]),
        ROUND_TRIP[1],
        say("assistant", None, tool_calls=[{"function": function}]),
        say("tool", {"high": "9:00"}),
    ]
    assert prompt(tokenizer, written, [TIDES["function"]]) == prompt(tokenizer, ROUND_TRIP[:4], [TIDES])


def test_images_pass_through(prepare):
    own = trl_template("smolvlm")
    tokenizer = prepare([{"messages": ROUND_TRIP, "tools": [TIDES]}], template=own).tokenizer
    messages = [say("user", [{"type": "image"}, {"type": "text", "text": "What is it?"}])]
    assert "<image>" in prompt(tokenizer, messages) == prompt(tokenizer, messages, chat_template=own)


@pytest.mark.parametrize(("reasoned", "ending"), [(2, "<think>\n"), (1, "</think>\n\n")])
def test_thinking_is_on_by_default_where_most_rows_had_it(prepare, reasoned, ending):
    rows = [chat(f"Q{n}", "<think>R</think>A" if n < reasoned else "A") for n in range(3)]
    tokenizer = prepare(rows, template=trl_template("qwen3_5_nothink")).tokenizer
    assert prompt(tokenizer, [say("user", "Q")]).endswith(ending)
    assert prompt(tokenizer, [say("user", "Q")], enable_thinking=False).endswith("</think>\n\n")


def test_a_run_without_reasoning_undoes_an_earlier_default_and_keeps_the_switch(prepare):
    thinker = prepare([chat("Q", "<think>R</think>A")], template=trl_template("qwen3_5_nothink")).tokenizer
    data = prepare([chat("Q", "A")], template=thinker.chat_template)
    assert texts(data) == [prompt(data.tokenizer, [say("user", "Q")]) + "A<|im_end|>"]
    assert prompt(data.tokenizer, [say("user", "Q")], enable_thinking=True).endswith("<think>\n")


def test_a_system_prompt_that_the_template_refuses_beside_tools(prepare):
    picky = (
        "{% if tools and messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ tools | tojson if tools }}" + TEMPLATE
    )
    messages = [ROUND_TRIP[0], *ROUND_TRIP[-2:]]
    data = prepare([{"messages": messages, "tools": [TIDES]}], template=picky)
    assert texts(data) == [prompt(data.tokenizer, messages[:2], [TIDES]) + "Yes.<|im_end|>"]


def test_each_of_several_named_templates_is_adapted(prepare):
    tokenizer = make_tokenizer({"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE})
    data = prepare([{"messages": ROUND_TRIP, "tools": [TIDES]}], tokenizer=tokenizer)
    assert texts(data) == [prompt(data.tokenizer, ROUND_TRIP[:-1], [TIDES]) + "Yes.<|im_end|>"]


def test_the_rows_tools_are_kept_up_to_a_limit(prepare):
    tools = [{"type": "function", "function": {"name": f"f{n}"}} for n in range(70)]
    data = prepare([chat(f"Q{n}", "A", tools=[tools[0], tools[n]]) for n in range(70)])
    assert data.prompting.tools == tools[:64]


def test_the_report_of_the_first_release_gives_the_same_template(prepare):
    changed = {
        "the template has no field for reasoning, so it was written inside <think> tags": 1,
        "the template does not list tools, so they were written into the system prompt": 1,
        "the template has no tool calls, so they were written inside <tool_call> tags": 1,
        "the template takes no system message there, so it opens the next user turn": 1,
    }
    own = trl_template("gemma")
    data = prepare([{"messages": REASONED, "tools": [TIDES]}], template=own)
    assert saved_template(make_tokenizer(own), changed, rows=1) == data.tokenizer.chat_template != own
