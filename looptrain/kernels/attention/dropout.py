"""Dropout masks from a seed, so that backward can make them again instead of keeping them."""

import numpy as np
import torch
from torch import Tensor


def keep_mask(like: Tensor, rate: float, seed: int) -> Tensor:
    """A mask to multiply by: 0 for a dropped value, and 1 / (1 - rate) for the others."""
    if like.device.type == "cpu":
        # PyTorch's CPU generator is slow. NumPy's gives four 16-bit values with each draw.
        bits = np.random.SFC64(seed).random_raw(like.numel() // 4 + 1).view(np.uint16)[: like.numel()]
        kept = torch.from_numpy((bits >= round(rate * 2**16)).view(np.uint8)).view(like.shape)
    else:
        generator = torch.Generator(like.device).manual_seed(seed)
        kept = torch.rand(like.shape, generator=generator, device=like.device) >= rate
    return kept.to(like.dtype).mul_(1 / (1 - rate))
