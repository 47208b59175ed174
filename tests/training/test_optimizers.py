"""Each optimizer against its library's own on a naive loop, and which weights it takes and decays."""

import pytest
import torch
from transformers.optimization import Adafactor

import looptrain
from looptrain.config.schema import TrainConfig
from looptrain.training.optimizers import build_optimizers
from tests.reference import naive_training
from tests.runs import curve, planned
from tests.tiny import make_model


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "adafactor", "muon"])
def test_norms_and_biases_do_not_decay(optimizer):
    model = make_model("phi")
    groups = [
        group
        for each in build_optimizers(model, TrainConfig(optimizer=optimizer, weight_decay=0.1))
        for group in each.param_groups
    ]
    decay = {weight: group["weight_decay"] for group in groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        assert decay[weight] == (0 if "norm" in name or "bias" in name else 0.1), name


def test_muon_leaves_the_embedding_and_the_head_to_fused_adamw():
    model = make_model()
    muon, adamw = build_optimizers(model, TrainConfig(optimizer="muon"))
    assert len(muon.param_groups[0]["params"]) == 2 * 7
    assert set(adamw.param_groups[0]["params"]) == {model.lm_head.weight, model.model.embed_tokens.weight}
    assert adamw.defaults["fused"]


def by_hand(name, model, rate):
    weights, common = list(model.parameters()), {"lr": rate, "weight_decay": 0}
    if name == "adafactor":
        return [Adafactor(weights, scale_parameter=False, relative_step=False, **common)]
    if name == "muon":
        hidden = [weight for key, weight in model.named_parameters() if "_proj." in key]
        rest = [weight for key, weight in model.named_parameters() if "_proj." not in key]
        return [
            torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **common),
            torch.optim.AdamW(rest, **common),
        ]
    from bitsandbytes import optim

    return [(optim.AdamW8bit if name.endswith("8bit") else optim.AdamW32bit)(weights, **common)]


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_adamw", "paged_adamw_8bit", "adafactor", "muon"])
def test_the_losses_are_those_of_the_librarys_optimizer_on_a_naive_loop(tiny_run, name):
    config = tiny_run({"train.optimizer": name, "train.schedule": "constant", "train.warmup": 0})
    model = make_model()
    history = naive_training(model, planned(config)[0], 1e-3, optimizers=by_hand(name, model, 1e-3))
    assert curve(looptrain.train(config).output_dir) == pytest.approx([loss for loss, _ in history], rel=2e-4)
