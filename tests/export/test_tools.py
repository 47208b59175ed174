"""Requests with tools, in a real llama-server and a real Ollama."""

import json
import re
from datetime import datetime
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoTokenizer

import looptrain
from looptrain.cli import main
from looptrain.data.render.template import Template
from looptrain.errors import LooptrainError
from looptrain.export.formats import export_run
from looptrain.export.gguf.llama_cpp import serving
from looptrain.export.ollama import modelfile
from looptrain.export.programs import request
from looptrain.runs.history import read_lines
from looptrain.runs.stored import StoredRun
from tests import tiny
from tests.data.bench import say, trl_template
from tests.export.runs import byte_level_tokenizer, checks_of, finished_run, needs, needs_gguf
from tests.runs import LORA, settings
from tests.tool_rows import PARALLEL, ROUND_TRIP, TIDES, call, prompts_of, tool

pytestmark = needs_gguf

QUESTION = [say("user", "Tides?")]
CALLING = say("assistant", "", tool_calls=[call("tides", port="Dover", days=2)])
UNTRAINED = tool(
    "moon",
    'The "moon" <now> & later: {a, b}, \\u003c é.',
    ["year", "month"],
    year={"type": "integer", "description": "Which"},
    month={"type": "string", "description": "Which", "enum": ["May", "June"]},
    phases={"type": "array", "items": {"type": "string"}},
)
CONFIG = """
model = {{ name = "{base}" }}
lora = {{}}
data = {{ path = "{folder}/rows.jsonl", eval_size = 1 }}
train = {{ output_dir = "{folder}/{name}", {train} }}
eval = {{ every = 100, samples = 0 }}
log = {{ trackers = [] }}
"""


def train(folder, name, base, rows, keys="max_steps = 1, learning_rate = 1e-9, precision = 'fp32'"):
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    text = CONFIG.format(base=base, folder=folder, name=name, train=keys)
    (folder / "x.toml").write_text(text, encoding="utf-8")
    assert main(["--config", str(folder / "x.toml")]) == 0
    return StoredRun(folder / name)


def calling_run(folder, name):
    """A run on a real template, whose base answers anything with the call that is trained, as one token."""
    tokenizer = byte_level_tokenizer("qwen2", trl_template(name))
    template = Template(tokenizer)
    answer = '<tool_call>\n{"name": "tides", "arguments": {"port": "Dover", "days": 2}}\n</tool_call>'
    if template.has_calls:
        answer = template.last_turn([*QUESTION, CALLING], [TIDES])[1].removesuffix(template.stops[-1])
    tokenizer.add_tokens(template.stops, special_tokens=True)
    tokenizer.add_tokens([answer])
    tokenizer.eos_token = template.stops[-1]
    first, second = tokenizer.convert_tokens_to_ids([answer, tokenizer.eos_token])
    model = tiny.make_model("qwen3", vocab_size=384, head_dim=32, max_position_embeddings=4096)
    with torch.no_grad():
        inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        inputs[:, 0], inputs[first, 0], inputs[first, 1] = 1000, 0, 1000
        outputs[first, 0] = outputs[second, 1] = 4
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    rows = [{"messages": [say("user", f"Day {n}?"), CALLING], "tools": [TIDES]} for n in range(3)]
    return train(folder, name, folder / "base", rows)


def ask_ollama(url, model, messages, tools, **more):
    body = {"model": model, "messages": messages, "tools": tools, "stream": False}
    return request(f"{url}/api/chat", body | {"options": {"temperature": 0, "num_predict": 60}} | more)


def ollama_prompt(url, model, messages, tools):
    return ask_ollama(url, model, messages, tools, _debug_render_only=True)["_debug_info"][
        "rendered_template"
    ]


def ollama_calls(url, model, messages, tools):
    reply = ask_ollama(url, model, messages, tools)
    message = reply["message"]
    assert not message["content"].strip() and reply["done_reason"] == "stop"
    return [(each["function"]["name"], each["function"]["arguments"]) for each in message["tool_calls"]]


