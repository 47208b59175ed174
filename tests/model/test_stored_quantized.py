"""Bases that are stored in a format whose kernels have no backward pass."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AutoHfQuantizer

import looptrain
from looptrain.config.schema import ModelConfig
from looptrain.model.base import find_base
from looptrain.model.quantization import dequantizing_options, refuse_untrainable
from tests.reference import mean_loss, naive_training
from tests.runs import curve, planned
from tests.tiny import save_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPONENT = -5


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """A gpt-oss whose experts are in MXFP4, and the same model with them unpacked by hand."""
    packed, plain = (save_model(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss") for _ in range(2))
    weights, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    stored = dict(weights)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 + EXPONENT, dtype=torch.uint8)
        weights[name] = (FP4[codes] * 2.0**EXPONENT).flatten(2).mT.contiguous()
    for folder, tensors in (packed, stored), (plain, weights):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return packed, plain


@pytest.mark.oldest
def test_mxfp4_is_unpacked_on_any_device_and_trains_as_the_plain_model(bases, tiny_run):
    packed, plain = bases
    settings = ModelConfig(name=str(packed))
    assert dequantizing_options(find_base(settings).config, settings)["quantization_config"].dequantize
    config = tiny_run({"model.name": str(packed), "train.max_steps": 1, "train.warmup": 0})
    result = looptrain.train(config)
    ((loss, norm),) = naive_training(AutoModelForCausalLM.from_pretrained(plain), planned(config)[0], 1e-3)
    assert curve(result.output_dir) == pytest.approx([loss], rel=1e-4)
    assert curve(result.output_dir, "train/grad_norm") == pytest.approx([norm], rel=1e-4)
    assert (
        AutoModelForCausalLM.from_pretrained(result.final).config.to_dict().get("quantization_config") is None
    )


def test_mxfp4_experts_go_to_nf4_and_merge_as_they_were_trained(bases, tiny_run):
    changes = {
        "model.name": str(bases[0]),
        "lora.rank": 4,
        "lora.targets": "all-linear",
        "export.formats": ["merged"],
    }
    with pytest.raises(looptrain.InputError, match=r"stored in mxfp4.*to int8\. Remove model\.quantization"):
        looptrain.train(tiny_run(changes, {"model.quantization": "int8"}))
    config = tiny_run(changes, {"model.quantization": "nf4"})
    result, held_out = looptrain.train(config), planned(config)[1]
    assert result.summary["choices"]["experts"]["value"] == "nf4"
    before, after = curve(result.output_dir, "eval/loss")
    unrounded = mean_loss(AutoModelForCausalLM.from_pretrained(bases[1]), held_out)
    assert 1e-5 < abs(before / unrounded - 1) < 0.02
    merged = AutoModelForCausalLM.from_pretrained(result.output_dir / "merged", dtype=torch.float32)
    assert mean_loss(merged, held_out) == pytest.approx(after, rel=2e-4)


def test_a_quantizer_that_is_not_trainable_is_refused():
    model = SimpleNamespace(hf_quantizer=AutoHfQuantizer.from_config({"quant_method": "fbgemm_fp8"}))
    with pytest.raises(looptrain.InputError, match="m is stored in fbgemm_fp8.*unquantized model"):
        refuse_untrainable(model, "m")
