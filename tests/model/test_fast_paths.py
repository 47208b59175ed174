"""Each fast path against the model's own forward pass on one example at a time."""

import math

import pytest
import torch
from transformers.models.falcon import modeling_falcon

from looptrain.batching.collators import collate
from looptrain.config.schema import LoraConfig
from looptrain.kernels.fused import possible_fusions
from looptrain.kernels.loss import LogitTransform, chunked_loss, cross_entropy_task
from looptrain.model.architecture import remove_towers
from looptrain.model.lora import add_adapter
from looptrain.model.policy import CHUNKED_LOSS, Policy
from looptrain.model.probes import choose_paths
from tests.reference import (
    branching_examples,
    example,
    relative_error,
    summed_loss,
    take_gradient,
    wake_adapter,
)
from tests.tiny import ARCHITECTURES, make_model

CPU = torch.device("cpu")
# In older Transformers, Falcon's attention cannot be replaced.
PADDED = {"bloom"} | (set() if hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS") else {"falcon"})
WITH_OTHER_ADAPTED_LAYERS = ["llama", "gpt2", "falcon", "bloom", "gemma3_text", "lfm2", "falcon_h1"]


def build(architecture, lora=None, dtype=torch.float32, **changes):
    if architecture == "gemma2":
        changes["attn_implementation"] = "eager"
    model = make_model(architecture, **changes)
    remove_towers(model)
    if lora is not None:
        model = wake_adapter(
            add_adapter(model.to(dtype), LoraConfig(rank=4, **{"targets": "all-linear"} | lora), [])
        )
    return Policy(model, dtype, CPU)


def best_packing(architecture):
    return "padded" if architecture in PADDED else "tree"


def fast(policy, examples, packing):
    result = policy.cross_entropy(collate(examples, packing))
    result.total.backward()
    return result.total.item(), take_gradient(policy)


def assert_equals_stock(policy, examples, packing, wanted="auto", checkpointed=0):
    loss = summed_loss(policy.model, examples)
    gradient = take_gradient(policy)
    policy.layers.checkpointed = checkpointed
    probed = choose_paths(policy, branching_examples()[0], wanted, 512)
    assert probed.packing.value == packing, probed.packing.reason
    assert all(name.endswith(" packing") for name in probed.fallbacks), probed.fallbacks
    found_loss, found_gradient = fast(policy, examples, packing)
    assert found_loss == pytest.approx(loss, rel=1e-5)
    assert relative_error(found_gradient, gradient) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "trained"),
    [(each, "full") for each in ARCHITECTURES] + [(each, "lora") for each in WITH_OTHER_ADAPTED_LAYERS],
)
def test_architecture_equals_its_own_forward(architecture, trained):
    """The first layer has gradient checkpointing, and the others have none."""
    policy = build(architecture, {} if trained == "lora" else None)
    assert_equals_stock(policy, branching_examples(), best_packing(architecture), checkpointed=1)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("architecture", "lora"), [("gemma2", {}), ("qwen3_5", {}), ("gemma4", None), ("gemma4", {})]
)
def test_the_tree_with_every_layer_checkpointed_equals_it_too(architecture, lora):
    assert_equals_stock(build(architecture, lora), branching_examples(), "tree", checkpointed=4)


@pytest.mark.parametrize("packing", ["flat", "padded"])
@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "gemma2"])
def test_fallbacks_equal_it_too(architecture, packing):
    assert_equals_stock(build(architecture), branching_examples(), packing, wanted=packing)


@pytest.mark.parametrize("architecture", ["phi", "gemma2", "cohere"])
@pytest.mark.parametrize(
    "lora",
    [
        {"targets": ["all-linear", "lm_head"]},
        {"targets": ["lm_head"], "dora": True},
        {"train_modules": ["lm_head"], "rslora": True},
    ],
    ids=["lora", "dora", "whole"],
)
def test_a_trained_head_keeps_its_bias_scale_and_cap(architecture, lora, monkeypatch):
    monkeypatch.setattr("looptrain.kernels.loss.CHUNK", {"cpu": 272 * 7})
    monkeypatch.setattr("looptrain.kernels.loss.SLICE", {"cpu": 272 * 3})
    policy = build(architecture, lora)
    for name, weight in policy.named_parameters():
        if "lm_head" in name and name.endswith("bias"):
            torch.nn.init.normal_(weight)
    assert_equals_stock(policy, branching_examples(), "tree")


