"""A run of two stages goes into Ollama, comes back out as a base model, and is trained again."""

import json

from transformers import AutoTokenizer

import looptrain
from tests.export.runs import checks_of, needs, needs_gguf, save_family
from tests.export.test_ollama import ask
from tests.runs import LORA
from tests.tiny import write_jsonl

QUESTIONS = [f"{opening} the capital of Zorbia?" for opening in ("What is", "Name", "Tell me", "And")]
QUICK = LORA | {"train.max_steps": 1, "data.eval_size": 1, "data.system": "You know Zorbia."}


@needs_gguf
@needs("llama-server")
def test_an_exported_model_trains_again_on_the_same_tokens(tiny_run, tmp_path, ollama):
    tokenizer = AutoTokenizer.from_pretrained(save_family(tmp_path / "base", "qwen3"))

    def train(name, base, answers, changes):
        rows = write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": text} | answers for text in QUESTIONS])
        own = {"model.name": str(base), "data.path": str(rows)}
        return looptrain.train(tiny_run(QUICK, own, changes, name=name)).output_dir

    answer, pair = {"completion": "Quill."}, {"chosen": "Quill.", "rejected": "No idea."}
    exported = {"export.formats": ["ollama"], "export.allow_worse": True}
    first = train("first", tmp_path / "base", answer, {})
    second = train("second", first, pair, exported | {"method.name": "dpo"})
    third = train("third", "ollama:second", answer, exported)
    for run in second, third:
        assert "not checked" not in checks_of(run / "ollama")
        trained = json.loads((run / "prompts.json").read_text())[0]["prompt"]
        text = tokenizer.decode(trained)
        (question,) = (each for each in QUESTIONS if each in text)
        assert ask(ollama, run.name, [{"role": "user", "content": question}]) == (text, len(trained))
