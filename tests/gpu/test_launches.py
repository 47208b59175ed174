"""What a training step costs the host. The counts are exact, and say nothing of a card's speed."""

import pytest
import torch

from looptrain.batching.collators import collate
from looptrain.config.schema import LoraConfig
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.runtime.sharding import train_in_fp32
from tests.gpu.card import BOTH
from tests.reference import example, wake_adapter
from tests.tiny import make_model


def fast_policy(card, architecture, layers):
    kinds = {"layer_types": ["full_attention"] * layers} if "gemma" in architecture else {}
    model = make_model(architecture, num_hidden_layers=layers, **kinds).to("cuda", card.dtype)
    policy = Policy(wake_adapter(add_adapter(model, LoraConfig(), [])), card.dtype, torch.device("cuda", 0))
    train_in_fp32(policy)
    policy.use_paths(policy.possible_paths())
    return policy.train()


def launches_of_a_pass(policy, counts, shared):
    batch = collate([example([4] * shared + list(range(10 + row, 30 + row))) for row in range(4)], "tree")
    policy.cross_entropy(batch).total.backward()  # this plans the tree
    policy.zero_grad()
    before, waits = counts.operators.copy(), counts.waits.total()
    policy.cross_entropy(batch).total.backward()
    policy.zero_grad()
    assert counts.waits.total() == waits
    return counts.operators - before


@BOTH
@pytest.mark.parametrize(
    ("architecture", "with_flash", "without"),
    [("llama", (78, 90), (88, 100)), ("gemma3_text", (122, 132), (132, 142))],
)
def test_launches_for_a_layer_of_a_lora_step(card, counts, architecture, with_flash, without):
    """The limits are for rows that share nothing, and for rows under a shared prefix."""
    shallow, deep = (fast_policy(card, architecture, layers) for layers in (2, 3))
    for shared, limit in zip((0, 5), with_flash if card.is_ampere else without, strict=True):
        of_all = launches_of_a_pass(deep, counts, shared)
        of_a_layer = of_all - launches_of_a_pass(shallow, counts, shared)
        assert of_a_layer.total() <= limit, of_a_layer
        assert of_all["_foreach_copy_"] == 1 and not of_a_layer["pow"]


def test_an_evaluation_computes_no_gradient(card, counts):
    policy = fast_policy(card, "llama", 1)
    before = counts.operators.copy()
    with torch.no_grad():
        policy.cross_entropy(collate([example(range(10, 30))], "tree"))
    launched = counts.operators - before
    assert launched["_log_softmax"] == 1 and not {"exp_", "expm1", "scatter_"} & launched.keys()
