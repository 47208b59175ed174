"""Which weights each optimizer takes, and which of them decay."""

import pytest

from looptrain.config.schema import TrainConfig
from looptrain.training.optimizers import build_optimizers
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
