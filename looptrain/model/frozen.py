"""A policy for a model that is only measured, or learnt from."""

from typing import Any

import torch

from looptrain.data.example import Example
from looptrain.model.architecture import decoder_of
from looptrain.model.comparison import AnyRank
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths


def frozen_policy(model: Any, dtype: torch.dtype, sample: Example, longest: int, any_rank: AnyRank) -> Policy:
    """The model in evaluation mode, with every fast path that passes the probes. A collective."""
    policy = Policy(model, dtype, model.device).eval()
    # The probes compare gradients, so one small weight near the input is left trainable.
    model.requires_grad_(False)
    vectors = (weight for weight in decoder_of(model).parameters() if weight.ndim == 1)
    next(vectors, model.get_input_embeddings().weight).requires_grad_()
    choose_paths(policy, sample, "auto", longest, any_rank)
    return policy.eval()
