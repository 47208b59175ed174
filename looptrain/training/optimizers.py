"""Building the optimizers. Muon takes only the hidden matrices, so it comes with AdamW for the rest.

The learning-rate schedule is `schedule` in loop.py.
"""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from looptrain.compat import import_bitsandbytes, require
from looptrain.config.schema import TrainConfig


def build_optimizers(model: Any, settings: TrainConfig) -> list[Optimizer]:
    """The optimizers for the trainable weights. The loop sets their learning rate before each step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    norms = _weights_of(*(module for module in model.modules() if "Norm" in type(module).__name__))
    biases = {weight for name, weight in model.named_parameters() if name.endswith("bias")}
    undecayed = {weight for weight in weights if weight.ndim < 2} | norms | biases

    def groups(chosen: list[nn.Parameter]) -> list[dict[str, Any]]:
        both = [
            {
                "params": [each for each in chosen if each not in undecayed],
                "weight_decay": settings.weight_decay,
            },
            {"params": [each for each in chosen if each in undecayed], "weight_decay": 0.0},
        ]
        return [group for group in both if group["params"]]

    def adamw(chosen: list[nn.Parameter]) -> Optimizer:
        fused = chosen[0].device.type in ("cuda", "cpu")
        return torch.optim.AdamW(groups(chosen), betas=settings.betas, eps=settings.eps, fused=fused or None)

    if settings.optimizer == "adamw":
        return [adamw(weights)]
    if settings.optimizer == "adafactor":
        # PyTorch's Adafactor scales the rate by each weight's norm, so LoRA's zeros would hardly move.
        from transformers.optimization import Adafactor

        return [Adafactor(groups(weights), lr=1.0, scale_parameter=False, relative_step=False)]
    if settings.optimizer == "muon":
        not_hidden = undecayed | _weights_of(model.get_input_embeddings(), model.get_output_embeddings())
        hidden = [weight for weight in weights if weight.ndim == 2 and weight not in not_hidden]
        rest = [weight for weight in weights if weight.ndim != 2 or weight in not_hidden]
        # Scaled to AdamW's size of update, so that one learning rate serves both.
        muon = [torch.optim.Muon(groups(hidden), adjust_lr_fn="match_rms_adamw")] if hidden else []
        return [*muon, *([adamw(rest)] if rest else [])]
    return [_bitsandbytes_adamw(groups(weights), settings)]


def _bitsandbytes_adamw(groups: list[dict[str, Any]], settings: TrainConfig) -> Optimizer:
    require(f'train.optimizer = "{settings.optimizer}"', "bitsandbytes")
    import_bitsandbytes()
    from bitsandbytes import optim

    kinds = {
        "adamw_8bit": optim.AdamW8bit,
        "paged_adamw": optim.PagedAdamW32bit,
        "paged_adamw_8bit": optim.PagedAdamW8bit,
    }
    optimizer: Optimizer = kinds[settings.optimizer](groups, betas=settings.betas, eps=settings.eps)
    return optimizer


def _weights_of(*modules: nn.Module) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters()}
