import importlib.util
import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import looptrain
from looptrain.cli import main
from looptrain.commands import chat
from looptrain.inference.prompter import Prompter
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.result import read_format
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import read_json
from tests.data.bench import chat as chat_row
from tests.export.runs import finished_run
from tests.tiny import TEMPLATE, make_tokenizer, write_jsonl
from tests.tool_rows import tool

ANSWER = "Blue \x1b[0m é"
TOOL = tool("f", "Gives é.", [])
STYLES = {
    "chat": ({"prompt": "Colour?", "completion": ANSWER}, ["--data.system=Be brief."]),
    "completion": (
        {"prompt": "Colour?", "completion": ANSWER},
        ["--model.chat_template=none", "--data.separator=>>"],
    ),
    "spaced": ({"prompt": "Colour?", "completion": f" {ANSWER}"}, ["--model.chat_template=none"]),
    "tools": (chat_row("Colour?", ANSWER, tools=[TOOL]), []),
    "text": ({"text": f"Colour?{ANSWER}"}, []),
}
PRINTED = "Blue \\x1b[0m é\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """`trained(style)` is a run that has learnt one row by heart."""
    runs = {}

    def run(style):
        if style not in runs:
            folder, (row, options) = tmp_path_factory.mktemp(style), STYLES[style]
            (folder / "x.toml").write_text(
                '[train]\nmax_steps = 40\nlearning_rate = 5e-3\nprecision = "fp32"\n[log]\ntrackers = []\n'
            )
            options = [*options, f"--data.path={write_jsonl(folder / 'row.jsonl', [row])}"]
            options += [f"--model.name={tiny_model()}", f"--train.output_dir={folder / 'run'}"]
            assert main(["--config", str(folder / "x.toml"), "--data.eval_size=0", *options]) == 0
            runs[style] = str(folder / "run")
        return runs[style]

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that reach the model."""
    seen, real = [], Sampler.answer

    def answer(model, batch, *rest, **options):
        seen.append(batch[0])
        return real(model, batch, *rest, **options)

    monkeypatch.setattr(Sampler, "answer", answer)
    return seen


def converse(run, lines, monkeypatch, capsys, *options):
    capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
    assert main(["chat", run, "--max-new-tokens=20", *options]) == 0
    return capsys.readouterr()


@pytest.mark.parametrize("style", [style for style in STYLES if style != "tools"])
def test_one_prompt_is_asked_as_in_training_and_only_the_reply_is_printed(trained, prompts, capsys, style):
    run = trained(style)
    capsys.readouterr()
    assert main(["chat", run, "--prompt", "Colour?"]) == 0
    lead = " " * (style == "spaced")
    assert capsys.readouterr() == (lead + PRINTED, "")
    [example] = read_json(StoredRun.existing(run).prompts)
    answer = make_tokenizer().encode(lead + ANSWER + "<|im_end|>")
    assert prompts[0] + answer == example["prompt"] + example["reference"]


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "The sky."}], ids=["plain", "reasoning"])
@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4_v5", "gptoss"])
def test_real_templates_are_asked_as_in_training(tmp_path, tiny_model, prompts, template, reasoning):
    messages = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "Blue"} | reasoning]
    file = Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{template}.jinja"
    (tmp_path / "x.toml").write_text("[data]\neval_size = 0\n[log]\ntrackers = []\n")
    options = [f"--data.path={write_jsonl(tmp_path / 'row.jsonl', [{'messages': messages}])}"]
    options += [f"--model.name={tiny_model()}", f"--model.chat_template={file}"]
    if end := {"gemma4_v5": "<turn|>", "gptoss": "<|return|>"}.get(template):
        options.append(f'--model.added_tokens=["{end}"]')
    assert main([f"--config={tmp_path / 'x.toml'}", f"--train.output_dir={tmp_path / 'run'}", *options]) == 0
    assert main(["chat", str(tmp_path / "run"), "--prompt=Colour?", "--max-new-tokens=1"]) == 0
    assert prompts == [read_json(StoredRun(tmp_path / "run").prompts)[0]["prompt"]]


def test_a_chat_keeps_its_turns_until_told_to_forget(trained, prompts, monkeypatch, capsys):
    lines = ["Colour?", "", "/what", "Two\\", "lines", "/new", "Colour?", "/quit", "unread"]
    converse(trained("chat"), lines, monkeypatch, capsys)
    first, second, third = map(make_tokenizer().decode, prompts)
    assert "Be brief." in first and third == first
    assert (
        second
        == f"{first}{ANSWER}<|im_end|>\n<|im_start|>user\nTwo\nlines<|im_end|>\n<|im_start|>assistant\n"
    )


def test_switching_to_the_base_model_and_back(trained, monkeypatch, capsys):
    run = trained("chat")
    base = converse(run, [], monkeypatch, capsys, "--base", "--prompt=Colour?").out
    lines = ["/base", "Colour?", "/new", "/tuned", "Colour?"]
    assert base != PRINTED and converse(run, lines, monkeypatch, capsys).out == base + PRINTED


