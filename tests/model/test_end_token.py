"""LoRA trains the rows of a token that ends the answers, where the base never learnt it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

import looptrain
from looptrain.model import assemble
from tests.export.runs import checks_of, needs_gguf
from tests.runs import LORA, final_weights, same_weights
from tests.tiny import make_model, make_tokenizer, write_jsonl

END, TWIN = 2, 270
QUICK = LORA | {"train.max_steps": 2, "train.learning_rate": 1e-2, "checkpoint.every": 1}


def save_base(folder, declares_it=True, **changes):
    """A model whose rows for the end token equal those of an unused token, as pretraining leaves them."""
    model = make_model(eos_token_id=END if declares_it else 0, **changes)
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data[END] = layer.weight.data[TWIN]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return {"model.name": str(folder)}


def rows_of(result):
    return json.loads((result.final / "adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.parametrize(("tied", "quantization"), [(True, "none"), (False, "nf4")])
def test_the_model_learns_to_stop_and_so_does_its_merge(tiny_run, tmp_path, tied, quantization):
    base = save_base(tmp_path / "base", tie_word_embeddings=tied)
    rows = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"Is {n} fine?", "completion": "Y"} for n in range(13)]
    )
    changes = {"data.path": str(rows), "train.max_steps": 40, "model.quantization": quantization}
    result = looptrain.train(tiny_run(LORA, base, changes, {"train.learning_rate": 2e-2}))
    merged = AutoModelForCausalLM.from_pretrained(looptrain.load(result.output_dir).export(), dtype="float32")
    asked = make_tokenizer().apply_chat_template(
        [{"role": "user", "content": "Is 3 fine?"}, {"role": "assistant", "content": "Y"}], return_dict=False
    )
    assert asked[-2] == END and merged.config.tie_word_embeddings is tied
    likelihood = merged(torch.tensor([asked[:-2]])).logits[0, -1].softmax(-1)
    assert likelihood[END] > 0.8  # with equal rows, it could not pass a half
    assert "vLLM refuses an adapter with trained token rows" in (result.final / "README.md").read_text()


def test_only_a_base_that_knows_the_token_is_left_alone(tiny_run, tiny_model):
    known = looptrain.train(tiny_run(QUICK, name="known"))
    assert rows_of(known) is None and "vLLM" not in (known.final / "README.md").read_text()
    undeclared = looptrain.train(tiny_run(QUICK, {"model.name": str(tiny_model(eos_token_id=0))}))
    assert rows_of(undeclared) == {"model.embed_tokens": [END], "lm_head": [END]}
    assert undeclared.summary["choices"]["trained_tokens"]["value"] == "<|im_end|>"
    assert GenerationConfig.from_pretrained(undeclared.final).eos_token_id == [END, 0]


def test_a_resume_a_checkpoint_and_later_runs_keep_the_rows(tiny_run, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    whole = looptrain.train(tiny_run(QUICK, base, name="whole")).output_dir
    stopped = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("final", "step-2"))
    looptrain.train(tiny_run(QUICK, base))
    assert same_weights(whole, stopped)
    step = whole / "checkpoints/step-2"
    merges = [load_file(looptrain.load(each).export() / "model.safetensors") for each in (whole, step)]
    torch.testing.assert_close(*merges, rtol=0, atol=0)
    for name, start in {"stage": {"model.name": str(whole)}, "from": {"train.init_from": str(step)}}.items():
        assert rows_of(looptrain.train(tiny_run(QUICK, base, start, name=name))) == {
            "model.embed_tokens": [END]
        }


def test_a_run_without_the_rows_resumes_so_and_is_merged_to_go_further(tiny_run, tmp_path, monkeypatch):
    base = save_base(tmp_path / "base")
    with monkeypatch.context() as released:
        released.setattr(assemble, "end_tokens", lambda data: [])
        whole = looptrain.train(tiny_run(QUICK, base, name="whole")).output_dir
    stopped = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("final", "step-2"))
    assert rows_of(looptrain.train(tiny_run(QUICK, base))) is None and same_weights(whole, stopped)
    for start in {"model.name": str(whole)}, {"train.init_from": str(whole / "checkpoints/step-2")}:
        with pytest.raises(looptrain.InputError, match=r"never learnt <\|im_end\|>.*as merged"):
            looptrain.train(tiny_run(QUICK, base, start, name="next"))
    merged = {"model.name": str(looptrain.load(whole).export())}
    assert rows_of(looptrain.train(tiny_run(QUICK, merged, name="next")))["lm_head"] == [END]


def test_a_tied_head_must_be_able_to_learn_it(tiny_run, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    with pytest.raises(looptrain.InputError, match="lm_head, to lora.train_modules"):
        looptrain.train(tiny_run(QUICK, base, {"lora.train_modules": ["embed_tokens"]}))
    for number, changes in enumerate(
        [{"lora.train_modules": ["embed_tokens", "lm_head"]}, {"lora.targets": ["q_proj", "lm_head"]}]
    ):
        result = looptrain.train(tiny_run(QUICK, base, changes, name=f"run-{number}"))
        assert rows_of(result) is None and any("lm_head" in name for name in final_weights(result.output_dir))


@needs_gguf
def test_the_gguf_file_has_the_trained_row(tiny_run, tmp_path):
    import gguf

    result = looptrain.train(tiny_run(QUICK, save_base(tmp_path / "base", False, tie_word_embeddings=True)))
    out = looptrain.load(result.output_dir).export("gguf", gguf_type="F16")
    assert "checked: F16" in checks_of(out)
    (stored,) = (
        each.data for each in gguf.GGUFReader(out / "model.gguf").tensors if "token_embd" in each.name
    )
    trained = next(each for name, each in final_weights(result.output_dir).items() if "tokens_delta" in name)
    assert stored[END].tolist() == trained[0].half().tolist() != stored[TWIN].tolist()
