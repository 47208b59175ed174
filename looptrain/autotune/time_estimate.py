"""Roughly how long a run takes, from its arithmetic and this device's speed at one matrix product."""

import torch

from looptrain.config.schema import Config
from looptrain.model.architecture import skeleton
from looptrain.model.base import Base
from looptrain.model.experts import fused_experts
from looptrain.runtime.device import choose, detect, now

_SHARE_OF_PEAK = 0.45  # about what training reaches of a large product's speed
_SIZES = {"cpu": 768, "mps": 2048, "cuda": 4096}


def estimate_seconds(config: Config, base: Base, tokens: float) -> float:
    """For training this many tokens in one process, without the evaluations."""
    model, text = skeleton(base), base.config.get_text_config()
    experts = list(fused_experts(model).values())
    used = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 2
    idle = sum(weight.numel() * (1 - used / len(weight)) for weight in experts)
    weights = sum(weight.numel() for weight in model.parameters()) - idle
    # Two operations a weight in forward, two for the inputs' gradient, and two for its own if it is trained.
    operations = (4 if config.lora else 6) * weights * tokens
    return operations / (_SHARE_OF_PEAK * _operations_a_second(config))


def in_words(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 100 else f"{minutes / 60:,.0f} hours"


def _operations_a_second(config: Config) -> float:
    placement = choose(detect(), config.train.device, config.train.precision)
    device = torch.device(placement.device.value)
    matrix = torch.rand(_SIZES[device.type], _SIZES[device.type], device=device).to(placement.dtype)
    times = []
    for _ in range(5):
        started = now(device)
        matrix @ matrix
        times.append(now(device) - started)
    return 2 * len(matrix) ** 3 / min(times)
