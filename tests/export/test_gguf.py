import json
import os
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from looptrain.config.load import build_config
from looptrain.errors import InputError, LooptrainError
from looptrain.export import converters
from looptrain.export.formats import export_run, refuse_unexportable
from looptrain.export.gguf import llama_cpp, write
from looptrain.export.gguf import tokenizer as vocabulary
from looptrain.export.gguf.llama_cpp import serving
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import read_back
from looptrain.export.programs import request
from looptrain.model.base import find_base
from looptrain.model.gguf.read import read_model
from looptrain.model.stored.lazy import LazyTensor
from tests.export.runs import (
    FAMILIES,
    byte_level_tokenizer,
    checks_of,
    finished_run,
    logits,
    needs,
    needs_gguf,
    save_family,
)
from tests.reference import relative_error

pytestmark = needs_gguf

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1234 plus 56?"},
    {"role": "assistant", "content": "It is 1290!"},
    {"role": "user", "content": "It's  naïve: 日本 🙂"},
]


def assert_llama_cpp_follows(file, run, trained, chat):
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with serving(file, 256) as url:
        prompt = request(f"{url}/apply-template", {"messages": chat})["prompt"]
        assert request(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"] == ids
        options = {"n_predict": 1, "n_probs": 20, "logit_bias": [["a", 100]]}
        (position,) = request(f"{url}/completion", {"prompt": prompt} | options)["completion_probabilities"]
    expected = logits(trained, torch.tensor([ids]))[0, -1].log_softmax(-1)
    assert max(abs(top["logprob"] - expected[top["id"]]) for top in position["top_logprobs"]) < 0.02


def hide_programs(monkeypatch, *names):
    find = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name in names else find(name))


def refuse(base, **export):
    tables = {"model": {"name": str(base)}, "data": {"path": "rows.jsonl"}}
    config = build_config(tables | {"export": {"formats": ["gguf"]} | export})
    refuse_unexportable(config, find_base(config.model))


@needs("llama-server")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_trained_tokens_and_probabilities(tmp_path, family):
    run, trained = finished_run(tmp_path / "run", save_family(tmp_path / "base", family))
    out = export_run(run, "gguf", gguf_type="F16")
    assert "the trained tokens for 4 of 4 texts" in checks_of(out)
    assert_llama_cpp_follows(out / "model.gguf", run, trained, CHAT)


@needs("llama-server", "llama-quantize")
@pytest.mark.parametrize(("gguf_type", "stored"), [("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"), ("Q4_K_M", "Q4_K")])
def test_quantized_types(tmp_path, gguf_type, stored):
    base = save_family(tmp_path / "base", "llama3", hidden_size=256, initializer_range=0.05)
    run, trained = finished_run(tmp_path / "run", base)
    out = export_run(run, "gguf", gguf_type=gguf_type)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(out / "model.gguf").tensors}
    assert tensors["blk.0.attn_q.weight"].tensor_type.name == stored
    up = tensors["blk.0.ffn_up.weight"]
    written = torch.tensor(gguf.dequantize(up.data, up.tensor_type))
    merged = trained.merge_and_unload().model.layers[0].mlp.up_proj.weight
    limit = 0.01 if stored == "Q8_0" else 0.1  # without the adapter, the error is about 0.2
    assert relative_error(written, merged) < limit
    assert f"checked: {gguf_type} in llama.cpp" in checks_of(out)
    assert sorted(os.listdir(out)) == ["README.md", "looptrain-export.json", "model.gguf", "prompting.json"]


@needs("llama-server")
def test_an_added_token_is_one_token_and_every_stop_token_stops(tmp_path, tiny_model):
    stops = ["<over>", "<|im_end|>"]
    run, _ = finished_run(
        tmp_path, tiny_model(vocab_size=259), model={"added_tokens": ["<over>"]}, stops=stops
    )
    with serving(export_run(run, "gguf") / "model.gguf", 64) as url:
        assert request(f"{url}/tokenize", {"content": "<over>"})["tokens"] == [259]
        for stop in (259, 2):
            reply = request(f"{url}/completion", {"prompt": "a", "n_predict": 5, "logit_bias": [[stop, 100]]})
            assert (reply["stop_type"], reply["tokens_predicted"]) == ("eos", 1)


@needs("llama-server")
@pytest.mark.parametrize(
    ("module", "name", "broken", "message"),
    [
        (write, "rope_divisors", lambda config: torch.ones(8), "nats a token"),
        (vocabulary, "vocabulary_kind", lambda tokenizer: ("gpt2", "smollm"), "trained tokens"),
        (vocabulary, "vocabulary_kind", lambda tokenizer: ("gpt2", "unheard-of"), "did not load"),
    ],
)
def test_a_broken_file_fails_its_check(tmp_path, monkeypatch, module, name, broken, message):
    run, _ = finished_run(tmp_path / "run", save_family(tmp_path / "base", "llama3"))
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(LooptrainError, match=message):
        export_run(run, "gguf", gguf_type="F16")
    assert not (run.path / "gguf").exists()


def test_without_llama_cpp_transformers_checks_the_weights(tmp_path, monkeypatch, capsys):
    hide_programs(monkeypatch, "llama-server")
    run, _ = finished_run(tmp_path / "run", save_family(tmp_path / "base", "llama3"))
    assert "checked: Q8_0 in Transformers" in checks_of(export_run(run, "gguf"))
    assert "not checked: the file and its tokenization in llama.cpp" in capsys.readouterr().err


