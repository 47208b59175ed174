"""Work that must not wait for the device: experts in decoding, a hybrid's convolution, swapped weights."""

from contextlib import contextmanager
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from looptrain.batching.tree import build_tree
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.kernels import four_bit, fused_experts
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.kernels.fused import FUSED_EXPERTS, possible_fusions, use_fusions
from looptrain.kernels.recurrence import convolution
from looptrain.kernels.tree_scope import as_tensor
from looptrain.methods.grpo import Grpo
from looptrain.model.base import find_base
from looptrain.model.comparison import probing
from looptrain.model.load import load_model
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.runtime.device import choose, detect
from looptrain.runtime.sharding import train_in_fp32
from tests.gpu.card import grid
from tests.reference import branching_examples, relative_error, wake_adapter

COUNT = 16
SIZES = {"qwen3_moe": {"num_experts": COUNT}, "gpt_oss": {"num_local_experts": COUNT}}
KINDS = ["plain", "nf4", "adapted", "adapted nf4"]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.03}


@contextmanager
def captured(device):
    """On a GPU, capture the block as a graph, which refuses any wait. Yields the replay."""
    if device == "cpu":
        yield None
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph.replay


@pytest.fixture
def mixture(device, tiny_model):
    def policy(architecture, kind, dtype):
        if "adapted" in kind and (
            missing := missing_library("An adapter on experts", "peft", PEFT_FOR_EXPERTS)
        ):
            pytest.skip(missing)
        folder = tiny_model(architecture, **SIZES[architecture])
        settings = ModelConfig(name=str(folder), quantization="nf4" if "nf4" in kind else "none")
        model = load_model(find_base(settings), settings, "eager", dtype, torch.device(device))
        targets = ["q_proj", "experts"] if "adapted" in kind else ["q_proj"]
        model = wake_adapter(add_adapter(model, LoraConfig(rank=4, targets=targets), []))
        train_in_fp32(model)
        return Policy(model, dtype, model.device).eval()

    return policy


@pytest.mark.parametrize(
    ("architecture", "kind", "precision"),
    grid(
        product(SIZES, KINDS, ["auto", "fp32"]),
        h100=[*product(["qwen3_moe"], KINDS, ["auto"]), ("gpt_oss", "adapted nf4", "fp32")],
        t4=list(product(["gpt_oss"], KINDS, ["auto"])),
    ),
)
@torch.no_grad()
def test_decoding_experts_replay_with_other_routes(
    device, mixture, monkeypatch, architecture, kind, precision
):
    dtype = choose(detect(), device, precision).dtype
    policy = mixture(architecture, kind, dtype)
    experts, grouped = policy.layers.modules[0].mlp.experts, fused_experts._grouped
    assert (FUSED_EXPERTS in possible_fusions(policy.model)) == (device == "cuda" or kind != "plain")
    may_group = device == "cpu" or (
        dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    )

    def grouped_unless_it_waits(*given):
        assert may_group
        return grouped(*given)

    def draw(tokens):
        routes = torch.rand(tokens, COUNT).topk(2)
        given = torch.randn(tokens, 64).to(dtype), routes.indices, routes.values.to(dtype)
        return [each.to(device) for each in given]

    monkeypatch.setattr(fused_experts, "_grouped", grouped_unless_it_waits)
    for tokens in 1, 5, 256:
        inputs, later = draw(tokens), draw(tokens)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            use_fusions(policy.model, [])
            expected = experts(*later)
            use_fusions(policy.model, [FUSED_EXPERTS])
            experts(*inputs)
            with captured(device) as replay:
                found = experts(*(inputs if replay else later))
        if replay:
            for old, new in zip(inputs, later, strict=True):
                old.copy_(new)
            replay()
        assert relative_error(found.float(), expected.float()) < TOLERANCE[dtype], tokens


