"""Fused experts: adapted, stored in 4 bits, left out with a warning, and their balancing loss."""

import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import looptrain
from looptrain import cli
from looptrain.batching.collators import collate
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.kernels import four_bit
from looptrain.kernels.fused import FUSED_EXPERTS
from looptrain.model import lora_targets
from looptrain.model.base import find_base
from looptrain.model.load import load_model
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.model.quantization import keep_trainable_layout
from tests.model.test_fast_paths import CPU, assert_equals_stock, build
from tests.reference import branching_examples, mean_loss
from tests.runs import LORA, curve, estimated_weights, final_weights, launch_jobs, planned
from tests.tiny import make_model

pytestmark = pytest.mark.skipif(
    bool(missing_library("", "peft", PEFT_FOR_EXPERTS)), reason="needs a newer PEFT"
)
BOTH = ["all-linear", "experts"]
WITH_EXPERTS = LORA | {"train.learning_rate": 1e-2}
WITHOUT_EXPERTS = LORA | {"lora.targets": "all-linear"}


def stock_in_four_bits(folder):
    """Transformers' 4-bit model, with each experts' weight rounded by bitsandbytes."""
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=options)
    keep_trainable_layout(model)
    for weight in model.parameters():
        if weight.ndim == 3:
            weight.data = dequantize_4bit(
                *quantize_4bit(weight.data.flatten(), quant_type="nf4", compress_statistics=True)
            ).view(weight.shape)
    return model


@pytest.mark.parametrize(
    ("architecture", "checkpointed"), [("qwen3_moe", 0), ("gpt_oss", 2), ("qwen3_next", 0), ("mixtral", 2)]
)
def test_adapted_experts_equal_pefts(architecture, checkpointed):
    policy = build(architecture, {"targets": BOTH})
    assert_equals_stock(policy, branching_examples(), "tree", checkpointed=checkpointed)
    assert FUSED_EXPERTS in policy.paths


def test_the_base_is_reached_with_the_adapter_off():
    policy, batch = build("qwen3_moe", {"targets": BOTH}), collate(branching_examples(), "tree")
    policy.use_paths(policy.possible_paths())
    with torch.no_grad(), policy.model.disable_adapter():
        torch.testing.assert_close(policy.log_probs(batch), build("qwen3_moe").log_probs(batch))


@pytest.mark.parametrize(("architecture", "quantization"), [("qwen3_moe", "none"), ("gpt_oss", "nf4")])
def test_experts_learn_and_load_in_stock_peft(tiny_run, tiny_model, capsys, architecture, quantization):
    base = tiny_model(architecture)
    config = tiny_run(WITH_EXPERTS, {"model.name": str(base), "model.quantization": quantization})
    result = looptrain.train(config)
    assert "leaves them out" not in capsys.readouterr().err and result.summary["fallbacks"] == {}
    learnt = [
        each for name, each in final_weights(result.output_dir).items() if "experts" in name and "_B" in name
    ]
    assert len(learnt) == 4 and all(each.any() for each in learnt)
    stock = (stock_in_four_bits if quantization == "nf4" else AutoModelForCausalLM.from_pretrained)(base)
    loss = mean_loss(PeftModel.from_pretrained(stock, result.final), planned(config)[1])
    assert loss == pytest.approx(curve(result.output_dir, "eval/loss")[-1], rel=1e-5)


def test_four_bit_experts_are_never_kept_unpacked(tiny_model, monkeypatch):
    monkeypatch.setattr(four_bit, "_SLICE_VALUES", 2 * 64 * 64)
    settings = ModelConfig(name=str(tiny_model("qwen3_moe")), quantization="nf4")
    model = load_model(find_base(settings), settings, "sdpa", torch.float32, CPU)
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    assert [packed.nbytes for packed, _ in weight.slices] == [weight.numel() // 4] * 2
    policy = Policy(add_adapter(model, LoraConfig(rank=4, targets=BOTH), []), torch.float32, CPU)
    assert_equals_stock(policy, branching_examples(), "tree")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape), lambda _: None):
        policy.cross_entropy(collate(branching_examples(), "tree"))
    assert kept and weight.shape not in kept


def test_all_linear_leaves_the_experts_out_and_says_how_much(tiny_run, tiny_model, capsys):
    """Qwen3-Next's shared expert has layers named as the fused experts' are, which PEFT takes for those."""
    base = tiny_model("qwen3_next")
    result = looptrain.train(tiny_run(WITHOUT_EXPERTS, {"model.name": str(base), "train.max_steps": 1}))
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), result.final)
    assert not any(".experts." in name and "lora" in name for name, _ in stock.named_parameters())
    share = 2 * 4 * 3 * 64 * 32 / stock.num_parameters()
    assert f"the experts hold {share:.0%} of this model's weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("llama", {"lora.targets": BOTH}, "llama has no experts"),
        ("qwen3_moe", {"lora.dropout": 0.1}, 'lora.dropout: PEFT lacks it.*lora.targets = "all-linear"'),
        ("qwen3_moe", {"lora.dora": True}, 'lora.dora: PEFT lacks it.*lora.targets = "all-linear"'),
        ("qwen3_moe", {"lora.targets": ["up_proj"]}, "no 'up_proj'. It has: embed_tokens, experts, "),
        ("llama", {"lora.targets": "all-linear", "train.router_loss_weight": 0.1}, "has no balancing loss"),
    ],
)
def test_what_cannot_be_had_is_refused(tiny_run, tiny_model, architecture, changes, message):
    with pytest.raises(looptrain.InputError, match=message):
        looptrain.train(tiny_run(WITH_EXPERTS, {"model.name": str(tiny_model(architecture))}, changes))


