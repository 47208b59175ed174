"""The module that is trained: from a batch to the sum of its targets' losses, by the chosen fast paths."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from looptrain.batching.collators import Batch
from looptrain.compat import reset_fsdp
from looptrain.inference.generate import generate
from looptrain.kernels.attention import flash
from looptrain.kernels.attention import tree_attention as attention
from looptrain.kernels.decoder_layers import Layers
from looptrain.kernels.fused import possible_fusions, use_fusions
from looptrain.kernels.loss import LogitTransform, chunked_loss

CHUNKED_LOSS, FLASH, COMPILED = "chunked loss", "flash attention", "compilation"


class CrossEntropy(NamedTuple):
    policy: Tensor  # the fp32 sum to differentiate, with an MoE's balancing loss
    losses: Tensor  # of each prediction
    correct: Tensor  # whether each was the model's best guess; known only without gradients


class Policy(nn.Module):
    """DDP and FSDP wrap this and not the model, so that the head's work falls inside their forward pass."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model, self.dtype, self.device = model, dtype, device
        self.own_attention = model.config._attn_implementation
        self.transform: LogitTransform | None = None  # set while the chunked loss is in use
        self.tree_attention = attention.TreeAttention()
        self.layers = Layers(model, self.tree_attention, device)
        self.paths: list[str] = []  # the fast paths that are on
        text = model.config.get_text_config()
        balances = getattr(text, "output_router_logits", False)
        self.balancing_weight = getattr(text, "router_aux_loss_coef", 0.0) if balances else 0.0

    def forward(self, batch: Batch) -> CrossEntropy:
        # These stay as they are until the next batch, since backward may run layers again.
        self.model.config._attn_implementation = attention.NAME if batch.tree else self.own_attention
        if batch.tree:
            self.tree_attention.follow(batch.tree)
        with self.autocast():
            if self.transform:
                with self._head_replaced(torch.zeros(1, 1, 1, device=self.device)) as hidden:
                    output = self.model(**batch.inputs, use_cache=False)
                predicting = hidden[0].flatten(0, 1).index_select(0, batch.predictors)
                head = self.model.get_output_embeddings()
                total, losses, correct = chunked_loss(
                    predicting, head, self.transform, batch.target_ids, batch.weights, self.layers.compile
                )
            else:
                output = self.model(**batch.inputs, use_cache=False)
                logits = output.logits.flatten(0, 1).index_select(0, batch.predictors).float()
                losses = F.cross_entropy(logits, batch.target_ids, reduction="none")
                total, correct = (
                    (losses * batch.weights).sum(),
                    (logits.argmax(-1) == batch.target_ids).float(),
                )
        if self.balancing_weight and self.training:
            # A mean, so weighted by this pass's targets: over a whole step it then counts once.
            total = total + self.balancing_weight * output.aux_loss * batch.weights.sum()
        return CrossEntropy(total, losses.detach(), correct)

    def generate(
        self, prompts: Sequence[list[int]], stop_token_ids: list[int], max_new_tokens: int
    ) -> list[list[int]]:
        self.model.config._attn_implementation = self.own_attention
        with self.autocast():
            return generate(self.model, prompts, stop_token_ids, max_new_tokens)

    def abandon_pass(self) -> None:
        """After an exception in the middle of a pass."""
        if isinstance(self, FSDPModule):
            reset_fsdp(self)
        self.zero_grad()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def possible_paths(self) -> list[str]:
        """Compilation is not among them, since it is turned on only where it pays or is asked for."""
        has_flash = flash.has_flash_kernel(self.device, self.dtype)
        return [CHUNKED_LOSS, *possible_fusions(self.model), *[FLASH] * has_flash]

    def use_paths(self, paths: Sequence[str]) -> None:
        """Turn these fast paths on, and all the others off."""
        self.paths = list(paths)
        use_fusions(self.model, paths)
        self.tree_attention.use_flash, self.layers.compile = FLASH in paths, COMPILED in paths
        self.transform = self.measure_transform() if CHUNKED_LOSS in paths else None

    @torch.no_grad()
    def measure_transform(self) -> LogitTransform:
        """Learn the scale and the soft cap by passing known values off as the head's output."""
        self.model.config._attn_implementation = self.own_attention
        small, huge = 2.0**-12, 2.0**24
        with self._head_replaced(torch.tensor([[[small, huge]]], device=self.device)), self.autocast():
            tokens = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            of_small, of_huge = self.model(input_ids=tokens, use_cache=False).logits.flatten().tolist()
        scale = of_small / small
        cap = of_huge if of_huge < scale * huge / 2 else None
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return LogitTransform(vocabulary, 1.0 if abs(scale - 1) < 1e-6 else scale, cap)

    @contextmanager
    def _head_replaced(self, logits: Tensor) -> Iterator[list[Tensor]]:
        """Collect what the model hands to its head, and answer with `logits`."""
        head, inputs = self.model.get_output_embeddings(), []

        def collect(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return logits

        head.forward = collect
        try:
            yield inputs
        finally:
            del head.forward