@pytest.mark.parametrize("architecture", ["llama", "phi"])
def test_a_plain_head_in_many_chunks(architecture, monkeypatch):
    monkeypatch.setattr("looptrain.kernels.loss.CHUNK", {"cpu": 272 * 7})
    monkeypatch.setattr("looptrain.kernels.loss.SLICE", {"cpu": 272 * 3})
    assert_equals_stock(build(architecture, tie_word_embeddings=True), branching_examples(), "tree")


@pytest.mark.parametrize("packing", ["tree", "flat", "padded"])
def test_one_example_cannot_see_another(packing):
    policy = build("llama")
    policy.use_paths(policy.possible_paths())
    other = example(range(100, 112))

    def loss_of_other(neighbour):
        batch = collate([neighbour, other], packing)
        return batch.sum_by_example(policy.cross_entropy(batch).losses)[1].item()

    assert loss_of_other(example(range(10, 20))) == pytest.approx(
        loss_of_other(example(range(30, 40))), rel=1e-6
    )


def test_a_pass_may_be_longer_than_the_models_positions():
    policy = build("gpt2", max_position_embeddings=16)
    assert_equals_stock(policy, [example(range(10, 20)), example(range(30, 40))], "tree")


def test_a_sliding_window_of_4_over_12_tokens():
    policy = build("mistral")
    assert_equals_stock(policy, [example(range(10, 22))], "tree")
    assert {kind.window for kind in policy.tree_attention.kinds} == {4}


def test_a_recurrent_model_falls_back():
    from transformers import AutoModelForCausalLM, MambaConfig

    model = AutoModelForCausalLM.from_config(MambaConfig(vocab_size=272, hidden_size=32, num_hidden_layers=2))
    assert_equals_stock(Policy(model, torch.float32, CPU), branching_examples(), "padded")


def test_a_zero_head_gives_the_loss_of_a_uniform_guess():
    policy = build("llama", vocab_size=32)
    torch.nn.init.zeros_(policy.model.lm_head.weight)
    policy.use_paths([CHUNKED_LOSS])
    batch = collate([example([5, 6, 7]), example([8, 9, 10])], "tree")
    assert batch.repeats.sum() == 4
    assert policy.cross_entropy(batch).total.item() / 4 == pytest.approx(math.log(32))


def test_a_target_whose_probability_underflows_keeps_its_loss():
    head = torch.nn.Linear(1, 3, bias=False)
    head.weight.data = torch.tensor([[0.0], [-200.0], [-200.0]])
    hidden = torch.ones(2, 1, requires_grad=True)
    total, losses, _ = chunked_loss(
        hidden, cross_entropy_task(head, LogitTransform(3), torch.tensor([1, 0])), torch.ones(2)
    )
    total.backward()
    assert losses.tolist() == [200, 0] and hidden.grad.tolist() == [[200], [0]]


def test_a_16_bit_heads_gradient_is_summed_in_fp32(monkeypatch):
    """As under FSDP. In bf16, a sum of ones would stop growing at 256."""
    monkeypatch.setattr("looptrain.kernels.loss.CHUNK", {"cpu": 2})
    head, count = torch.nn.Linear(1, 2, bias=False, dtype=torch.bfloat16), 1024
    torch.nn.init.zeros_(head.weight)
    hidden, targets = torch.full((count, 1), 2, dtype=torch.bfloat16), torch.zeros(count, dtype=torch.long)
    chunked_loss(hidden, cross_entropy_task(head, LogitTransform(2), targets), torch.ones(count))[
        0
    ].backward()
    assert head.weight.grad.tolist() == [[-count], [count]]