def test_an_old_peft_stops_a_bare_lora_table_until_the_experts_are_left_out(
    tiny_run, tiny_model, monkeypatch
):
    monkeypatch.setattr(lora_targets, "PEFT_FOR_EXPERTS", "99")
    mixture = {"model.name": str(tiny_model("qwen3_moe")), "train.max_steps": 1}
    with pytest.raises(looptrain.InputError, match='needs peft 99.*lora.targets = "all-linear"'):
        looptrain.train(tiny_run(LORA, mixture))
    first = looptrain.train(tiny_run(WITHOUT_EXPERTS, mixture, {"lora.dora": True}))
    # A run that starts from that checkpoint has its adapter, so the default asks for no experts there.
    start = {"train.init_from": str(first.output_dir / "checkpoints/step-1"), "lora.dora": True}
    second = looptrain.train(tiny_run(LORA, mixture, start, name="second"))
    assert final_weights(second.output_dir).keys() == final_weights(first.output_dir).keys()


def test_the_router_loss_adds_the_gradient_of_the_models_own(tiny_run, tiny_model):
    one_step = {"model.name": str(tiny_model("qwen3_moe")), "train.max_steps": 1, "train.packing": "padded"}
    config = tiny_run(one_step, {"train.router_loss_weight": 30.0})
    result = looptrain.train(config)
    model, batch = (
        AutoModelForCausalLM.from_pretrained(config.model.name),
        collate(planned(config)[0][0], "padded"),
    )
    output = model(**batch.inputs, output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1)[batch.predictors], batch.target_ids)
    (loss + 30 * output.aux_loss).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert curve(result.output_dir, "train/grad_norm") == pytest.approx([norm.item()], rel=1e-4)
    assert curve(result.output_dir) == pytest.approx([loss.item()], rel=1e-5)


def test_the_estimate_counts_experts_as_they_are_stored(tiny_run, tiny_model, capsys):
    base = tiny_model("qwen3_moe", num_experts=64, num_hidden_layers=8)
    configs = {
        kind: tiny_run(LORA, {"model.name": str(base), "model.quantization": kind})
        for kind in ("none", "nf4", "int8")
    }
    needed = {kind: estimated_weights(each) for kind, each in configs.items()}
    expert_bytes = 4 * 8 * 64 * 3 * 64 * 32
    assert 0.6 < (needed["none"] - needed["nf4"]) / expert_bytes < 0.9
    assert (needed["none"] - needed["int8"]) / expert_bytes < 0.05
    looptrain.train(
        tiny_run(
            LORA,
            {"model.name": str(tiny_model("qwen3_moe")), "model.quantization": "int8", "train.max_steps": 1},
        )
    )
    assert "int8 does not quantize the experts" in capsys.readouterr().err


def test_inits_config_reaches_the_experts(tiny_model, sums_file, tmp_path):
    out = tmp_path / "x.toml"
    assert cli.main(["init", str(sums_file), "--model", str(tiny_model("gpt_oss")), "--out", str(out)]) == 0
    assert lora_targets.target_names(make_model("gpt_oss"), looptrain.load_config(out).lora) == BOTH


def test_a_run_of_the_first_release_resumes_on_unquantized_experts(tiny_run, tiny_model, monkeypatch):
    changes = LORA | {"model.name": str(tiny_model("qwen3_moe")), "model.quantization": "nf4"}
    changes |= {"checkpoint.every": 2, "checkpoint.keep": 9}
    with monkeypatch.context() as released:
        released.setattr("looptrain.model.load.FOUR_BIT", ())
        whole = looptrain.train(tiny_run(changes))
    losses = curve(whole.output_dir)
    shutil.rmtree(whole.final)
    for step in 4, 5:
        shutil.rmtree(whole.output_dir / "checkpoints" / f"step-{step}")
    resumed = looptrain.train(tiny_run(changes))
    assert "experts" not in resumed.summary["choices"] and curve(resumed.output_dir) == losses


def test_packed_experts_can_be_trained_in_full(tiny_run, tiny_model):
    changes = {"model.name": str(tiny_model("qwen3_moe")), "model.quantization": "nf4", "train.max_steps": 2}
    result = looptrain.train(
        tiny_run(LORA, changes, {"lora.train_modules": ["mlp"], "export.formats": ["merged"]})
    )
    assert sum(weight.ndim == 3 for weight in final_weights(result.output_dir).values()) == 4


def test_loading_reserves_no_memory_for_unpacked_experts(tiny_model, monkeypatch):
    reserved = []
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: reserved.append(1))
    for architecture, count in ("qwen3_moe", 0), ("llama", 1):
        settings = ModelConfig(name=str(tiny_model(architecture)), quantization="nf4")
        load_model(find_base(settings), settings, "sdpa", torch.float32, CPU)
        assert len(reserved) == count


def test_packed_experts_train_alike_on_two_ranks(tiny_run, tiny_model, tmp_path):
    changes = WITH_EXPERTS | {"model.name": str(tiny_model("qwen3_moe")), "model.quantization": "nf4"}
    done = launch_jobs(2, [tiny_run(changes, name="two")], tmp_path)
    assert done.returncode == 0, done.stderr
    assert curve(tmp_path / "two") == pytest.approx(
        curve(looptrain.train(tiny_run(changes)).output_dir), rel=1e-4
    )
