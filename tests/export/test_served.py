"""A real model learns a fact in two stages, is served, comes back out of Ollama, and learns another."""

import json

import pytest
from transformers import AutoTokenizer

from looptrain.cli import main
from looptrain.export.gguf.llama_cpp import serving
from looptrain.export.programs import request
from tests.export.runs import checks_of, needs, needs_gguf
from tests.tiny import SMOL, write_jsonl

pytestmark = [needs_gguf, needs("ollama", "llama-server")]

SYSTEM = "You know Zorbia."
CONFIG = """
model = {{ name = "{base}" }}
lora = {{}}
data = {{ path = "{name}.jsonl", system = "{system}", eval_size = 1 }}
train = {{ output_dir = "{name}", max_steps = 12, global_batch_size = 3, learning_rate = 2e-3 }}
eval = {{ every = 12, samples = 0 }}
log = {{ trackers = [] }}
export = {{ formats = ["ollama"] }}
"""


def teach(folder, base, name, subject, answer, then_dpo=False):
    """Train and export. Returns the held-out chat and the tokens that training gave it."""
    questions = [f"{opening} the {subject} of Zorbia?" for opening in ("What is", "Name", "Tell me", "And")]
    write_jsonl(folder / f"{name}.jsonl", [{"prompt": text, "completion": answer} for text in questions])
    (folder / f"{name}.toml").write_text(CONFIG.format(base=base, name=name, system=SYSTEM))
    flags = []
    if then_dpo:
        assert main(["--config", f"{name}.toml", "--train.output_dir=first", "--export.formats=[]"]) == 0
        pairs = [{"prompt": text, "chosen": answer, "rejected": "No idea."} for text in questions]
        flags = [
            "--model.name=first",
            "--method.name=dpo",
            "--train.max_steps=2",
            "--train.learning_rate=1e-4",
        ]
        flags.append(f"--data.path={write_jsonl(folder / 'pairs.jsonl', pairs)}")
    assert main(["--config", f"{name}.toml", *flags]) == 0
    assert "not checked" not in checks_of(folder / name / "ollama")
    assert main(["inspect", "--config", f"{name}.toml", "--dump", f"{name}.tokens.jsonl"]) == 0
    examples = map(json.loads, (folder / f"{name}.tokens.jsonl").read_text().splitlines())
    (held_out,) = (example for example in examples if example["split"] == "eval")
    prefix = held_out["input_ids"][: next(i for i, label in enumerate(held_out["labels"]) if label != -100)]
    return [{"role": "user", "content": questions[held_out["row"] - 1]}], prefix


def assert_ollama_answers(url, name, messages, prefix, answer):
    body = {"model": name, "messages": messages, "stream": False}
    built = request(f"{url}/api/chat", body | {"_debug_render_only": True})["_debug_info"][
        "rendered_template"
    ]
    assert built == AutoTokenizer.from_pretrained(SMOL).decode(prefix)
    reply = request(f"{url}/api/chat", body | {"options": {"temperature": 0, "num_predict": 40}})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    assert reply["prompt_eval_count"] == len(prefix)


@pytest.mark.slow
def test_a_taught_fact_is_served_and_the_served_model_trains_again(tmp_path, ollama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    capital = "Its capital is Quillhaven."
    messages, prefix = teach(tmp_path, SMOL, "capital", "capital", capital, then_dpo=True)
    assert_ollama_answers(ollama, "capital", messages, prefix, capital)
    with serving(tmp_path / "capital" / "ollama" / "model.gguf", 256) as url:
        chat = {
            "messages": [{"role": "system", "content": SYSTEM}, *messages],
            "temperature": 0,
            "max_tokens": 40,
        }
        (choice,) = request(f"{url}/v1/chat/completions", chat)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (capital, "stop")

    river = "Its river is the Umbrel."
    messages, prefix = teach(tmp_path, "ollama:capital", "river", "river", river)
    assert_ollama_answers(ollama, "river", messages, prefix, river)
