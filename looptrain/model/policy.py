"""The policy: the model that is trained, with its fast paths. Methods get log-probabilities from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from looptrain.batching.collators import Batch
from looptrain.batching.layout import Packing
from looptrain.compat import reset_fsdp
from looptrain.kernels.attention import flash
from looptrain.kernels.attention.tree_attention import TreeAttention, as_tensor
from looptrain.kernels.decoder_layers import DecoderLayers
from looptrain.kernels.fused import possible_fusions, use_fusions
from looptrain.kernels.loss import LogitTransform, chunked_log_probs, chunked_loss

CHUNKED_LOSS, FLASH, COMPILED = "chunked loss", "flash attention", "compilation"  # names of fast paths
Result = TypeVar("Result")


class CrossEntropy(NamedTuple):
    total: Tensor  # the fp32 sum to differentiate; for a mixture of experts, with its balancing loss
    losses: Tensor  # of each target, without a gradient
    correct: Tensor | None  # whether each target was the likeliest token; None while gradients are on


class Policy(nn.Module):
    """DDP and FSDP wrap this and not the model, since the chunked loss calls the model's head by itself."""

    ddp: nn.Module | None = None

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model, self.dtype, self.device = model, dtype, device
        self.tree_attention = TreeAttention(model.config)
        self.layers = DecoderLayers(model, self.tree_attention, device)
        self.packing: Packing = "padded"  # the fastest that has passed the probes
        self.paths: list[str] = []  # the fast paths that are on
        self.transform: LogitTransform | None = None  # the head's scale and cap, if the chunked loss is on
        text = model.config.get_text_config()
        balances = getattr(text, "output_router_logits", False)
        self.balancing_weight = getattr(text, "router_aux_loss_coef", 0.0) if balances else 0.0

    def cross_entropy(self, batch: Batch) -> CrossEntropy:
        """The summed cross-entropy of the batch's targets. It runs the head once; `log_probs` needs twice."""
        return self._run(partial(self._cross_entropy, batch.to(self.device)))

    def log_probs(self, batch: Batch, adapter: bool = True) -> Tensor:
        """The differentiable log-probability of each target, in the order of the batch's examples.

        With `adapter=False` they are the frozen base model's, without dropout and without a gradient.
        """
        work = partial(self._log_probs, batch.to(self.device))
        if adapter:
            return self._run(work)
        if not hasattr(self.model, "disable_adapter"):
            raise ValueError("a full fine-tune has no adapter to turn off")
        was_training = self.training
        try:
            with torch.no_grad(), self.model.disable_adapter():
                return self.eval()._run(work)
        finally:
            self.train(was_training)

    @torch.no_grad()
    def call_model(self, function: Callable[[Any], Result]) -> Result:
        """Call `function(model)` without gradients, under autocast, and with FSDP's weights gathered."""
        return self._run(partial(function, self.model))

    def forward(self, work: Callable[[], Result]) -> Result:
        """All work on the model goes through here, since this is where DDP and FSDP put their hooks."""
        with self.autocast():
            return work()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def use_ddp(self, wrapper: nn.Module) -> None:
        """From now on, send forward passes that have gradients through DDP's wrapper of this module."""
        vars(self)["ddp"] = wrapper  # a plain assignment would make the wrapper a child of its own child

    def recover_from_exception(self) -> None:
        """Discard what a failed forward or backward pass left behind."""
        if isinstance(self, FSDPModule):
            reset_fsdp(self)
        self.zero_grad()

    def possible_paths(self) -> list[str]:
        """The fast paths to probe. Compilation is left out, since it is chosen by timing."""
        paths = [CHUNKED_LOSS, *possible_fusions(self.model)]
        return [*paths, FLASH] if flash.has_flash_kernel(self.device, self.dtype) else paths

    def use_paths(self, paths: Sequence[str]) -> None:
        """Turn these fast paths on, and all the others off."""
        self.paths = list(paths)
        use_fusions(self.model, paths)
        self.tree_attention.use_flash, self.layers.compile = FLASH in paths, COMPILED in paths
        self.transform = self.measure_transform() if CHUNKED_LOSS in paths else None

    def measure_transform(self) -> LogitTransform:
        """Find the scale and soft cap that the model applies to its logits, by giving it known ones."""
        small, huge = 2.0**-12, 2.0**24

        def transformed(model: Any) -> Any:
            tokens = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with self._head_replaced(torch.tensor([[[small, huge]]], device=self.device)):
                return model(input_ids=tokens, use_cache=False).logits.flatten().tolist()

        of_small, of_huge = self.call_model(transformed)
        scale = of_small / small
        cap = of_huge if of_huge < scale * huge / 2 else None
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return LogitTransform(vocabulary, 1.0 if abs(scale - 1) < 1e-6 else scale, cap)

    def _run(self, work: Callable[[], Result]) -> Result:
        module = self.ddp if self.ddp is not None and torch.is_grad_enabled() else self
        result: Result = module(work)
        return result

    def _cross_entropy(self, batch: Batch) -> CrossEntropy:
        states, output = self._predict(batch)
        if self.transform:
            head, compile = self.model.get_output_embeddings(), self.layers.compile
            total, losses, correct = chunked_loss(
                states, head, self.transform, batch.target_ids, batch.repeats, compile
            )
        else:
            losses = F.cross_entropy(states, batch.target_ids, reduction="none")
            total, correct = (losses * batch.repeats).sum(), states.argmax(-1) == batch.target_ids
        if self.balancing_weight and self.training:
            # The balancing loss is a mean. Weighted by this batch's targets, it counts once over a step.
            total = total + self.balancing_weight * output.aux_loss * batch.repeats.sum()
        each = batch.prediction_of_target
        return CrossEntropy(total, losses.detach()[each], None if torch.is_grad_enabled() else correct[each])

    def _log_probs(self, batch: Batch) -> Tensor:
        states, _ = self._predict(batch)
        if self.transform:
            head = self.model.get_output_embeddings()
            log_probs = chunked_log_probs(states, head, self.transform, batch.target_ids, self.layers.compile)
        else:
            log_probs = -F.cross_entropy(states, batch.target_ids, reduction="none")
        return log_probs.index_select(0, batch.prediction_of_target)

    def _predict(self, batch: Batch) -> tuple[Tensor, Any]:
        """Run the model. Returns a row for each prediction, and the model's own output.

        A row is the head's input while the chunked loss is on, and otherwise the fp32 logits.
        """
        with self.tree_attention.following(as_tensor(batch.tree) if batch.tree else None):
            if not self.transform:
                output = self.model(**batch.inputs, use_cache=False)
                return output.logits.flatten(0, 1).index_select(0, batch.predictors).float(), output
            with self._head_replaced(torch.zeros(1, 1, 1, device=self.device)) as head_inputs:
                output = self.model(**batch.inputs, use_cache=False)
            return head_inputs[0].flatten(0, 1).index_select(0, batch.predictors), output

    @contextmanager
    def _head_replaced(self, logits: Tensor) -> Iterator[list[Tensor]]:
        """Make the head return `logits` without computing anything. Yields a list that gets its inputs."""
        head, inputs = self.model.get_output_embeddings(), []

        def collect(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return logits

        head.forward = collect
        try:
            yield inputs
        finally:
            del head.forward
