"""The learning rate of each step, against Transformers' schedules."""

from types import SimpleNamespace

import pytest
import torch
from transformers import optimization

from looptrain.config.schema import TrainConfig
from looptrain.loop import schedule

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
    factors = [
        schedule(step, SimpleNamespace(total_steps=24, warmup_steps=4), TrainConfig(schedule=name))
        for step in range(1, 25)
    ]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1, *map(reference, range(4, 24))])
    assert min(factors) > 0


def test_the_decay_ends_at_the_least_rate():
    assert schedule(
        1000, SimpleNamespace(total_steps=1000, warmup_steps=0), TrainConfig(min_lr_ratio=0.1)
    ) == pytest.approx(0.1, abs=1e-5)
