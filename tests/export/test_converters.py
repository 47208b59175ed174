"""Models beyond those that looptrain writes, through the real Ollama and llama.cpp."""

import json
import os
import shutil

import gguf
import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

from looptrain.errors import InputError, LooptrainError
from looptrain.export.converters import miniature
from looptrain.export.formats import export_run
from looptrain.export.gguf.llama_cpp import find_converter
from looptrain.export.ollama import importer
from looptrain.export.programs import request
from looptrain.model.base import Base
from tests import tiny
from tests.export.runs import (
    byte_level_tokenizer,
    checks_of,
    finished_run,
    logits,
    needs,
    needs_gguf,
    sentencepiece_tokenizer,
)
from tests.export.test_gguf import assert_llama_cpp_follows, hide_programs, refuse

pytestmark = needs_gguf

CHAT = [{"role": "user", "content": "What is 1234 plus 56?"}]
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}  # far from any default
# Ollama differs from Transformers in a window of a few tokens, and takes Gemma's scale from the head's size.
_GEMMA = {"sliding_window": 256, "query_pre_attn_scalar": 16}
MODELS = {
    "lfm2": ("llama-bpe", _ROPE),
    "qwen3_5": ("qwen35", {"linear_value_head_dim": 8}),
    "gemma3": ("llama-bpe", _GEMMA | {"layer_types": ["sliding_attention"] * 2}),
    "mistral3": ("tekken", _ROPE | {"sliding_window": None}),
    "qwen3_moe": ("qwen2", {"norm_topk_prob": True}),
}


def save_base(folder, architecture, **more):
    splitter, changes = MODELS[architecture]
    tiny.make_model(architecture, **{"vocab_size": 384} | changes | more).save_pretrained(folder)
    byte_level_tokenizer(splitter).save_pretrained(folder)
    return folder


@pytest.fixture
def no_converter(monkeypatch):
    folders = [
        folder for folder in os.get_exec_path() if not os.path.isfile(f"{folder}/convert_hf_to_gguf.py")
    ]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


@pytest.mark.usefixtures("no_converter")
def test_ollama_alone_serves_what_was_trained(tmp_path, ollama, monkeypatch, capsys):
    hide_programs(monkeypatch, "llama-server", "llama-quantize")
    run, trained = finished_run(tmp_path / "run", save_base(tmp_path / "base", "qwen3_5"))
    out = export_run(run, "ollama", gguf_type="F16", ollama_name="hybrid")
    assert sorted(os.listdir(out)) == [
        "Modelfile",
        "README.md",
        "looptrain-export.json",
        "model.gguf",
        "prompting.json",
    ]
    assert "checked: F16 in Ollama differs" in checks_of(out)
    assert "text decoder alone" in capsys.readouterr().err

    tokenizer = AutoTokenizer.from_pretrained(run.final)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = logits(trained, torch.tensor([ids]))[0, -1].log_softmax(-1)
    letters = {text: expected[token] for text, token in tokenizer.get_vocab().items() if text.isascii()}
    body = {"model": "hybrid", "messages": CHAT, "stream": False, "logprobs": True, "top_logprobs": 20}
    reply = request(f"{ollama}/api/chat", body | {"options": {"num_predict": 8, "temperature": 0}})
    assert reply["prompt_eval_count"] == len(ids)
    tops = [top for top in reply["logprobs"][0]["top_logprobs"] if top["token"] in letters]
    assert len(tops) > 3
    assert max(abs(top["logprob"] - letters[top["token"]]) for top in tops) < 0.02


@needs("ollama", "llama-server")
@pytest.mark.usefixtures("no_converter")
def test_a_file_from_ollama_that_runs_in_llama_cpp_is_the_gguf_export(tmp_path):
    run, trained = finished_run(tmp_path / "run", save_base(tmp_path / "base", "lfm2"))
    settings = run.final / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_sample": True, "top_k": 7}))
    file = export_run(run, "gguf", gguf_type="F16") / "model.gguf"
    assert_llama_cpp_follows(file, run, trained, CHAT)
    assert gguf.GGUFReader(file).fields["general.sampling.top_k"].contents() == 7


@needs("llama-server")
def test_a_multimodal_model_with_one_of_our_decoders_needs_no_other_program(tmp_path, monkeypatch):
    hide_programs(monkeypatch, "ollama")
    run, trained = finished_run(tmp_path / "run", save_base(tmp_path / "base", "mistral3"))
    assert_llama_cpp_follows(export_run(run, "gguf", gguf_type="F16") / "model.gguf", run, trained, CHAT)


@needs("ollama", "llama-server")
@pytest.mark.usefixtures("no_converter")
def test_a_trial_refuses_before_training_what_would_fail_after_it(tmp_path, tiny_model, capsys):
    base = save_base(tmp_path / "base", "gemma3")
    refuse(base, formats=["ollama"])
    assert "on a miniature" in capsys.readouterr().err
    refuse(base, formats=["ollama"])
    assert "on a miniature" not in capsys.readouterr().err
    with pytest.raises(InputError, match="(?s)not on PATH.*miniature.*llama.cpp did not load"):
        refuse(base, formats=["gguf"])
    with pytest.raises(InputError, match="Ollama's importer: it does not know this architecture"):
        refuse(tiny_model("gpt2"), formats=["ollama"])
    with pytest.raises(InputError, match="miniature.*nats a token"):  # a setting that Ollama ignores
        refuse(
            save_base(tmp_path / "scaled", "gemma3", query_pre_attn_scalar=1),
            formats=["ollama"],
            gguf_type="F16",
        )


