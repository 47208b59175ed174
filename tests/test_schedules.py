import pytest
import torch
from transformers import optimization

from looptrain.config.schema import TrainConfig
from looptrain.training.optimizers import build_optimizers
from looptrain.training.schedules import rate_factor
from tests.tiny import make_model

REFERENCES = {
    "cosine": lambda optimizer: optimization.get_cosine_schedule_with_warmup(optimizer, 4, 24),
    "linear": lambda optimizer: optimization.get_linear_schedule_with_warmup(optimizer, 4, 24),
    "constant": lambda optimizer: optimization.get_constant_schedule_with_warmup(optimizer, 4),
    "cosine_with_restarts": lambda optimizer: optimization.get_cosine_with_hard_restarts_schedule_with_warmup(
        optimizer, 4, 24, 2
    ),
    "wsd": lambda optimizer: optimization.get_wsd_schedule(optimizer, 4, 4, 24, decay_type="linear"),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_schedules_are_the_usual_ones_without_a_first_step_at_zero(name):
    (reference,) = REFERENCES[name](torch.optim.SGD([torch.zeros(1)])).lr_lambdas
    factors = [rate_factor(step, 24, 4, TrainConfig(schedule=name)) for step in range(1, 25)]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1, *map(reference, range(4, 24))])
    assert min(factors) > 0


def test_the_decay_ends_at_the_least_rate():
    assert rate_factor(1000, 1000, 0, TrainConfig(min_lr_ratio=0.1)) == pytest.approx(0.1, abs=1e-5)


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