@pytest.mark.parametrize("passes", [1, 4])
def test_the_balancing_loss_counts_once(passes):
    policy = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    row = example(range(10, 22))
    tokens = torch.tensor(row.input_ids)[None].long()
    balancing = policy.model(input_ids=tokens[:, :-1]).aux_loss.item()
    plain = torch.nn.functional.cross_entropy(
        policy.model(input_ids=tokens).logits[0, :-1], tokens[0, 1:]
    ).item()
    policy.use_paths(policy.possible_paths())
    total = sum(
        policy.cross_entropy(collate([row] * (4 // passes), "flat")).total.item() for _ in range(passes)
    )
    assert total / (4 * row.targets) == pytest.approx(plain + 0.5 * balancing, rel=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "falcon", "gpt2"])
def test_checkpointing_keeps_the_gradient_with_dropout_on(architecture):
    dropout = (
        {"attn_pdrop": 0.2, "resid_pdrop": 0.2} if architecture == "gpt2" else {"attention_dropout": 0.2}
    )
    policy = build(architecture, {"dropout": 0.2}, **dropout).train()
    policy.use_paths(policy.possible_paths())
    gradients = []
    for count in 0, 2:
        policy.layers.checkpointed = count
        torch.manual_seed(0)
        gradients.append(fast(policy, branching_examples(), best_packing(architecture))[1])
    assert relative_error(*gradients) < 1e-6


def test_fused_lora_with_dropout_equals_pefts():
    policy = build("llama", {"dropout": 0.3}).train()
    gradients = []
    for paths in [], ["fused LoRA"]:
        policy.use_paths(paths)
        torch.manual_seed(0)
        gradients.append(fast(policy, branching_examples(), "tree")[1])
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "phi", "falcon"])
def test_16_bits_pass_the_probes(architecture, dtype):
    probed = choose_paths(build(architecture, {}, dtype), branching_examples()[0], "auto", 512)
    assert probed.packing.value == best_packing(architecture), probed.packing.reason
    assert all(name.endswith(" packing") for name in probed.fallbacks), probed.fallbacks


@pytest.mark.parametrize(
    ("architecture", "has", "lacks"),
    [
        ("llama", {"fused norm", "fused MLP", "joined projections", "fused rotary"}, {"fused offset norm"}),
        ("gemma3_text", {"fused offset norm", "fused MLP", "fused gate", "fused rotary"}, {"fused norm"}),
        ("gemma4_text", {"fused norm", "fused MLP"}, {"fused offset norm", "fused rotary"}),
        ("cohere", {"joined projections"}, {"fused rotary"}),  # it rotates neighbouring values together
    ],
)
def test_a_layer_is_fused_by_what_it_computes(architecture, has, lacks):
    paths = set(build(architecture, {}).possible_paths())
    assert has <= paths and not lacks & paths


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["k_proj", "up_proj"], ["o_proj", "down_proj"]])
def test_an_adapter_on_some_of_the_projections(targets):
    assert_equals_stock(build("qwen2", {"targets": targets}), branching_examples(), "tree", checkpointed=1)


def test_the_adapters_copies_follow_the_weights():
    policy, batch = build("llama", {}), collate(branching_examples(), "padded")
    policy.use_paths(policy.possible_paths())
    before = policy.cross_entropy(batch).total.item()
    for weight in policy.parameters():
        weight.data.mul_(2 if weight.requires_grad else 1)  # as bitsandbytes' optimizers write, unnoticed
    right = summed_loss(policy.model, branching_examples())  # the model by itself must not read old copies
    assert policy.cross_entropy(batch).total.item() == pytest.approx(right, rel=1e-5)
    assert right != pytest.approx(before, rel=1e-4)


def test_a_model_may_change_an_adapted_layers_output_in_place():
    """As Gemma 3n does. With a bias, a linear layer's output is a view."""
    policy = build("qwen2", {})
    policy.layers.modules[0].self_attn.q_proj.register_forward_hook(lambda _, __, output: output.mul_(2))
    assert_equals_stock(policy, [example(range(10, 20))], "tree")


def test_a_norm_that_works_in_groups_is_not_fused():
    class GroupedRMSNorm(torch.nn.RMSNorm):
        def forward(self, inputs):
            return torch.rms_norm(inputs.unflatten(-1, (2, -1)), [4], eps=self.eps).flatten(-2) * self.weight

    assert possible_fusions(torch.nn.RMSNorm(8, eps=1e-6)) == ["fused norm"]
    assert possible_fusions(GroupedRMSNorm(8, eps=1e-6)) == []


def test_a_pass_without_gradients_rounds_as_one_with_them():
    """Or a method's reference would differ from the policy before any step."""
    policy, batch = build("llama", {}, torch.bfloat16), collate(branching_examples(), "tree")
    for name, weight in policy.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    policy.use_paths(policy.possible_paths())
    with torch.no_grad():
        reference = policy.log_probs(batch)
    torch.testing.assert_close(policy.log_probs(batch).detach(), reference, atol=1e-5, rtol=0)
