import importlib.util
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from looptrain.errors import InputError, LooptrainError
from looptrain.export.formats import export_run
from looptrain.export.ollama import check, modelfile
from looptrain.export.ollama.install import model_name, refuse_taken_name, server_url
from looptrain.export.programs import request, run_program
from looptrain.inference.prompter import conversation
from tests.export.runs import checks_of, finished_run, needs_gguf, save_family
from tests.tiny import TEMPLATE

pytestmark = needs_gguf

TURNS = ["Is it?", "It is.", "Sure?", "Yes.", "Really?", "Yes!", "Good."]


def ask(url, model, messages):
    """The prompt that Ollama builds, and its length in Ollama's tokens."""
    body = {"model": model, "messages": messages, "stream": False, "options": {"num_predict": 1}}
    built = request(f"{url}/api/chat", body | {"_debug_render_only": True})["_debug_info"]
    return built["rendered_template"], request(f"{url}/api/chat", body)["prompt_eval_count"]


def stored(url):
    """By name, since Ollama lists the models of one second in any order."""
    models = request(f"{url}/api/tags", method="GET")["models"]
    return {model["name"]: (model["digest"], model["modified_at"]) for model in models}


@pytest.mark.parametrize("family", ["llama3", "tinyllama", "mistral"])
def test_ollama_builds_the_trained_prompt(tmp_path, ollama, family):
    run, _ = finished_run(tmp_path / family, save_family(tmp_path / "base", family), system="Add.")
    assert "checked: F16 in Ollama" in checks_of(export_run(run, "ollama", gguf_type="F16"))
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    messages = conversation(TURNS, "Add.")
    built, length = ask(ollama, family, messages[1:])
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert built.removeprefix(" ") == text.removeprefix("<s>")  # Ollama adds the BOS itself
    assert length == len(tokenizer.encode(text, add_special_tokens=False))
    shown = request(f"{ollama}/api/show", {"model": family})
    assert shown["system"] == "Add."
    assert f'"{tokenizer.eos_token}"' in shown["parameters"]
    assert not [name for name in stored(ollama) if "check" in name]


@pytest.mark.parametrize("name", ["llama3_2", "mistral_v3"])
def test_real_templates(tmp_path, ollama, name):
    base = save_family(tmp_path / "base", "qwen3", max_position_embeddings=2048)
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    shutil.copyfile(templates / f"{name}.jinja", base / "chat_template.jinja")
    run, _ = finished_run(tmp_path / f"{name}-template", base)
    assert "6 test chats and 3 held-out rows" in checks_of(export_run(run, "ollama"))
    messages = conversation(TURNS, None if name == "mistral_v3" else "Add.")  # it has no system role
    date = "01 Jan 2025"  # Llama's template prints today's date, which training pins to this one
    expected = AutoTokenizer.from_pretrained(base).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, date_string=date
    )
    assert ask(ollama, run.path.name, messages)[0] == expected


def test_a_system_prompt_stays_text(tmp_path, tiny_model, ollama):
    system = 'Quote """\nPARAMETER temperature 9\nSYSTEM """{{ .Prompt }} \\n `é🙂`\t\r\u00a0"'
    run, _ = finished_run(tmp_path / "quoted", tiny_model(), system=system)
    export_run(run, "ollama")
    built, _ = ask(ollama, "quoted", [{"role": "user", "content": "Hi"}])
    assert built.startswith(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi")
    assert "temperature" not in request(f"{ollama}/api/show", {"model": "quoted"})["parameters"]


def test_a_model_without_a_template_gets_its_separator(tmp_path, tiny_model, ollama):
    run, _ = finished_run(tmp_path / "plain", tiny_model(template=None), style="completion")
    export_run(run, "ollama")
    assert ask(ollama, "plain", conversation(TURNS, None))[0] == "Good.\n"


def test_only_the_runs_own_unedited_model_is_replaced(tmp_path, tiny_model, ollama, monkeypatch):
    first, _ = finished_run(tmp_path / "a" / "twin", tiny_model())
    second, _ = finished_run(tmp_path / "b" / "twin", tiny_model(), lora={"r": 2})
    out = export_run(first, "ollama")
    before = stored(ollama)
    with pytest.raises(InputError, match="already has a model twin.*--overwrite"):
        export_run(second, "ollama")
    refuse_taken_name("twin", first, out, "")

    with monkeypatch.context() as unrecorded:  # as after an earlier release's export
        unrecorded.setenv("LOOPTRAIN_CACHE", str(tmp_path / "empty"))
        # Ollama 0.30 and later show the GGUF file's Jinja as the template.
        shown = {"template": TEMPLATE}
        unrecorded.setattr(check, "request", lambda *args: request(*args) | shown)
        refuse_taken_name("twin", first, out, "")
        with pytest.raises(InputError, match="already has a model twin"):
            export_run(second, "ollama")

    with monkeypatch.context() as broken:  # an export that fails leaves the earlier model
        broken.setattr(modelfile, "go_template", lambda prompter: "{{ .Prompt }}")
        with pytest.raises(LooptrainError, match="Ollama builds the prompt 'Which one\\?'"):
            export_run(first, "ollama")
    assert stored(ollama) == before

    (tmp_path / "Modelfile").write_text(f"FROM {out / 'model.gguf'}\n")
    for name, obstacle in ("twin", "has changed since"), ("mine", "already has a model mine"):
        run_program(["ollama", "create", name, "--file", tmp_path / "Modelfile"])
        with pytest.raises(InputError, match=f"{obstacle}.*--name"):
            export_run(first, "ollama", ollama_name=name)
    export_run(second, "ollama", overwrite=True)
    refuse_taken_name("twin", second, out, "")


def test_without_a_server_the_files_are_written_and_it_says_so(tmp_path, tiny_model, capsys):
    out = export_run(finished_run(tmp_path / "My Run", tiny_model())[0], "ollama")
    assert "not checked: the model in Ollama" in checks_of(out)
    assert "ollama create my-run --file" in capsys.readouterr().err
    assert (out / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


@pytest.mark.parametrize(
    ("name", "message"), [("a b", "not a valid"), ("-f", "not a valid"), ("Base:latest", "base model")]
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        model_name(name, "run", "ollama:base")


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":81", "http://127.0.0.1:81"),
        ("[::1]:81", "http://[::1]:81"),
        ("https://localhost/ollama/", "https://localhost:443/ollama"),
    ],
)
def test_server_address(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert server_url() == url