@needs("llama-server")
def test_a_file_larger_than_the_free_memory_is_checked_in_transformers(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(converters, "free_bytes", lambda device: 1000)
    checks = checks_of(export_run(finished_run(tmp_path, tiny_model())[0], "gguf"))
    assert "larger than the free memory" in checks and "checked: Q8_0 in Transformers" in checks


def test_what_cannot_be_written_is_refused_before_training(tiny_model, monkeypatch, capsys):
    hide_programs(monkeypatch, "llama-quantize", "ollama")
    monkeypatch.setattr(llama_cpp, "find_converter", lambda: None)
    refuse(tiny_model())
    refuse(tiny_model("gpt2"), formats=["merged"])
    with pytest.raises(InputError, match="(?s)export.formats.*gpt2.*merged.*ollama is not on PATH"):
        refuse(tiny_model("gpt2"), formats=["ollama"])
    with pytest.raises(InputError, match="dynamic rope"):
        refuse(tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    with pytest.raises(InputError, match="llama-quantize.*export.gguf_type"):
        refuse(tiny_model(), gguf_type="Q4_K_M")
    refuse(tiny_model("mistral"))
    assert "sliding window of 4 " in capsys.readouterr().err


def test_a_taken_folder_is_refused_before_training_with_a_remedy_for_the_config(tiny_run, tmp_path):
    config = tiny_run({"export.formats": ["gguf"]})
    (tmp_path / "run/gguf").mkdir(parents=True)
    (tmp_path / "run/gguf/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"^export\.formats: .*notes\.txt") as refusal:
        refuse_unexportable(config, find_base(config.model))
    assert "--out" not in str(refusal.value)


def written(folder, gguf_type="F16"):
    """The folder's model as a GGUF file beside it."""
    file = folder.with_suffix(".gguf")
    server_tokenizer = LlamaCppTokenizer(AutoTokenizer.from_pretrained(folder), False, False)
    write.write_gguf(folder, server_tokenizer, [2], gguf_type, file)
    return file


@pytest.mark.parametrize("layout", ["sharded", "unused tensors", "no prefix", "head alone"])
def test_the_file_does_not_depend_on_how_the_weights_are_stored(tmp_path, layout):
    plain = save_family(tmp_path / "plain", "qwen3")
    other = shutil.copytree(plain, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(plain / "model.safetensors")
    if layout == "sharded":
        AutoModelForCausalLM.from_pretrained(plain).save_pretrained(other, max_shard_size="50KB")
        assert len(list(other.glob("*.safetensors"))) > 2
    else:
        if layout == "unused tensors":
            names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.mlp.up_proj.weight"]
            weights |= {name: torch.ones(8) for name in [*names, "model.layers.2.embed_tokens.weight"]}
        elif layout == "no prefix":
            weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
        else:
            weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
        save_file(weights, other / "model.safetensors")
    assert written(other, "Q8_0").read_bytes() == written(plain, "Q8_0").read_bytes()


@pytest.mark.parametrize(
    ("family", "gguf_type"), [("llama3", "Q4_0"), ("stretched", "F16"), ("qwen2", "Q8_0")]
)
def test_reading_back_holds_no_weights_and_equals_the_library(tmp_path, family, gguf_type):
    file = written(save_family(tmp_path / "base", family), gguf_type)
    model = read_back(file)
    assert relative_error(logits(model), logits(read_model(file, torch.float32))) < 1e-5
    assert all(isinstance(weight, LazyTensor) for weight in model.parameters())


def test_without_llama_cpp_a_broken_file_still_fails(tmp_path, monkeypatch):
    hide_programs(monkeypatch, "llama-server")
    run, _ = finished_run(tmp_path / "run", save_family(tmp_path / "base", "stretched"))
    monkeypatch.setattr(gguf.GGUFWriter, "add_rope_scaling_type", lambda *_: None)
    with pytest.raises(LooptrainError, match="in Transformers differs"):
        export_run(run, "gguf", gguf_type="F16")


@needs("llama-server")
def test_llama_cpp_samples_with_the_settings_of_the_base(tmp_path):
    base = save_family(tmp_path / "base", "qwen3")
    settings = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125}
    (base / "generation_config.json").write_text(json.dumps(settings | {"repetition_penalty": 1.25}))
    with serving(written(base), 64) as url:
        used = request(f"{url}/completion", {"prompt": "a", "n_predict": 1, "logit_bias": [["a", 100]]})[
            "generation_settings"
        ]
    assert {name: used[name] for name in settings} == settings
    assert used["repeat_penalty"] == 1.25


@needs("llama-server")
def test_an_added_run_of_spaces_is_printed_as_spaces(tmp_path):
    base = save_family(tmp_path / "base", "tinyllama")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([AddedToken("▁▁▁", normalized=False)])  # as Gemma has them
    tokenizer.save_pretrained(base)
    with serving(written(base), 64) as url:
        assert request(f"{url}/detokenize", {"tokens": [len(tokenizer) - 1]})["content"] == "   "


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_a_pre_tokenizer_is_recognized(name):
    assert vocabulary.vocabulary_kind(byte_level_tokenizer(name)) == ("gpt2", name)
