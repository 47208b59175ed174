"""Compares a packing and its fast paths with the model's own forward pass. probes.py uses the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import Packing
from looptrain.batching.tree import build_tree
from looptrain.data.example import Example, abridged
from looptrain.errors import Fp16OverflowError, InputError, LooptrainError, cause_of
from looptrain.kernels.attention.probe import kernel_fault
from looptrain.model.policy import Policy
from looptrain.model.quantization import has_packed_experts
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.sharding import local_shard
from looptrain.runtime.torch_settings import random_state, using_random_state

# The relative errors that are always allowed: in the targets' losses, and in the gradient.
_TOLERANCE = {torch.float32: (1e-3, 5e-3), torch.float16: (5e-3, 0.03), torch.bfloat16: (0.02, 0.1)}
# Deep models amplify rounding, so a multiple of this model's rounding error is allowed too, up to a limit.
_ROUNDING_FACTOR, _MAX_TOLERANCE = 2.5, (0.12, 0.5)
_SAMPLED_GRADIENTS = 4096  # values compared for each weight; comparing all would need a second full gradient
_LONG_EXAMPLE = 144  # tokens, to cross a GPU kernel's tile of 128; the kernels' own probe tries longer rows
_TARGETS = 13  # in each example, so that the long one weighs no more than the others
_LOSS_SCALES = 2.0**-3, 2.0**-8, 2.0**-13  # tried in turn, until the gradient does not overflow
AnyRank = Callable[[bool], bool]  # whether a flag is true on any rank, so that all ranks decide alike


class _Outcome(NamedTuple):
    losses: Tensor  # of each target
    gradient: Tensor  # a sample of its values

    def is_finite(self) -> bool:
        return all(bool(each.isfinite().all()) for each in self)


class Probe:
    """Four examples, with the losses and gradient that the model's own forward pass gives on each alone."""

    def __init__(self, policy: Policy, sample: Example, longest: int, any_rank: AnyRank) -> None:
        self._policy, self._longest, self._any_rank = policy, longest, any_rank
        self._examples = _branching_examples(sample, min(longest, policy.max_positions))
        self.kernels: set[str] = set()  # the attention kernels that any trial has used
        self.paths_afterwards = policy.paths  # those that `probing` turns on at its end
        policy.use_paths([])
        for self._loss_scale in _LOSS_SCALES:
            with _refusing_a_failing_model(policy):
                self._reference = self._run([[example] for example in self._examples], "padded")
            if not any_rank(not self._reference.is_finite()):
                break
        else:
            raise _not_finite_error(policy.dtype)
        self.has_unused_weights = bool(self._unused)

    def fault(self, packing: Packing, paths: Sequence[str], of_attention: bool = True) -> str | None:
        """What is wrong with this packing and these paths, if anything. All ranks run the same checks."""
        # Running the trial is a separate check, so that all ranks still sync after it if it raises on one.
        checks: list[Callable[[], str | None]] = [partial(self._try, packing, paths), self._difference]
        if of_attention:
            ignored = partial(ignored_attention_limit, self._policy, packing, self._longest)
            checks += [partial(self._leak, packing), ignored, partial(self._long_rows, packing)]
        for check in checks:
            if found := fault_on_any_rank(self._policy, check, self._any_rank):
                return found
        return None

    def depends_on_training_mode(self) -> bool:
        """Whether training mode adds dropout, or a balancing loss that changes with the batch."""
        before = random_state(self._policy.device)
        self._policy.train()
        self._run([self._examples[:1]], "padded")
        drew_random_numbers = not all(map(torch.equal, before, random_state(self._policy.device)))
        return drew_random_numbers or bool(self._policy.balancing_weight)

    def weights_without_gradient(self) -> list[str]:
        """The trainable weights that get none in training mode, apart from experts that were not chosen."""
        self._policy.use_paths([])
        self._policy.train()
        with _refusing_a_failing_model(self._policy):
            self._run([self._examples[:1]], "padded")
        return [name for name in self._unused if "expert" not in name]

    def _try(self, packing: Packing, paths: Sequence[str]) -> None:
        self._policy.use_paths(paths)
        self._policy.tree_attention.kinds.clear()
        self._outcome = self._run([self._examples], packing)
        self.kernels |= {kind.kernel for kind in self._policy.tree_attention.kinds}

    def _difference(self) -> str | None:
        """Check that the trial's losses and gradient are the reference's, apart from rounding."""
        outcome, paths = self._outcome, self._policy.paths
        errors, allowed = self._errors(outcome), np.array(_TOLERANCE[self._precision])
        if self._any_rank(not all(errors <= allowed)):
            allowed = np.maximum(allowed, np.minimum(_ROUNDING_FACTOR * self.rounding, _MAX_TOLERANCE))
            self._policy.use_paths(paths)  # measuring the rounding turned them off
        if not outcome.is_finite():
            return "it gave NaN or infinity, where the model's own forward pass did not"
        if all(errors <= allowed):
            return None
        return f"the losses differed by {errors[0]:.1%} and the gradient by {errors[1]:.1%}"

    def _leak(self, packing: Packing) -> str | None:
        """Check that the last example's loss has exactly zero gradient at the other examples' tokens."""
        if packing == "padded":
            return None
        paths = build_tree(self._examples, share=packing == "tree").paths
        last = max(range(len(paths)), key=lambda index: paths[index][-1])
        batch = collate(self._examples, packing)
        reached = self._tokens_that_reach(batch, batch.example_of_target == last)
        return None if reached <= set(paths[last].tolist()) else "one example could see another"

    def refuse_non_causal(self) -> None:
        """Refuse a model that sees later tokens, and so would learn to copy its targets."""
        batch = collate(self._examples[:1], "padded")
        with _refusing_a_failing_model(self._policy):
            reached = self._tokens_that_reach(batch, torch.tensor([0]))
        if self._any_rank(max(reached, default=0) > int(batch.predictors[0])):
            raise InputError(
                f"model.name: in {self._policy.model.config.model_type}, a token sees the tokens after it, "
                "so it cannot learn to predict them. Choose a causal language model."
            )

    def _tokens_that_reach(self, batch: Batch, targets: Tensor) -> set[int]:
        """The inputs of a batch of one row at which these targets' loss has a gradient."""
        weights = torch.zeros_like(batch.repeats)
        weights[batch.prediction_of_target[targets]] = self._loss_scale
        offsets = []

        def add_zeros(embedded: Tensor) -> Tensor:
            offsets.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + offsets[-1]

        with self._embeddings_changed(add_zeros):
            self._policy.cross_entropy(replace(batch, repeats=weights)).total.backward()
        gradients = [each.grad.flatten(0, 1) for each in offsets if each.grad is not None]
        # A model may put tokens of its own in front, or look up single ones.
        whole = next(each[-batch.size :] for each in gradients if len(each) >= batch.size)
        return set(whole.flatten(1).any(1).nonzero().flatten().tolist())

    def _long_rows(self, packing: Packing) -> str | None:
        """Check the attention kernels by themselves, on rows that would be slow in the whole model."""
        policy = self._policy
        kinds = sorted(policy.tree_attention.kinds) if packing == "tree" else []
        faults = (kernel_fault(kind, self._longest, policy.device, policy.dtype) for kind in kinds)
        return next(filter(None, faults), None)

    @property
    def _precision(self) -> torch.dtype:
        """The dtype whose rounding to expect. TF32 rounds as fp16 does."""
        dtype, on_cuda = self._policy.dtype, self._policy.device.type == "cuda"
        is_tf32 = dtype == torch.float32 and on_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return torch.float16 if is_tf32 else dtype

    @cached_property
    def rounding(self) -> np.ndarray:
        """The errors from rounding alone: no fast path, and one rounding step of noise in the embeddings."""
        step, generator = torch.finfo(self._precision).eps, torch.Generator().manual_seed(0)

        def add_noise(embedded: Tensor) -> Tensor:
            noise = step * torch.randn(embedded.shape, generator=generator).to(embedded.device)
            return (embedded * (1 + noise)).to(embedded.dtype)

        self._policy.use_paths([])
        # The long example runs alone, since padding the others to its length would take much memory.
        micro_batches = [self._examples[:2], *([each] for each in self._examples[2:])]
        with self._embeddings_changed(add_noise):
            return self._errors(self._run(micro_batches, "padded"))

    def _run(self, micro_batches: list[list[Example]], packing: Packing) -> _Outcome:
        policy, losses = self._policy, []
        policy.zero_grad()
        for examples in micro_batches:
            result = policy.cross_entropy(collate(examples, packing))
            (result.total * self._loss_scale).backward()
            losses.append(result.losses.cpu())
        weights = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        self._unused = [name for name, weight in weights.items() if weight.grad is None]
        gradients = [
            local_shard(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
            for weight in weights.values()
        ]
        sampled = torch.cat([each[:: len(each) // _SAMPLED_GRADIENTS | 1].float() for each in gradients])
        policy.zero_grad()
        return _Outcome(torch.cat(losses), sampled.cpu())

    def _errors(self, outcome: _Outcome) -> np.ndarray:
        return np.array([*map(relative_error, outcome, self._reference)])

    @contextmanager
    def _embeddings_changed(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        embeddings = self._policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, __, output: change(output)):
            yield


def fault_on_any_rank(policy: Policy, check: Callable[[], str | None], any_rank: AnyRank) -> str | None:
    found = policy.fault_of(check)
    return (found or "it failed on another rank") if any_rank(found is not None) else None


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm() / expected.norm().clamp(min=1e-12)).detach())


def ignored_attention_limit(policy: Policy, packing: Packing, longest: float = math.inf) -> str | None:
    """Check for a sliding window or chunk size that the packing would ignore. Call it after a trial."""
    config = policy.model.config.get_text_config()
    if packing != "padded" and getattr(config, "attention_chunk_size", None):
        return "the model attends in chunks"
    window = getattr(config, "sliding_window", None) or 0
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window_matters = "sliding_attention" in layer_types and 0 < window < min(longest, policy.max_positions)
    kernel_got_window = any(kind.window for kind in policy.tree_attention.kinds)
    if packing == "tree" and window_matters and not kernel_got_window:
        return "the model keeps its sliding window in its mask"
    return None


def _branching_examples(sample: Example, max_tokens: int) -> list[Example]:
    """Four examples from the sample's tokens. Three share prefixes of two lengths, and one shares none."""
    text = np.resize(abridged(sample.input_ids, sample.images), _LONG_EXAMPLE)
    other = text[39::-1]
    long_row = np.r_[text[:4], other[:3], text[7 : max(16, max_tokens)][::-1]]
    rows = [text[:16], np.r_[text[:4], other[:12]], long_row, other[14:30]]
    return [Example(row.astype(np.int32), np.arange(len(row))[::-1] < _TARGETS) for row in rows]


@contextmanager
def _refusing_a_failing_model(policy: Policy) -> Iterator[None]:
    """Refuse a model whose own passes fail on text, such as one that needs an image with every row."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, LooptrainError):
            raise
        raise InputError(
            f"model.name: {policy.model.config.model_type} cannot be trained on text here, since its own "
            f"forward or backward pass fails ({cause_of(error)}). Choose another model."
        ) from None


def _not_finite_error(dtype: torch.dtype) -> InputError:
    if dtype == torch.float16:
        return Fp16OverflowError(
            'This model\'s own forward pass overflows in fp16. Set train.precision = "auto" or "fp32".'
        )
    return InputError(
        "This model's own forward pass gives NaN or infinity. Its weights may be damaged: fetch them again."
    )


@contextmanager
def probing(policy: Policy, sample: Example, longest: int, any_rank: AnyRank = bool) -> Iterator[Probe]:
    """Yield a probe, and afterwards leave the policy as it was.

    Meanwhile dropout is off, and zero weights have noise in them, since any path would pass on zeros.
    """
    was_training, checkpointed = policy.training, policy.layers.checkpointed
    trainable = [local_shard(weight.detach()) for weight in policy.parameters() if weight.requires_grad]
    zeros = [weight for weight in trainable if weight.ndim > 1 and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(0.01 * torch.randn(weight.shape, generator=generator))
        policy.eval()
        # Checkpoint every layer: without the fast path, each would keep a copy of its experts for backward.
        has_adapted_experts = any(isinstance(module, ParamWrapper) for module in policy.modules())
        if has_packed_experts(policy.model) or has_adapted_experts:
            policy.layers.checkpointed = len(policy.layers)
        with using_random_state(policy.device):
            yield (probe := Probe(policy, sample, longest, any_rank))
            policy.use_paths(probe.paths_afterwards)
    finally:
        for weight in zeros:
            weight.zero_()
        policy.zero_grad()
        policy.train(was_training)
        policy.layers.checkpointed = checkpointed
