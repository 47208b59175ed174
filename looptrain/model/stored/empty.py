"""A model without its weights."""

from copy import deepcopy

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel

from looptrain.model.architecture import auto_class
from looptrain.model.base import Base


def empty_model(base: Base, dtype: torch.dtype) -> PreTrainedModel:
    """The base's own class, with its parameters on the meta device and its computed buffers on the CPU."""
    config = deepcopy(base.config)
    soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which SDPA would ignore
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(
            config,
            dtype=dtype,
            attn_implementation="eager" if soft_cap else None,
            experts_implementation="eager",
            trust_remote_code=base.options.get("trust_remote_code", False),
        )
    return model.eval()
