"""Tiling and offloading on one process: the same update, and what each of them holds."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import looptrain
from looptrain.batching.collators import collate
from looptrain.cli import main
from looptrain.evaluation.measurement import measure_loss
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths, use_savings
from looptrain.runs.predictions import read_predictions, shortened
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import read_json, write_json
from tests.memory.same import QLORA, assert_same_run
from tests.methods.cases import EXACT
from tests.model.test_fast_paths import build, fast
from tests.reference import branching_examples, example, relative_error, summed_loss, take_gradient
from tests.runs import LORA, final_weights
from tests.tiny import ARCHITECTURES, SMOL, make_model, save_model, write_jsonl

LONG = [example([(7 * at + at // 9) % 250 + 3 for at in range(200)]), *branching_examples()]
SAVINGS = {
    "tiling": {"train.tiling": True},
    "inputs": {"train.offload": True, "train.tiling": False},
    "weights": {"train.offload_weights": True},
    "all": {"train.offload": True, "train.offload_weights": True},
}


def saving(policy, offload=True):
    choose_paths(policy, LONG[0], "auto", 512)
    policy.layers.checkpointed = len(policy.layers)
    use_savings(policy, True, offload, offload, LONG[0])
    return policy


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        pytest.param("llama", {}, marks=pytest.mark.oldest),
        ("llama", {"dora": True}),
        ("llama", {"targets": ["q_proj", "up_proj"], "train_modules": ["post_attention_layernorm"]}),
        ("llama", None),
        ("gpt2", {}),
        ("bloom", None),
        ("gemma3_text", {}),
        ("gemma4_text", None),
        ("qwen3_next", {"targets": "auto"}),
        ("gpt_oss", None),
        ("falcon_h1", {}),
    ],
    ids=str,
)
def test_the_gradient_is_the_models_own(architecture, lora):
    policy = build(architecture, lora)
    loss, gradient = summed_loss(policy.model, LONG), take_gradient(policy)
    found = fast(saving(policy), LONG, policy.packing)
    assert found[0] == pytest.approx(loss, rel=1e-5) and relative_error(found[1], gradient) < 1e-4
    assert policy.layers.tiles.is_on


def test_experts_whose_rows_are_not_tokens_stay_whole():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 16, "vocab_size": 272}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama4_text", **ARCHITECTURES["llama"], **sizes)
    )
    assert saving(Policy(model, torch.float32, torch.device("cpu"))).layers.tiles.is_on


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_each_saving_alone_and_all_together_give_the_same_run(deep_run, tmp_path, method):
    looptrain.train(plain := deep_run(method, tmp_path / "plain", QLORA))
    for name, changes in SAVINGS.items():
        result = looptrain.train(config := deep_run(method, tmp_path / name, QLORA, changes))
        assert_same_run(config, plain)
    choices = result.summary["choices"]
    assert [choices[key]["value"] for key in ("tiling", "offload", "offload_weights")] == [True] * 3


def offloading_changes_nothing(tiny_run, *changes):
    looptrain.train(plain := tiny_run(EXACT, *changes, name="plain"))
    result = looptrain.train(offloaded := tiny_run(EXACT, *changes, SAVINGS["all"], name="offloaded"))
    assert_same_run(offloaded, plain)
    return result


def test_a_quantized_layer_outside_the_decoder_layers(tiny_run, tiny_model):
    offloading_changes_nothing(tiny_run, QLORA, {"model.name": str(tiny_model("gemma4_text"))})


@pytest.mark.parametrize("rounded", [[], ["proj", "embed", "head"]], ids=["fp32", "mixed"])
def test_weights_are_not_rounded_to_the_type_in_config_json(tiny_run, tmp_path, rounded):
    folder, model = save_model(tmp_path / "base"), make_model()
    for name, weight in model.named_parameters():
        weight.data = weight.data.bfloat16() if any(part in name for part in rounded) else 1.002 * weight.data
    save_file(dict(model.named_parameters()), folder / "model.safetensors")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"dtype": "bfloat16"})
    offloading_changes_nothing(tiny_run, LORA, {"model.name": str(folder)})


def test_an_embedding_that_is_saved_stays_on_the_device(tiny_run):
    first = looptrain.train(tiny_run(LORA, {"lora.train_modules": ["lm_head"], "train.max_steps": 1}))
    continued = {"lora.adapter": str(first.final), "model.added_tokens": ["<new>"]}
    saved = final_weights(offloading_changes_nothing(tiny_run, continued).output_dir)
    assert any("embed_tokens" in name for name in saved)
    assert all(weight.isfinite().all() for weight in saved.values())


def test_a_routers_balancing_loss_is_that_of_the_whole_row():
    policy = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).train()
    policy.packing = "tree"
    loss, gradient = fast(policy, LONG, "tree")
    found = fast(saving(policy), LONG, "tree")
    assert found[0] == pytest.approx(loss, rel=1e-5) and relative_error(found[1], gradient) < 1e-4


def test_backward_has_the_dropout_masks_of_forward():
    """The gradient must predict how the loss changes under the same masks."""
    policy = saving(build("llama", {"dropout": 0.5})).train()

    def loss_and_gradient():
        torch.manual_seed(0)
        return fast(policy, LONG, "tree")

    gradient, losses = loss_and_gradient()[1], []
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    start, step = nn.utils.parameters_to_vector(weights).detach(), 1e-2 * gradient / gradient.norm()
    for moved in start + step, start - step:
        for weight, values in zip(weights, moved.split([each.numel() for each in weights]), strict=True):
            weight.data.copy_(values.view_as(weight))
        losses.append(loss_and_gradient()[0])
    assert (losses[0] - losses[1]) / 2e-2 == pytest.approx(float(gradient.norm()), rel=0.01)


class RowsOfWidth(TorchDispatchMode):
    """Records the rows of each new tensor of this width."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows, self.activations = width, [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == self.width:
            self.rows.append(result.numel() // self.width)
            self.activations += self.rows[-1] if operator is torch.ops.aten.silu.default else 0
        return result


def test_no_tensor_of_the_mlps_width_is_whole_and_no_tile_is_computed_a_third_time():
    policy, batch = (
        saving(build("llama", {}, intermediate_size=136)),
        collate([example(range(3, 260))], "tree"),
    )
    with RowsOfWidth(136) as seen:
        policy.cross_entropy(batch).total.backward()
    assert max(seen.rows) == 64  # a weight's; a tile has 32 of the 256 tokens
    # In each of two layers: forward, each tile again, its backward pass, and one tile under checkpointing.
    assert seen.activations == 2 * (3 * 256 + 32)


def test_offloaded_inputs_are_not_also_kept():
    alive = {}
    for offload in False, True:
        policy, inputs = saving(build("llama", {}, num_hidden_layers=4), offload), []
        for layer in policy.layers.modules:
            layer.register_forward_pre_hook(
                lambda _, args, inputs=inputs: inputs.append(_storage_of(args[0]))
            )
        total = policy.cross_entropy(collate(LONG, "tree")).total
        alive[offload] = sum(not each.expired() for each in inputs)
        total.backward()
    assert alive == {False: 4, True: 0}


def _storage_of(tensor):
    return torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())


