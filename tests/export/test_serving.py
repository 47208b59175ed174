"""A card's command and its call, run as they are written."""

import json
import os
import re
import shlex
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
from markdown_it import MarkdownIt
from transformers import AutoTokenizer

import looptrain
from looptrain.cli import main
from looptrain.export.formats import export_run
from looptrain.export.programs import free_port, running_server
from looptrain.inference.prompter import conversation
from tests.export.runs import finished_run, needs, needs_gguf, save_family
from tests.runs import LORA
from tests.tiny import write_jsonl

openai = pytest.importorskip("openai")

SYSTEM = 'Sort """ it\n``` {é}'
KINDS = ["```", "it's é"]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": KINDS}, "paid": {"type": ["boolean", "null"]}},
    "required": ["kind", "paid"],
    "additionalProperties": False,
}


def card_of(folder):
    """The card's command and its call."""
    tokens = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
    command, call = [each.content for each in tokens if each.type == "fence"][-2:]
    return command.strip(), call


def exported(path, base, format, **options):
    run, _ = finished_run(path, base, **options)
    (run.final / "schema.json").write_text(json.dumps(SCHEMA))
    return export_run(run, format)


def answer_to(call, capsys):
    """The printed answer, and the number of tokens in its prompt."""
    capsys.readouterr()
    exec(call.replace("reply = ", "reply = (whole := ").replace(").choices", ")).choices"), names := {})
    return json.loads(capsys.readouterr().out), names["whole"].usage.prompt_tokens


def trained_length(run, style):
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    if style == "completion":
        return len(tokenizer.encode("Your message\n"))
    messages = conversation(["Your message"], SYSTEM)
    return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


@contextmanager
def on_a_free_port(command):
    port = str(free_port())
    environment = os.environ | {"LLAMA_ARG_PORT": port, "LLAMA_ARG_THREADS": "1"}
    with running_server(shlex.split(command), environment, f"http://127.0.0.1:{port}/health", "No server"):
        yield port


@pytest.fixture
def base(tmp_path):
    """Its tokenizer adds no space before a text, so that a server counts the same tokens."""
    return save_family(tmp_path / "base", "qwen3")


@needs_gguf
@needs("llama-server")
@pytest.mark.parametrize("style", ["chat", "completion"])
def test_llama_server_obeys_the_schema(tmp_path, base, style, monkeypatch, capsys):
    out = exported(
        tmp_path / "My 'run'", base, "gguf", style=style, system=SYSTEM if style == "chat" else None
    )
    printed = shlex.split(capsys.readouterr().err.splitlines()[-1].partition("/v1: ")[2])
    assert printed[:5] == ["llama-server", "--model", str(out / "model.gguf"), "--alias", "my-run"]
    monkeypatch.chdir(out)
    command, call = card_of(out)
    with on_a_free_port(command) as port:
        call = call.replace(":8080/", f":{port}/")
        answer, length = answer_to(call, capsys)
        with pytest.raises(RuntimeError, match="cut short"):
            answer_to(call.replace("max_tokens=512", "max_tokens=2"), capsys)
    assert list(answer) == ["kind", "paid"] and answer["kind"] in KINDS
    assert length == trained_length(out.parent, style)


@needs_gguf
@pytest.mark.parametrize("style", ["chat", "completion"])
def test_ollama_obeys_the_schema(tmp_path, base, style, ollama, capsys):
    run = tmp_path / f"card-{style}"
    out = exported(run, base, "ollama", style=style, system=SYSTEM if style == "chat" else None)
    assert capsys.readouterr().err.endswith(f"{ollama}/v1. Next: ollama run {run.name}\n")
    command, call = card_of(out)
    assert command == f"ollama create {run.name} --file Modelfile"
    answer, length = answer_to(call, capsys)
    assert list(answer) == ["kind", "paid"] and answer["kind"] in KINDS
    assert length == trained_length(run, style)


@pytest.mark.parametrize(
    ("changes", "prompt"),
    [
        ({"data.prompt": 'Say "{text}"'}, 'Say "Your message"\n'),
        ({"data.prompt": "{text}\nKind: "}, "Your message\nKind: "),
        ({"data.completion": " {kind}"}, "Your message"),
        ({"data.separator": " -> "}, "Your message -> "),
    ],
)
def test_a_model_without_a_template_is_sent_the_trained_prompt(
    tiny_run, tmp_path, monkeypatch, changes, prompt
):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": f"note {n}", "kind": f"k{n}"} for n in range(9)])
    plain = {"data.path": str(rows), "data.prompt": "{text}", "data.completion": "{kind}"}
    result = looptrain.train(tiny_run(plain, {"model.chat_template": "none", "train.max_steps": 1}, changes))
    monkeypatch.chdir(result.final)
    monkeypatch.setattr(openai, "OpenAI", client := MagicMock())
    command, call = card_of(result.final)
    exec(call, {})
    assert command == "vllm serve . --served-model-name run --host 127.0.0.1"
    assert client().completions.create.call_args.kwargs["prompt"] == prompt


def test_an_adapters_card_merges_it_first_and_quotes_no_system_prompt(tiny_run, monkeypatch, capsys):
    final = looptrain.train(tiny_run(LORA, {"train.max_steps": 1, "data.system": "SECRET"})).final
    monkeypatch.chdir(final)
    merge, serve = card_of(final)[0].split(" && ")
    assert main(shlex.split(merge)[1:]) == 0
    assert capsys.readouterr().err.endswith(f": {serve}\n")
    for folder in final, final.with_name("merged"):
        assert "SECRET" not in (folder / "README.md").read_text()
        assert re.search(r'"role": "system".*"role": "user"', card_of(folder)[1])