def test_a_full_context_drops_old_turns_and_survives_a_long_message(trained, prompts, monkeypatch, capsys):
    lines = ["a" * 300, "b" * 600, "c" * 300]
    printed = converse(trained("chat"), lines, monkeypatch, capsys, "--system=Other.").err
    last = make_tokenizer().decode(prompts[-1])
    assert "Other." in last and "Be brief." not in last and "ccc" in last and "aaa" not in last
    assert "dropped" in printed and "Shorten it" in printed


@pytest.mark.parametrize("option", ["--system=x", "--max-new-tokens=0", "--prompt="])
def test_bad_options(trained, capsys, option):
    assert main(["chat", trained("text"), "--prompt=Colour?", option]) == 2
    assert option.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [([TOOL], "utf-8"), ([TOOL["function"]], "utf-16"), ({"tools": [TOOL]}, "utf-8-sig"), (TOOL, "utf-8")],
)
def test_tools_are_sent_as_in_training(trained, prompts, tmp_path, capsys, saved, encoding):
    run = trained("tools")
    (tmp_path / "tools.json").write_text(json.dumps(saved, indent=2, ensure_ascii=False), encoding=encoding)
    capsys.readouterr()
    assert main(["chat", run, "--prompt=Colour?", f"--tools={tmp_path / 'tools.json'}"]) == 0
    assert capsys.readouterr().out == PRINTED
    assert prompts == [read_json(StoredRun.existing(run).prompts)[0]["prompt"]]


def test_a_tools_result_goes_back_to_the_model(trained, prompts, tmp_path, monkeypatch, capsys):
    file = write_jsonl(tmp_path / "tools.jsonl", [TOOL, {"name": "g"}])
    converse(trained("tools"), ["Colour?", "/result 42"], monkeypatch, capsys, f"--tools={file}")
    last = make_tokenizer().decode(prompts[-1])
    assert '{"name": "g"}' in last and "user\n<tool_response>\n42\n</tool_response>" in last


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "holds no tool"),
        (b'[{"name": "f"},\n oops]', "line 2: not valid JSON"),
        (b'[{"description": "d"}]', "has no name"),
        (b"7", "has no name"),
        (bytes(range(256)) * 4 + bytes(200), "Save it as UTF-8"),
    ],
    ids=["missing", "empty", "broken", "nameless", "number", "binary"],
)
def test_a_bad_tools_file_is_named(trained, tmp_path, capsys, content, message):
    run, file = trained("tools"), tmp_path / "tools.json"
    if content is not None:
        file.write_bytes(content)
    capsys.readouterr()
    assert main(["chat", run, "--prompt=Colour?", f"--tools={file}"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(file) in line and message in line and "data.encoding" not in line


def test_a_tool_that_the_template_refuses_is_named(tmp_path, tiny_model, capsys):
    picky = "{% if tools and not tools[0].function.description %}{{ raise_exception('vague') }}{% endif %}"
    run, _ = finished_run(tmp_path / "run", tiny_model(template=picky + "{{ tools }}" + TEMPLATE))
    file = write_jsonl(tmp_path / "t.json", [{"name": "f"}])
    assert main(["chat", str(run.path), "--prompt=a", f"--tools={file}"]) == 2
    assert f"{file}: the chat template rejects it (vague). Give each" in capsys.readouterr().err


def test_tools_need_a_chat_model(trained, tmp_path, capsys):
    assert main(["chat", trained("text"), f"--tools={write_jsonl(tmp_path / 't.json', [TOOL])}"]) == 2
    assert "leave --tools out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("gemma4", "<|tool_call>call:f{on:true}<tool_call|>"),
        ("gptoss", ' to=functions.f<|channel|>commentary json<|message|>{"on": true}'),
    ],
)
def test_a_result_follows_a_call_where_the_template_needs_it_parsed(trained, template, call):
    source = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja"
    known = read_format(StoredRun.existing(trained("tools")))
    prompter = Prompter(replace(known, tokenizer=make_tokenizer(source.read_text(encoding="utf-8"))), [])
    turns = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": call}]
    result = {"role": "tool", "content": "42"}
    turns = chat._ready_for(result, turns, prompter, [TOOL])
    prompt = make_tokenizer().decode(prompter.chat_tokens([*turns, result], None, [TOOL]))
    assert "true" in prompt.partition("42")[0].partition("Colour?")[2] and "42" in prompt


def test_the_space_that_a_template_puts_before_an_answer_is_left_out(tmp_path, tiny_model, capsys):
    template = TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}: ").replace("assistant\n", "assistant:")
    (tmp_path / "x.jinja").write_text(template)
    rows = write_jsonl(tmp_path / "row.jsonl", [{"prompt": "Colour?", "completion": " Blue"}])
    settings = {"model.name": str(tiny_model()), "model.chat_template": str(tmp_path / "x.jinja")}
    settings |= {"data.path": str(rows), "data.eval_size": 0, "log.trackers": []}
    settings |= {
        "train.max_steps": 40,
        "train.learning_rate": 5e-3,
        "train.output_dir": str(tmp_path / "run"),
    }
    run = looptrain.train(looptrain.build_config({}, settings)).output_dir
    capsys.readouterr()
    assert main(["chat", str(run), "--prompt=Colour?"]) == 0
    assert capsys.readouterr().out == " Blue\n"  # the answer's own space stays
    assert looptrain.load(run).predict("Colour?") == " Blue"