@torch.no_grad()
def test_one_token_unpacks_only_its_experts(device, mixture, monkeypatch):
    policy = mixture("qwen3_moe", "nf4", torch.float32)
    use_fusions(policy.model, [FUSED_EXPERTS])
    monkeypatch.setattr(FourBitTensor, "unpacked", lambda _: pytest.fail("all experts were unpacked"))
    assert policy.layers.modules[0].mlp(torch.randn(1, 1, 64, device=device)).isfinite().all()


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(11, 40, 48), (11, 6, 20)], ids=["whole blocks", "shared blocks"])
def test_chosen_rows_unpack_as_the_whole_does(device, monkeypatch, shape, kind, double_quant):
    values, rows = torch.randn(shape, device=device), torch.tensor([10, 0, 4, 4], device=device)
    for slice_values in 2**30, 4 * 40 * 48:
        monkeypatch.setattr(four_bit, "_SLICE_VALUES", slice_values)
        packed = FourBitTensor.of(values, kind, double_quant)
        assert torch.equal(packed.unpacked_rows(rows), packed.unpacked()[rows])


@pytest.mark.parametrize("kind", grid(["nf4", "adapted nf4"], h100=["nf4"], t4=["adapted nf4"]))
def test_every_card_trains_with_fused_experts(device, mixture, kind):
    policy = mixture("qwen3_moe", kind, torch.float32)
    assert FUSED_EXPERTS in policy.possible_paths()
    with probing(policy, branching_examples()[0], 64) as probe:
        assert probe.fault("padded", [FUSED_EXPERTS]) is None


@pytest.mark.parametrize(("taps", "dilation", "has_bias"), [(4, 1, True), (3, 2, False), (1, 1, True)])
def test_shifted_products_are_the_convolution(device, taps, dilation, has_bias):
    given = [torch.randn(shape, dtype=torch.float64, device=device) for shape in ((9, 5), (5, taps), (5,))]
    given = [each.requires_grad_() for each in given[: 2 + has_bias]]
    inputs, weight, bias = [*given, None][:3]
    found = convolution._ShiftedProducts.apply(inputs, weight, bias, dilation)
    expected = F.conv1d(inputs.T, weight[:, None], bias, dilation=dilation, groups=5).T
    direction = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, given, direction) for each in (found, expected)))


def test_the_convolution_sums_in_fp32_and_saves_its_input_in_16_bits(device, monkeypatch):
    monkeypatch.setattr(F, "conv2d", lambda *_, **__: pytest.fail("cuDNN would plan for this length"))
    tree, saved = build_tree(branching_examples()), []
    states = torch.ones(len(tree.tokens), 8, device=device, dtype=torch.float16, requires_grad=True)
    weight = torch.tensor([[2048.0, 1.0, -2048.0]] * 8, device=device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = convolution.tree_convolution(states, weight, None, 1, as_tensor(tree))
    assert output.dtype == torch.float16 and output[2].tolist() == [1.0] * 8
    assert [each.dtype for each in saved if each.numel() >= states.numel()] == [torch.float16]


@pytest.mark.parametrize("lora", [LoraConfig(), None], ids=["adapter", "full"])
def test_grpo_swaps_its_start_in_place_and_an_adapters_without_a_wait(device, lora):
    policy, seen = torch.nn.Linear(4, 4, device=device), []
    policy.device, start, address = policy.weight.device, policy.weight.clone(), policy.weight.data_ptr()
    method = Grpo()
    method.settings = SimpleNamespace(beta=0.1)
    method.context = SimpleNamespace(
        config=SimpleNamespace(lora=lora),
        log_probs=lambda *_: seen.append(policy.weight.detach().clone()) or [],
    )
    method.begin(policy)
    policy.weight.detach().add_(1)
    with captured(device if lora else "cpu") as replay:
        method._with_reference([], policy)
    if replay:
        replay()
    assert torch.equal(seen[0], start) and torch.equal(policy.weight, start + 1)
    assert policy.weight.data_ptr() == address
    assert {each.device.type for each in method._start} == {device if lora else "cpu"}