def test_an_mlp_that_mixes_tokens_is_not_tiled(capsys):
    class MixingMLP(nn.Module):
        def forward(self, states):
            return states + states.cumsum(-2) / 10

    policy = build("llama")
    policy.layers.modules[0].mlp = MixingMLP()
    policy = type(policy)(policy.model, policy.dtype, policy.device)
    layers = saving(policy).layers
    assert layers.offloads and not layers.tiles.is_on and "tiling is off" in capsys.readouterr().err


def test_eval_tiles_if_the_run_did(tiny_run, monkeypatch):
    run = looptrain.train(tiny_run(LORA, {"train.tiling": True})).output_dir
    seen = RowsOfWidth(128)

    def measure(*given):
        with seen:
            return measure_loss(*given)

    monkeypatch.setattr("looptrain.evaluation.after_training.measure_loss", measure)
    assert main(["eval", str(run), "--scores", "--no-forgetting"]) == 0
    assert max(seen.rows) <= 64 < seen.activations  # a weight has 64 rows, and a batch over 100 tokens


def test_a_result_that_does_not_fit_gets_a_message(tiny_run, monkeypatch, capsys):
    run = looptrain.train(tiny_run(LORA, {"train.max_steps": 1})).output_dir
    monkeypatch.setattr(
        "looptrain.runs.result.load_model", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    assert main(["chat", str(run), "--prompt", "Hi"]) == 2
    assert "does not fit whole on cpu" in capsys.readouterr().err


def test_offload_without_checkpointing_is_refused(tiny_run):
    with pytest.raises(looptrain.InputError, match="train.offload needs gradient checkpointing"):
        tiny_run({"train.offload": True, "train.gradient_checkpointing": False})


def test_int8_weights_are_not_offloaded(tiny_run):
    with pytest.raises(looptrain.InputError, match=r'plain, or in "nf4".*model.quantization'):
        looptrain.train(tiny_run(LORA, {"model.quantization": "int8", "train.offload_weights": True}))


def test_the_models_own_forward_pass_never_gets_a_long_row(tiny_run, tiny_model, tmp_path):
    model = tiny_model("mistral", max_position_embeddings=4096)
    rows = [{"prompt": f"{n} " + "and so on, " * 200, "completion": "The end."} for n in range(3)]
    changes = {"model.name": str(model), "data.path": str(write_jsonl(tmp_path / "long.jsonl", rows))}
    result = looptrain.train(tiny_run(LORA, changes, {"data.eval_size": 1, "export.formats": ["merged"]}))
    run = StoredRun(result.output_dir)
    ((case,), (row,)) = read_predictions(run.predictions), json.loads(run.prompts.read_text())
    assert len(row["prompt"]) > 2200 and 480 < len(case.prompt) <= 512
    assert (case.prompt[:200], case.prompt[-200:]) == (row["prompt"][:200], row["prompt"][-200:])
    assert (result.output_dir / "merged/model.safetensors").exists()


def test_a_shortened_prompt_is_still_what_its_text_tokenizes_to(shared_data):
    tokenizer, text = AutoTokenizer.from_pretrained(SMOL), (shared_data / "tiny_shakespeare.txt").read_text()
    for start in range(0, 400_000, 10_000):
        short = shortened(tokenizer.encode(text[start : start + 10_000]))
        assert 128 < len(short) <= 512 and tokenizer.encode(tokenizer.decode(short)) == short
