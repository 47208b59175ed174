"""A base or an adapter that cannot be trained is refused before training, with a remedy."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, MambaConfig

import looptrain
from looptrain import cli
from looptrain.config.schema import ModelConfig
from looptrain.model.base import find_base
from looptrain.model.load import usable_attention
from looptrain.rollouts.generate import generate
from looptrain.rollouts.sampling import GREEDY, Request
from looptrain.runtime.device import Choice, choose, detect
from tests.runs import LORA, curve
from tests.tiny import make_model, make_tokenizer, sums, write_jsonl


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "base")


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def assert_refused(config, message):
    with pytest.raises(looptrain.InputError, match=message):
        looptrain.train(config)
    assert curve(config.train.output_dir) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            "stored in gptq.*Name the unquantized",
        ),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "stored in MLX.*Name the unquantized"),
        (
            {"vocab_size": 300},
            r"\[272, 64\] in the file, and \[300, 64\] by the config\. Correct config\.json",
        ),
        ({"hidden_size": "wide"}, "config.json of .* is not valid"),
    ],
    ids=["gptq", "mlx", "vocab_size", "not a number"],
)
def test_a_config_that_does_not_fit(tiny_run, base, keys, message):
    edit(base / "config.json", **keys)
    assert_refused(tiny_run(LORA, {"model.name": str(base)}), message)


@pytest.mark.parametrize("kept", [0, 20, 100_000])
def test_a_weights_file_that_is_cut_short(tiny_run, base, kept):
    file = base / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert_refused(tiny_run({"model.name": str(base)}), "did not load.*fetch it again")


def test_a_base_saved_in_4_bits_needs_an_adapter(tiny_run, base, tmp_path):
    four_bit = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    four_bit.save_pretrained(base)
    assert_refused(tiny_run({"model.name": str(base)}), r"stored quantized.*Add a \[lora\] table")
    assert looptrain.train(tiny_run(LORA, {"model.name": str(base)}, name="lora")).status == "finished"


def test_a_model_that_sees_later_tokens(tiny_run, tiny_model):
    base = tiny_model("gemma3_text", use_bidirectional_attention=True)
    assert_refused(tiny_run({"model.name": str(base)}), "a token sees the tokens after it")


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base(tiny_run, tmp_path, start):
    config = peft.LoraConfig(r=4, init_lora_weights=start, target_modules=["q_proj"])
    peft.get_peft_model(make_model(), config).save_pretrained(tmp_path / "adapter")
    assert_refused(
        tiny_run({"lora.adapter": str(tmp_path / "adapter")}), f"started by {start}.*merge_and_unload"
    )


# The oldest PEFT does not refuse Nemotron-H's.
@pytest.mark.parametrize("architecture", [pytest.param("falcon_h1", marks=pytest.mark.oldest), "nemotron_h"])
def test_a_layer_that_peft_refuses_is_left_out_or_named(tiny_run, tiny_model, architecture):
    base = LORA | {"model.name": str(tiny_model(architecture)), "train.max_steps": 1}
    assert_refused(tiny_run(base, {"lora.targets": ["out_proj"]}), "PEFT does not adapt out_proj")
    choices = looptrain.train(tiny_run(base)).summary["choices"]
    assert [choices[key]["value"] for key in ("packing", "layers_without_adapter")] == ["tree", "out_proj"]


def test_an_adapter_that_the_model_bypasses_is_named(tiny_run, tmp_path, capsys):
    """Mamba multiplies by `dt_proj.weight` itself, and never calls that layer."""
    config = MambaConfig(vocab_size=272, hidden_size=16, num_hidden_layers=2, state_size=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    looptrain.train(tiny_run(LORA, {"model.name": str(tmp_path / "base"), "train.max_steps": 1}))
    assert "4 trainable tensors get no gradient, and stay unchanged: dt_proj." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1, "min_p": 0.15},) * 2,
        ({"temperature": 0.7, "repetition_penalty": 1.1}, {"temperature": None, "repetition_penalty": 1.1}),
    ],
    ids=["sampling", "a temperature without sampling"],
)
def test_generation_settings_are_kept(tiny_run, base, own, kept):
    edit(base / "generation_config.json", _from_model_config=False, **own)
    result = looptrain.train(tiny_run(LORA, {"model.name": str(base), "train.max_steps": 1}))
    saved = GenerationConfig.from_pretrained(result.final)
    assert {key: getattr(saved, key) for key in kept} == kept


@pytest.mark.parametrize("listed", [[], ["<no>"]])
def test_a_continued_adapter_brings_its_tokens(tiny_run, tiny_model, tmp_path, listed):
    rows = [row | {"completion": "<yes><no>" + row["completion"]} for row in sums(23)]
    common = {
        "model.name": str(tiny_model(vocab_size=259)),
        "train.max_steps": 1,
        "data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)),
    }
    first = looptrain.train(tiny_run(LORA, common, {"model.added_tokens": ["<yes>", "<no>"]}, name="first"))
    second = looptrain.train(
        tiny_run(common, {"lora.adapter": str(first.final), "model.added_tokens": listed})
    )
    assert curve(second.output_dir, "eval/loss")[0] == pytest.approx(curve(first.output_dir, "eval/loss")[-1])
    assert cli.main(["chat", str(second.output_dir), "--prompt", "Hi", "--max-new-tokens", "2"]) == 0


@pytest.mark.parametrize(
    ("architecture", "changes", "attention"),
    [
        ("llama", {}, "flash_attention_2"),
        ("gpt_oss", {}, "eager"),
        ("gemma4", {"global_head_dim": 512}, "sdpa"),
        ("gemma4", {"use_bidirectional_attention": "vision"}, "sdpa"),
    ],
)
def test_flash_attn_is_passed_over_where_it_lacks_something(tiny_model, architecture, changes, attention):
    settings = ModelConfig(name=str(tiny_model(architecture, **changes)))
    placement = replace(choose(detect()), attention=Choice("flash_attention_2", "it is installed"))
    assert usable_attention(find_base(settings), settings, placement).value == attention


def test_the_bases_generation_settings_do_not_change_greedy_answers():
    model = peft.get_peft_model(
        make_model(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    )
    tokens = [5, 6, 7]
    for _ in range(12):
        tokens.append(int(model(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
    own = GenerationConfig(num_beams=3, repetition_penalty=2.0, suppress_tokens=[tokens[3]])
    model.get_base_model().generation_config = own
    assert (
        generate(model, [Request(tokens[:3], 12)], [], GREEDY)[0].tokens == tokens[3:]
        and model.generation_config is own
    )