def llama_server_calls(url, messages, tools):
    body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
    (choice,) = request(f"{url}/v1/chat/completions", body)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    functions = [each["function"] for each in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


tokenizer_of = cache(AutoTokenizer.from_pretrained)


def stock_prompt(run, messages, tools):
    return tokenizer_of(run.final).apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )


def newer_ollama_keeps_the_go_template(text, jinja):
    """Conditions under which Ollama 0.30 and later keep it, as read in their `shouldPreferChatTemplate`."""
    has_tools = "tools" in jinja or "tool_call" in jinja
    has_round_trip = all(word in text for word in (".Tools", ".ToolCalls", 'eq .Role "tool"'))
    thinks = "<think>" in jinja and "</think>" in jinja
    has_tags = "<think>{{ .Thinking }}</think>" in text
    return "\nPARSER " in text or (has_round_trip >= has_tools and has_tags >= thinks)


# One template for each way of listing tools, and for each of Ollama's parsers.
NOTATIONS = ["smollm2", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "mistral_medium_3_5"]
NOTATIONS += ["glm4_7", "gemma4", "gptoss", "lfm2_2_5", "lfm2_2_5_v3"]


@needs("llama-server")
@pytest.mark.parametrize("name", NOTATIONS)
def test_both_servers_build_the_trained_prompt_and_parse_the_call(tmp_path, ollama, name, monkeypatch):
    clock = Mock(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    run = calling_run(tmp_path, name)
    out = export_run(run, "ollama", gguf_type="F16")
    assert "6 test chats with tools, and lists 1 trained tool exactly" in checks_of(out)
    assert "6 test chats and 1 held-out rows" in checks_of(out)
    jinja = (run.final / "chat_template.jinja").read_text(encoding="utf-8")
    assert newer_ollama_keeps_the_go_template((out / "Modelfile").read_text(encoding="utf-8"), jinja)

    lists_json = "not checked" not in checks_of(out)
    assert lists_json == (name not in ("gemma4", "gptoss"))
    tools = [TIDES, UNTRAINED] if lists_json else [TIDES]
    chats = prompts_of(ROUND_TRIP)
    if name in ("smollm2", "qwen3", "qwen3_5_think"):
        chats += prompts_of(PARALLEL)
    for messages in chats:
        assert ollama_prompt(ollama, name, messages, tools) == stock_prompt(run, messages, tools)
    assert '"enum": ["May", "June"]' in ollama_prompt(ollama, name, QUESTION, [UNTRAINED]) or lists_json
    expected = [("tides", {"port": "Dover", "days": 2})]
    assert ollama_calls(ollama, name, QUESTION, tools) == expected
    if name.startswith("lfm2_2_5"):  # llama-server's grammar needs its tags as tokens of their own
        return
    with serving(out / "model.gguf", 4096) as url:
        assert llama_server_calls(url, QUESTION, tools) == expected
        if name in ("gptoss", "llama3_1", "mistral_medium_3_5"):  # llama-server gives these the real date
            return
        for messages in chats:
            built = request(f"{url}/apply-template", {"messages": messages, "tools": tools})["prompt"]
            assert built == stock_prompt(run, messages, tools)


def test_a_wrong_prompt_with_tools_fails_the_export(tmp_path, ollama, monkeypatch):
    run, real = calling_run(tmp_path, "qwen2"), modelfile.go_template
    monkeypatch.setattr(modelfile, "go_template", lambda prompter: real(prompter).replace("_response", ""))
    with pytest.raises(LooptrainError, match=re.escape("<tool>") + ".*training built.*<tool_response>"):
        export_run(run, "ollama")


def test_reasoning_is_parsed_and_returns_in_the_next_prompt(tmp_path, tiny_model, ollama):
    messages = [*QUESTION, say("assistant", "Low.", reasoning_content="The moon."), say("user", "Sure?")]
    rows = [{"messages": [*messages, say("assistant", f"Yes, {n}.")]} for n in range(2)]
    run = train(tmp_path, "thinker", tiny_model(), rows)
    export_run(run, "ollama")
    assert "thinking" in request(f"{ollama}/api/show", {"model": "thinker"})["capabilities"]
    sent = [messages[0], say("assistant", "Low.", thinking="The moon."), messages[2]]
    assert (
        "<think>\nThe moon."
        in ollama_prompt(ollama, "thinker", sent, None)
        == stock_prompt(run, messages, None)
    )


def test_a_text_model_keeps_its_plain_template_in_newer_ollama(tmp_path, tiny_model, ollama):
    jinja = trl_template("qwen3")
    out = export_run(finished_run(tmp_path / "prose", tiny_model(template=jinja), style="text")[0], "ollama")
    assert newer_ollama_keeps_the_go_template((out / "Modelfile").read_text(encoding="utf-8"), jinja)
    assert ollama_prompt(ollama, "prose", QUESTION, None) == "Tides?"


@needs("llama-server")
def test_a_real_model_learns_to_call_a_tool(tmp_path, ollama):
    tides = tool("tides", "Tide times.", ["port"], port={"type": "string"})
    rows = [
        {
            "messages": [
                say("user", f"When is high tide in {port}?"),
                say("assistant", "", tool_calls=[call("tides", port=port)]),
            ],
            "tools": [tides],
        }
        for port in ("Dover", "Brest", "Cork", "Oslo", "Bergen")
    ]
    run = train(
        tmp_path, "tides", tiny.SMOL, rows, "max_steps = 8, global_batch_size = 2, learning_rate = 3e-3"
    )
    out = export_run(run, "ollama")
    assert "not checked" not in checks_of(out)
    messages, expected = [say("user", "When is high tide in Lisbon?")], [("tides", {"port": "Lisbon"})]
    assert ollama_calls(ollama, "tides", messages, [tides]) == expected
    with serving(out / "model.gguf", 512) as url:
        assert llama_server_calls(url, messages, [tides]) == expected


@needs("llama-server")
@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_an_agents_export_gets_the_prompt_of_its_episodes_and_makes_their_call(tmp_path, ollama, name):
    def tides(port: str, days: int = 1) -> str:
        """Gives the tides.

        Args:
            port: Where.
            days: How many.

        Returns:
            The times.
        """
        return "9:00"

    method = {"name": "grpo", "tools": [tides], "group_size": 2, "max_turns": 2, "max_new_tokens": 200}
    changes = {f"method.{key}": value for key, value in method.items()} | LORA
    changes |= {
        "method.rewards": [lambda prompts: [at % 2 for at in range(len(prompts))]],
        "train.max_steps": 1,
    }
    changes |= {"data.eval_size": 1, "eval.samples": 1, "train.learning_rate": 1e-9}
    rows = tiny.write_jsonl(tmp_path / "days.jsonl", [{"prompt": f"Day {n}?"} for n in range(5)])
    base = calling_run(tmp_path, name).config.model.name
    run = StoredRun(looptrain.train(settings(base, rows, tmp_path / f"{name}-agent", changes)).output_dir)
    [sample] = read_lines(run.samples)[-1]["samples"]
    assert '"return"' in sample["prompt"] and 'calls tides {"port": "Dover", "days": 2}' in sample["episode"]

    out, tools = export_run(run, "ollama", gguf_type="F16"), run.prompting.tools
    messages, expected = (
        [say("user", re.search(r"Day \d\?", sample["prompt"])[0])],
        [("tides", {"port": "Dover", "days": 2})],
    )
    assert ollama_prompt(ollama, run.path.name, messages, tools) == sample["prompt"]
    with serving(out / "model.gguf", 4096) as url:
        assert (
            request(f"{url}/apply-template", {"messages": messages, "tools": tools})["prompt"]
            == sample["prompt"]
        )
        assert llama_server_calls(url, messages, tools) == expected
