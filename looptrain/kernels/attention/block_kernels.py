"""Three ways to attend from one block of queries to its keys. States are [heads, tokens, width]."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.kernels.attention.varlen_kernels import Qkv
from looptrain.kernels.linear import product_in_fp32

Outputs = tuple[Tensor, Tensor]  # what forward returned


class KernelOptions(NamedTuple):
    scale: float
    dropout: float
    softcap: float
    seed: int  # for dropout's mask, so that backward can draw the same one
    # With attention sinks, forward must return the log-sum-exp, and backward must use it.
    has_sinks: bool = False
    saved_weights: Tensor | None = None  # where forward leaves a block's probabilities for backward


class BlockKernel(ABC):
    """Attention from a block of queries to its gathered keys, under an additive mask."""

    needs_whole_mask = True  # if False, the mask may omit the first keys, which every query sees

    def dtype(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        """The dtype that it computes in."""
        return given

    @abstractmethod
    def forward(self, qkv: Qkv, mask: Tensor, settings: KernelOptions) -> tuple[Tensor, Tensor | None]:
        """The output, and the scores' log-sum-exp where backward needs it."""

    @abstractmethod
    def backward(
        self, grad: Tensor, outputs: Outputs, qkv: Qkv, mask: Tensor, settings: KernelOptions
    ) -> Any:
        """The gradients of the queries, keys and values."""


class Sdpa(BlockKernel):
    """PyTorch's `scaled_dot_product_attention`, for MPS and for a GPU whose varlen kernels are off."""

    def forward(self, qkv: Qkv, mask: Tensor, settings: KernelOptions) -> tuple[Tensor, Tensor | None]:
        query, key, value = qkv
        # This kernel cannot take a mask and grouped heads together, so the keys are repeated.
        keys, values = (each.repeat_interleave(len(query) // len(key), 0)[None] for each in (key, value))
        return F.scaled_dot_product_attention(query[None], keys, values, mask, scale=settings.scale)[0], None

    def backward(
        self, grad: Tensor, outputs: Outputs, qkv: Qkv, mask: Tensor, settings: KernelOptions
    ) -> Any:
        # Autograd does not record inside a custom operator, but `torch.func` does.
        return torch.func.vjp(lambda *states: self.forward([*states], mask, settings)[0], *qkv)[1](grad)


class FusedCpu(BlockKernel):
    """The kernel behind SDPA on a CPU. Called directly, it needs no second forward pass in backward."""

    def dtype(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        return torch.float32

    def forward(self, qkv: Qkv, mask: Tensor, settings: KernelOptions) -> tuple[Tensor, Tensor | None]:
        output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *(each[None] for each in qkv), attn_mask=mask, scale=settings.scale
        )
        return output[0], log_sum_exp[0]

    def backward(
        self, grad: Tensor, outputs: Outputs, qkv: Qkv, mask: Tensor, settings: KernelOptions
    ) -> Any:
        batched = (each[None] for each in (grad, *qkv, *outputs))
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *batched, 0.0, False, attn_mask=mask, scale=settings.scale
        )
        return [each[0] for each in gradients]


class Matmul(BlockKernel):
    """Plain matrix products. Only this kernel supports soft caps and dropout."""

    needs_whole_mask = False

    def dtype(self, given: torch.dtype, device: torch.device) -> torch.dtype:
        return torch.float32 if given == torch.float16 and device.type == "cpu" else given  # faster on a CPU

    def forward(self, qkv: Qkv, mask: Tensor, settings: KernelOptions) -> tuple[Tensor, Tensor | None]:
        query, key, value = qkv
        scores, _ = _scores(_grouped(query, len(key)), key, mask, settings)
        log_sum_exp = scores.logsumexp(-1).view(len(query), -1) if settings.has_sinks else None
        weights = scores.softmax(-1)
        saved = settings.saved_weights
        weights = weights.to(value.dtype) if saved is None else saved.copy_(weights)
        if settings.dropout:
            weights = weights * _dropout_mask(weights, settings.dropout, settings.seed)
        return weights.bmm(value).view(len(query), -1, value.shape[2]), log_sum_exp

    def backward(
        self, grad: Tensor, outputs: Outputs, qkv: Qkv, mask: Tensor, settings: KernelOptions
    ) -> Any:
        (query, key, value), (_, log_sum_exp) = qkv, outputs
        queries, grad = _grouped(query, len(key)), _grouped(grad, len(key))
        weights, capped = settings.saved_weights, None
        if weights is None:
            scores, capped = _scores(queries, key, mask, settings)
            if settings.has_sinks:
                weights = scores.sub_(log_sum_exp.reshape(len(key), -1, 1)).exp_().to(value.dtype)
            else:
                weights = scores.softmax(-1).to(value.dtype)
        after_dropout, grad_weights = weights, grad.bmm(value.mT)
        if settings.dropout:
            keep = _dropout_mask(weights, settings.dropout, settings.seed)
            after_dropout, grad_weights = weights * keep, grad_weights.mul_(keep)
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        if capped is not None:
            grad_scores *= 1 - capped.square()
        return (
            grad_scores.bmm(key).mul_(settings.scale).view(query.shape),
            grad_scores.mT.bmm(queries).mul_(settings.scale),
            after_dropout.mT.bmm(grad),
        )


def _grouped(states: Tensor, key_heads: int) -> Tensor:
    """Stack the query heads that share a key head into one matrix."""
    return states.contiguous().view(key_heads, -1, states.shape[2])


def _scores(queries: Tensor, keys: Tensor, mask: Tensor, settings: KernelOptions) -> tuple[Tensor, Any]:
    """The masked scores in fp32; and, under a soft cap, the tanh that its derivative needs."""
    scores, capped = product_in_fp32(queries, keys, settings.scale / (settings.softcap or 1)), None
    if settings.softcap:
        capped = scores.tanh_()
        scores = capped * settings.softcap
    count, masked = mask.shape
    scores.view(-1, count, scores.shape[2])[..., -masked:].add_(mask)
    return scores, capped


KERNELS: dict[str, BlockKernel] = {"sdpa": Sdpa(), "fused_cpu": FusedCpu(), "matmul": Matmul()}


def _dropout_mask(like: Tensor, rate: float, seed: int) -> Tensor:
    """A mask to multiply by: 0 for a dropped value, and 1 / (1 - rate) for the others.

    It comes from a seed, so that backward can make it again and need not save it.
    """
    if like.device.type == "cpu":
        # PyTorch's CPU generator is slow. NumPy's gives four 16-bit values with each draw.
        bits = np.random.SFC64(seed).random_raw(like.numel() // 4 + 1).view(np.uint16)[: like.numel()]
        kept = torch.from_numpy((bits >= round(rate * 2**16)).view(np.uint8)).view(like.shape)
    else:
        generator = torch.Generator(like.device).manual_seed(seed)
        kept = torch.rand(like.shape, generator=generator, device=like.device) >= rate
    return kept.to(like.dtype).mul_(1 / (1 - rate))