@needs("ollama")
@pytest.mark.usefixtures("no_converter")
def test_where_ollama_has_a_template_of_its_own_the_model_must_have_the_same(tmp_path):
    tiny.make_model(
        "gemma4", sliding_window=256, vocab_size=384, vocab_size_per_layer_input=384
    ).save_pretrained(tmp_path)
    tokenizer = sentencepiece_tokenizer(tiny.TEMPLATE, False)
    backend = tokenizer.backend_tokenizer  # as Gemma's, it adds no space at the start
    backend.pre_tokenizer, backend.normalizer = None, normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Ollama always builds this architecture's prompt as '<bos>"):
        refuse(tmp_path, formats=["ollama"])
    template = "{{ bos_token }}<|turn>user\n{{ messages[0].content }}<turn|>\n{{ '<|turn>model\n' }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    refuse(tmp_path, formats=["ollama"])


@needs("ollama")
@pytest.mark.usefixtures("no_converter")
def test_an_import_that_goes_wrong_fails_with_no_server_running_and_loses_nothing(tmp_path, monkeypatch):
    run, _ = finished_run(tmp_path / "run", save_base(tmp_path / "base", "lfm2"))
    out = export_run(run, "ollama", gguf_type="F16")
    before = sorted(run.path.rglob("*")), (out / "model.gguf").read_bytes()
    right = importer._importable_config
    wrong = {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e6}}
    monkeypatch.setattr(importer, "_importable_config", lambda merged: right(merged) | wrong)
    with pytest.raises(LooptrainError, match="(?s)the run is as it was.*Ollama's importer: .*nats a token"):
        export_run(run, "ollama", gguf_type="F16")
    assert (sorted(run.path.rglob("*")), (out / "model.gguf").read_bytes()) == before


@needs("ollama", "llama-server")
def test_a_converter_that_fails_gives_way_to_ollama(tmp_path, monkeypatch):
    script = 'import sys\nprint("Lfm2ForCausalLM")\nif "--outfile" in sys.argv: sys.exit("No such tokenizer")'
    (tmp_path / "convert_hf_to_gguf.py").write_text(script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    run, _ = finished_run(tmp_path / "run", save_base(tmp_path / "base", "lfm2"))
    assert "checked: Q8_0 in llama.cpp" in checks_of(export_run(run, "gguf"))
    hide_programs(monkeypatch, "ollama")
    with pytest.raises(LooptrainError, match="(?s)llama.cpp's converter: .*No such tokenizer"):
        export_run(run, "gguf")


# It takes the converter's arguments, and writes the one Granite whose arithmetic is a Llama's.
STAND_IN = """
import argparse, pathlib, shutil
parser = argparse.ArgumentParser()
parser.add_argument("model", nargs="?", type=pathlib.Path)
parser.add_argument("--outfile")
parser.add_argument("--outtype", choices=["f16"])
parser.add_argument("--print-supported-models", action="store_true")
args = parser.parse_args()
if args.print_supported_models:
    print("  - GraniteForCausalLM")
else:
    assert (args.model / "tokenizer.model").exists()
    shutil.copy(pathlib.Path(__file__).with_name("prepared.gguf"), args.outfile)
"""


@needs("llama-server", "llama-quantize")
def test_what_a_converter_writes_is_quantized_and_checked(tmp_path, tiny_model, monkeypatch):
    llama, _ = finished_run(tmp_path / "llama", tiny_model())
    shutil.copy(export_run(llama, "gguf", gguf_type="F16") / "model.gguf", tmp_path / "prepared.gguf")
    (tmp_path / "convert_hf_to_gguf.py").write_text(STAND_IN)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(InputError, match="llama.cpp's converter: it does not know"):
        refuse(tiny_model("gpt2"))
    base = tiny.save_model(tmp_path / "base", "granite", logits_scaling=1.0, attention_multiplier=0.25)
    (base / "tokenizer.model").touch()
    run, _ = finished_run(tmp_path / "run", base)
    out = export_run(run, "gguf", gguf_type="Q4_0")
    assert "checked: Q4_0 in llama.cpp" in checks_of(out)
    assert sorted(os.listdir(out)) == ["README.md", "looptrain-export.json", "model.gguf", "prompting.json"]


@needs("llama-server")
@pytest.mark.skipif(not find_converter(), reason="needs llama.cpp's convert_hf_to_gguf.py on PATH")
def test_the_real_converter(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)  # the converter takes only those that it has met
    base = save_base(tmp_path / "base", "qwen3_moe", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(base)
    refuse(base)
    run, trained = finished_run(tmp_path / "run", base)
    assert_llama_cpp_follows(export_run(run, "gguf", gguf_type="F16") / "model.gguf", run, trained, CHAT)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "lfm2", "granitemoehybrid", "qwen3_5"])
def test_a_miniature_of_a_large_model_is_small_and_runs(architecture):
    config = tiny.make_model(architecture).config
    settings = config.to_dict()
    large = {
        "hidden_size": 8192,
        "intermediate_size": 32768,
        "num_attention_heads": 64,
        "mamba_n_heads": 1024,
    }
    text = settings.get("text_config", settings)
    text |= {key: value for key, value in large.items() if key in text}
    state = torch.get_rng_state()
    model = miniature(Base("nowhere", {}, type(config).from_dict(settings)))
    assert torch.equal(torch.get_rng_state(), state)
    assert model.num_parameters() < 5e6
    assert model.config.get_text_config().num_hidden_layers == 2
    assert logits(model).std() > 0.3
