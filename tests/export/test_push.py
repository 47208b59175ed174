"""The real Hub client, in a process of its own, against a stand-in on loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import looptrain
from looptrain.runs.stored import StoredRun
from tests.export.runs import logits
from tests.mock_hub import TOKEN, serving
from tests.runs import LORA, settings
from tests.tiny import TEMPLATE, sums, write_jsonl

pytestmark = pytest.mark.slow

CLIENT = """
import contextlib, io, json, os, sys
from looptrain.cli import main
for line in sys.stdin:
    asked = json.loads(line)
    os.environ["HF_TOKEN"] = asked["token"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = main(asked["words"])
    print(json.dumps([code, out.getvalue()]), flush=True)
"""
QUICK = {"train.max_steps": 1, "train.packing": "padded"}
REPO = "team/tuned"


@pytest.fixture(scope="module")
def _hub(tmp_path_factory):
    with serving({}, tmp_path_factory.mktemp("hub"), CLIENT) as hub:
        yield hub


@pytest.fixture
def hub(_hub):
    def push(run, *flags, token=TOKEN, repo=REPO):
        code, _hub.out = _hub.ask(words=["push", str(run), "--repo", repo, *flags], token=token)
        return code

    _hub.repositories, _hub.private, _hub.commits_made, _hub.push = {}, set(), 0, push
    return _hub


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_model, sums_file):
    config = settings(tiny_model(), sums_file, tmp_path_factory.mktemp("run"), LORA, QUICK)
    return looptrain.train(config).output_dir


def holding(text, files):
    return [name for name, content in files.items() if str(text).encode() in content]


def downloaded(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_push_is_private_and_sends_final_without_local_paths(hub, adapter, tiny_model, tmp_path):
    final = shutil.copytree(adapter, tmp_path / "run") / "final"
    (final / ".env").write_text("hidden")
    assert hub.push(final.parent) == 0, hub.printed
    files = hub.repositories[REPO]
    assert hub.out.endswith(f"/{REPO}\n") and hub.private == {REPO} and TOKEN not in hub.printed
    assert sorted(files) == sorted(os.listdir(adapter / "final"))
    assert files["adapter_model.safetensors"] == (final / "adapter_model.safetensors").read_bytes()
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == tiny_model().name
    assert holding(tiny_model().parent, files) == []


def test_a_public_repository_takes_the_flag_each_time(hub, adapter):
    assert (hub.push(adapter, "--public"), hub.private) == (0, set())
    assert (hub.push(adapter), hub.commits_made) == (2, 1) and "--public" in hub.printed


def test_a_public_push_shows_the_prompts_text_until_a_flag_keeps_or_drops_it(
    hub, tiny_run, tiny_model, tmp_path
):
    tools = [{"type": "function", "function": {"name": "SECRET_tool", "description": "Adds."}}]
    own = {"system": "SECRET system", "tools": tools, "chat_template_kwargs": {"a": "SECRET a", "b": True}}
    data = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", [row | own for row in sums(9)]))}
    data |= {
        "model.template_kwargs": {"c": "SECRET c", "unread": "SECRET d"},
        "data.prompt": "SECRET form {prompt}",
    }
    data["model.name"] = str(tiny_model(template="{{ a }}{{ b }}{{ c }}" + TEMPLATE))
    run = looptrain.train(tiny_run(LORA, QUICK, data)).output_dir
    assert (hub.push(run, "--public"), hub.repositories) == (2, {})
    for text in (
        "SECRET system",
        "SECRET_tool",
        "SECRET a",
        "SECRET c",
        "SECRET d",
        "SECRET form",
        "--prompt-text drop",
    ):
        assert text in hub.printed
    card = (run / "final/README.md").read_text()
    (run / "final/README.md").write_text(f"{card}Ask with SECRET form {{prompt}}.")
    assert (hub.push(run, "--public", "--prompt-text", "drop"), hub.repositories) == (2, {})
    assert "README.md" in hub.printed
    (run / "final/README.md").write_text(f"{card}My note.")
    assert hub.push(run, "--public", "--prompt-text", "drop") == 0, hub.printed
    files = hub.repositories[REPO]
    assert files["README.md"].endswith(b"My note.")
    assert holding("SECRET", files) == [] and b'trained["' not in files["README.md"]
    assert json.loads(files["prompting.json"])["template_kwargs"] == {"b": True}
    tokenizer = AutoTokenizer.from_pretrained(downloaded(files, tmp_path))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert prompt.startswith("True<") and "user\nHi<" in prompt
    assert hub.push(run, "--public", "--prompt-text", "keep") == 0
    assert json.loads(files["prompting.json"])["system"] == "SECRET system"


@pytest.mark.oldest
def test_a_merged_model_replaces_an_adapter_in_one_commit_and_back(hub, adapter, tiny_model, tmp_path):
    assert hub.push(adapter) == 0
    files, of_adapter = hub.repositories[REPO], set(hub.repositories[REPO])
    others = {"LICENSE": b"mine", "model.gguf": b"mine", "older/model.safetensors": b"mine"}
    files |= others | {"model-00001-of-00002.safetensors": b"", "model.safetensors.index.json": b""}
    assert (hub.push(adapter, "--format", "merged"), hub.commits_made) == (0, 2), hub.printed
    assert not [name for name in files if "adapter" in name or "-of-" in name or "index" in name]
    assert holding(tiny_model().parent, files) == [] and "looptrain-export.json" not in files
    assert b"library_name: transformers" in files["README.md"] and b"peft" not in files["README.md"]
    top = {name: content for name, content in files.items() if name not in others}
    pushed = AutoModelForCausalLM.from_pretrained(downloaded(top, tmp_path), dtype=torch.float32)
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), adapter / "final")
    assert (logits(pushed) - logits(trained)).abs().max() < 0.02
    assert hub.push(adapter) == 0 and set(files) == of_adapter | set(others)


def test_the_schema_goes_along_and_a_stale_one_is_removed(hub, adapter, tmp_path):
    run = shutil.copytree(adapter, tmp_path / "run")
    (run / "final/schema.json").write_text('{"type": "object"}')
    for flags in (), ("--format", "merged"):
        assert hub.push(run, *flags) == 0 and "schema.json" in hub.repositories[REPO]
    assert b"```sh\nvllm serve . " in hub.repositories[REPO]["README.md"]
    assert hub.push(adapter) == 0 and "schema.json" not in hub.repositories[REPO]


def test_a_full_model_leaves_no_stale_adapter(hub, adapter, tiny_run, tiny_model):
    full = looptrain.train(tiny_run(QUICK)).final
    assert (hub.push(adapter), hub.push(full)) == (0, 0)
    assert sorted(hub.repositories[REPO]) == sorted(os.listdir(full))
    assert holding(tiny_model().parent, hub.repositories[REPO]) == []


def test_a_worse_run_is_pushed_only_with_the_flag(hub, adapter, tmp_path):
    run = StoredRun(Path(shutil.copytree(adapter, tmp_path / "run")))
    run.summary_file.record_verdict(None, ["The model got worse."], True)
    for path in run.path, run.path / "checkpoints/step-1":
        assert (hub.push(path), hub.repositories) == (2, {}) and "--allow-worse" in hub.printed
    assert hub.push(run.path, "--allow-worse") == 0


def test_an_adapter_never_replaces_its_own_base(hub, adapter, tiny_model, tmp_path):
    config = shutil.copytree(adapter, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace(str(tiny_model()), REPO))
    assert (hub.push(config.parent), hub.commits_made) == (2, 0) and "adapter's base" in hub.printed


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"token": ""}, "hf auth login"),
        ({"token": "hf_other"}, "hf auth login"),
        ({"repo": "a b"}, "USER/NAME"),
    ],
)
def test_bad_input(hub, adapter, change, remedy):
    assert (hub.push(adapter, **change), hub.repositories) == (2, {})
    assert remedy in hub.printed


def test_a_result_of_format_1_is_pushed_with_its_form_and_its_rope(hub, tiny_run, tmp_path):
    run = looptrain.train(tiny_run(QUICK, {"data.prompt": "Solve: {prompt}"})).output_dir
    # As format 1 wrote them.
    (run / "final/chat_template.jinja").write_text(TEMPLATE)
    for name, key in ("prompting.json", "form"), ("config.json", "rope_theta"):
        stored = json.loads((run / "final" / name).read_text())
        (run / "final" / name).write_text(json.dumps({each: stored[each] for each in stored if each != key}))
    assert hub.push(run) == 0
    folder = downloaded(hub.repositories[REPO], tmp_path)
    chat = [{"role": "user", "content": "1 + 1"}]
    assert "Solve: 1 + 1" in AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    assert json.loads((folder / "config.json").read_text())["rope_theta"] == 10_000
