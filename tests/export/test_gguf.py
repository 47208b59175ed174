import os
import shutil

import gguf
import pytest
import torch
from transformers import AutoTokenizer

from looptrain.config.load import build_config
from looptrain.errors import InputError, LooptrainError
from looptrain.export.formats import export_run, refuse_unexportable
from looptrain.export.gguf import support, vocabulary, write
from looptrain.export.gguf.llama_cpp import serving
from looptrain.export.programs import request
from looptrain.model.base import find_base
from tests.export.runs import FAMILIES, checks_of, finished_run, logits, needs, needs_gguf, save_family
from tests.reference import relative_error

pytestmark = needs_gguf

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1234 plus 56?"},
    {"role": "assistant", "content": "It is 1290!"},
    {"role": "user", "content": "It's  naïve: 日本 🙂"},
]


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
    folder, trained = finished_run(tmp_path / "run", save_family(tmp_path / "base", family))
    out = export_run(folder, "gguf", gguf_type="F16")
    assert "the trained tokens for 4 of 4 texts" in checks_of(out)
    tokenizer = AutoTokenizer.from_pretrained(folder.final)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with serving(out / "model.gguf", 256) as url:
        prompt = request(f"{url}/apply-template", {"messages": CHAT})["prompt"]
        assert request(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"] == ids
        options = {"n_predict": 1, "n_probs": 20, "logit_bias": [["a", 100]]}
        (position,) = request(f"{url}/completion", {"prompt": prompt} | options)["completion_probabilities"]
    expected = logits(trained, torch.tensor([ids]))[0, -1].log_softmax(-1)
    assert max(abs(top["logprob"] - expected[top["id"]]) for top in position["top_logprobs"]) < 0.02


@needs("llama-server", "llama-quantize")
@pytest.mark.parametrize(("gguf_type", "stored"), [("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"), ("Q4_K_M", "Q4_K")])
def test_quantized_types(tmp_path, gguf_type, stored):
    base = save_family(tmp_path / "base", "llama3", hidden_size=256, initializer_range=0.05)
    folder, trained = finished_run(tmp_path / "run", base)
    out = export_run(folder, "gguf", gguf_type=gguf_type)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(out / "model.gguf").tensors}
    assert tensors["blk.0.attn_q.weight"].tensor_type.name == stored
    up = tensors["blk.0.ffn_up.weight"]
    written = torch.tensor(gguf.dequantize(up.data, up.tensor_type))
    merged = trained.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert relative_error(written, merged) < (
        0.01 if stored == "Q8_0" else 0.1
    )  # without the adapter, about 0.2
    assert f"checked: {gguf_type} in llama.cpp" in checks_of(out)
    assert sorted(os.listdir(out)) == ["looptrain-export.json", "model.gguf"]


@needs("llama-server")
def test_an_added_token_is_one_token_and_every_stop_token_stops(tmp_path, tiny_model):
    stops = ["<over>", "<|im_end|>"]
    folder, _ = finished_run(
        tmp_path, tiny_model(vocab_size=259), model={"added_tokens": ["<over>"]}, stops=stops
    )
    with serving(export_run(folder, "gguf") / "model.gguf", 64) as url:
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
    folder, _ = finished_run(tmp_path / "run", save_family(tmp_path / "base", "llama3"))
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(LooptrainError, match=message):
        export_run(folder, "gguf", gguf_type="F16")
    assert not (folder.path / "gguf").exists()


def test_without_llama_cpp_transformers_checks_the_weights(tmp_path, monkeypatch, capsys):
    hide_programs(monkeypatch, "llama-server")
    folder, _ = finished_run(tmp_path / "run", save_family(tmp_path / "base", "llama3"))
    assert "checked: Q8_0 in Transformers" in checks_of(export_run(folder, "gguf"))
    assert "not checked: the file and its tokenization in llama.cpp" in capsys.readouterr().err


def test_what_cannot_be_written_is_refused_before_training(tiny_model, monkeypatch, capsys):
    hide_programs(monkeypatch, "llama-quantize")
    monkeypatch.setattr(support, "find_converter", lambda: None)
    refuse(tiny_model())
    refuse(tiny_model("gpt2"), formats=["merged"])
    with pytest.raises(InputError, match="export.formats.*gpt2.*merged"):
        refuse(tiny_model("gpt2"), formats=["ollama"])
    with pytest.raises(InputError, match="dynamic rope"):
        refuse(tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    with pytest.raises(InputError, match="Q4_K_M needs llama.cpp's llama-quantize"):
        refuse(tiny_model(), gguf_type="Q4_K_M")
    refuse(tiny_model("mistral"))
    assert "sliding window of 4 " in capsys.readouterr().err


# It takes the converter's arguments, and writes the one Granite whose arithmetic is a Llama's.
STAND_IN = """
import argparse, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("model", nargs="?")
parser.add_argument("--outfile", type=pathlib.Path)
parser.add_argument("--outtype", choices=["f16", "q8_0"])
parser.add_argument("--print-supported-models", action="store_true")
args = parser.parse_args()
if args.print_supported_models:
    print("  - GraniteForCausalLM")
else:
    from transformers import AutoTokenizer, LlamaForCausalLM
    from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
    from looptrain.export.gguf.write import write_llama_like
    server_tokenizer = LlamaCppTokenizer(AutoTokenizer.from_pretrained(args.model), False, False)
    model = LlamaForCausalLM.from_pretrained(args.model)
    model.config.model_type = "llama"
    write_llama_like(model, server_tokenizer, [2], args.outtype.upper(), args.outfile)
"""


@needs("llama-server", "llama-quantize")
def test_other_architectures_go_through_a_converter_on_path(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "convert_hf_to_gguf.py").write_text(STAND_IN)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(InputError, match="gpt2"):
        refuse(tiny_model("gpt2"))
    folder, _ = finished_run(
        tmp_path / "run", tiny_model("granite", logits_scaling=1.0, attention_multiplier=0.25)
    )
    out = export_run(folder, "gguf", gguf_type="Q4_0")
    assert "checked: Q4_0 in llama.cpp" in checks_of(out)
    assert sorted(os.listdir(out)) == ["looptrain-export.json", "model.gguf"]
