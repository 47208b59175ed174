"""Log-probabilities, the adapter turned off, and forward passes that overlap."""

import pytest
import torch

from looptrain.batching.collators import collate
from looptrain.kernels import loss
from looptrain.rollouts.generate import generate
from looptrain.rollouts.sampling import GREEDY, Request
from tests.model.test_fast_paths import build
from tests.reference import branching_examples, example, log_probs, relative_error, summed_loss, take_gradient

HEAD = {"targets": ["all-linear", "lm_head"]}
OTHERS = [example(range(10, 31)), example([*range(10, 18), *range(50, 70)])]


@torch.no_grad()
def without_adapter(policy, batch):
    with policy.model.disable_adapter():
        return policy.log_probs(batch)


def fast(architecture, lora, **changes):
    policy = build(architecture, lora, **changes)
    policy.use_paths(policy.possible_paths())
    return policy


def naive(model, examples):
    return torch.cat([log_probs(model, each) for each in examples])


@pytest.mark.parametrize(("packing", "chunked"), [("tree", True), ("flat", True), ("padded", False)])
@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("llama", None), ("llama", HEAD), ("phi", None), ("gemma2", {}), ("granite", {})],
)
def test_log_probs_and_their_gradient_are_the_models_own(architecture, lora, packing, chunked, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", {"cpu": 272 * 7})
    policy, examples = build(architecture, lora), branching_examples()
    expected = naive(policy.model, examples)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    expected.backward(weights)
    expected_gradient = take_gradient(policy)

    policy.use_paths(policy.possible_paths() if chunked else [])
    found = policy.log_probs(collate(examples, packing))
    found.backward(weights)
    assert relative_error(found, expected) < 1e-5
    assert relative_error(take_gradient(policy), expected_gradient) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_repeats_the_heads_dropout_and_precision(dtype):
    policy = fast("llama", HEAD | {"dropout": 0.3}, dtype=dtype).train()
    batch = collate(branching_examples(), "tree")
    torch.manual_seed(0)
    policy.cross_entropy(batch).total.backward()
    expected = take_gradient(policy)
    torch.manual_seed(0)
    policy.log_probs(batch).sum().neg().backward()
    assert relative_error(take_gradient(policy), expected) < 1e-6


def test_log_probs_never_hold_more_than_a_chunk_of_logits(monkeypatch):
    vocabulary, rows = 4096, 5
    monkeypatch.setattr(loss, "CHUNK", {"cpu": vocabulary * rows})
    policy, batch = fast("llama", {}, vocab_size=vocabulary), collate(branching_examples(), "tree")
    with torch.profiler.profile(record_shapes=True) as profile:
        policy.log_probs(batch).sum().backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes}
    heights = {shape[0] for shape in shapes if shape[1:] == (vocabulary,)} - {policy.model.config.hidden_size}
    assert max(heights) == rows < len(batch.target_ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probs_run_a_frozen_head_once(dtype, monkeypatch):
    policy, batch = fast("llama", {}, dtype=dtype), collate(branching_examples(), "tree")
    weights = torch.randn(len(batch.prediction_of_target), generator=torch.Generator().manual_seed(0))
    policy.cross_entropy(batch, weights).total.backward()
    expected, rows, logits = take_gradient(policy), [], loss._PlainHead.logits

    def counted(head, hidden, needs_grad):
        rows.append(len(hidden))
        return logits(head, hidden, needs_grad)

    monkeypatch.setattr(loss._PlainHead, "logits", counted)
    policy.log_probs(batch).backward(-weights)
    assert sum(rows) == len(batch.target_ids)
    assert relative_error(take_gradient(policy), expected) < (1e-5 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(
    "lora", [{}, HEAD, {"dropout": 0.1}, {"dora": True}, {"train_modules": ["norm"]}], ids=str
)
def test_with_the_adapter_off_the_fused_layers_give_the_base_model(lora):
    policy, examples = fast("llama", lora).eval(), branching_examples()
    for name, weight in policy.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 1.5
    batch, trainable = collate(examples, "tree"), [each.requires_grad for each in policy.parameters()]
    before = policy.log_probs(batch)
    base = without_adapter(policy, batch)
    assert relative_error(base, naive(build("llama").model, examples)) < 1e-5 and not base.requires_grad
    assert relative_error(before, base) > 0.01
    assert torch.equal(policy.log_probs(batch), before)
    assert [each.requires_grad for each in policy.parameters()] == trainable


def test_dropout_can_be_kept_off_in_training():
    policy = fast("gpt2", None, resid_pdrop=0.3)
    policy.has_dropout = False
    found = policy.train().log_probs(collate(OTHERS, "tree"))
    assert relative_error(found, naive(build("gpt2").model, OTHERS)) < 1e-5 and policy.training


IN_BETWEEN = {
    "another tree": lambda policy: policy.log_probs(collate(OTHERS, "tree")),
    "a padded batch": lambda policy: policy.log_probs(collate(OTHERS, "padded")),
    "the adapter off": lambda policy: without_adapter(policy, collate(OTHERS, "tree")),
    "another model": lambda _: fast("llama", {}).log_probs(collate(OTHERS, "tree")),
    "generation": lambda policy: policy.call_model(
        lambda model: generate(model, [Request([5, 6, 7], 3)], [], GREEDY)
    ),
}


@pytest.mark.parametrize("packing", ["tree", "padded"])
@pytest.mark.parametrize("name", IN_BETWEEN)
def test_a_forward_pass_between_anothers_forward_and_backward_changes_nothing(name, packing):
    policy, examples = build("llama", {}), branching_examples()
    summed_loss(policy.model, examples)
    expected = take_gradient(policy)
    policy.use_paths(policy.possible_paths())
    policy.layers.checkpointed = len(policy.layers)
    total = policy.cross_entropy(collate(examples, packing)).total
    IN_BETWEEN[name](policy)
    total.backward()
    assert relative_error(take_gradient(policy), expected) < 1e-4


def test_two_trees_may_share_one_backward_pass():
    policy = build("llama", {})
    summed_loss(policy.model, [*branching_examples(), *OTHERS])
    expected = take_gradient(policy)
    policy.use_paths(policy.possible_paths())
    policy.layers.checkpointed = len(policy.layers)
    sum(-policy.log_probs(collate(each, "tree")).sum() for each in (branching_examples(), OTHERS)).backward()
    assert relative_error(take_gradient(policy), expected) < 1e-4


def test_a_forward_pass_leaves_the_models_config_as_it_was():
    policy = fast("llama", None)
    before = dict(vars(policy.model.config))
    policy.cross_entropy(collate(OTHERS, "tree"))
    assert vars(policy.model.config) == before
