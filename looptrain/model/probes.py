"""Before a fast path is used, it must match the model's own forward pass, on this model and device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import collate
from looptrain.batching.layout import Packing
from looptrain.batching.tree import build_tree
from looptrain.data.example import Example
from looptrain.errors import InputError, cause_of
from looptrain.kernels.attention.probe import kernel_fault
from looptrain.model.policy import COMPILED, FLASH, Policy
from looptrain.runtime.device import Choice, configured
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.sharding import local_shard
from looptrain.runtime.torch_settings import random_state, using_random_state

# Relative errors in the targets' losses and in the gradient. The first are always allowed. Deep models
# amplify rounding, so a multiple of what rounding alone does to this model is allowed too, up to a limit.
_ALLOWED = {torch.float32: (1e-3, 5e-3), torch.float16: (5e-3, 0.03), torch.bfloat16: (0.02, 0.1)}
_TIMES_ROUNDING, _NEVER_ALLOWED = 2.5, (0.12, 0.5)
_SAMPLED_GRADIENTS = 4096  # of each weight, so that no second copy of a whole gradient is held
_LONG_EXAMPLE = 144  # past the 128 tokens of a kernel's tile; kernel_probe.py goes past longer limits
_TARGETS = 13  # at the end of each example, so that the long one does not drown the others out
_LOSS_SCALES = 2.0**-3, 2.0**-8, 2.0**-13  # the first at which fp16 does not overflow is used
_PACKINGS: tuple[Packing, ...] = ("tree", "flat", "padded")
_MATCHES = "matches the model's own forward pass"
AnyRank = Callable[[bool], bool]  # whether a flag is set on any rank, so that all ranks decide alike


@dataclass(frozen=True)
class ProbeResult:
    packing: Choice[Packing]
    faults: dict[str, str | None]  # for each other fast path, why it is off
    refused_packings: dict[Packing, str]
    has_unused_weights: bool

    @property
    def fast_paths(self) -> Choice[str]:
        working = ", ".join(path for path, fault in self.faults.items() if not fault)
        refused = "; ".join(f"not {path}, as {fault}" for path, fault in self.faults.items() if fault)
        return Choice(working or "none", refused or f"each {_MATCHES}")

    @property
    def fallbacks(self) -> dict[str, str]:
        """Why each path that was tried is off."""
        packings = {f"{packing} packing": fault for packing, fault in self.refused_packings.items()}
        return packings | {path: fault for path, fault in self.faults.items() if fault}


def choose_paths(
    policy: Policy, sample: Example, wanted: str, longest: int, any_rank: AnyRank = bool
) -> ProbeResult:
    """Leave the objective with every path on that passes."""
    packings = [name for name in _PACKINGS if wanted in ("auto", name)]
    refused: dict[Packing, str] = {}
    faults: dict[str, str | None] = dict.fromkeys(policy.possible_paths())

    def working() -> list[str]:
        return [path for path, fault in faults.items() if not fault]

    with _trial_weights(policy):
        probe = _Probe(policy, sample, longest, any_rank)
        if probe.fault(packings[0], working()):  # mostly all is well, and this one try shows it
            faults |= {path: probe.fault("padded", [path]) for path in faults if path != FLASH}
            for packing in packings:
                if not (found := probe.fault(packing, [path for path in working() if path != FLASH])):
                    break
                refused[packing] = found
            if FLASH in faults and packings[0] == "tree" and not refused:
                faults[FLASH] = probe.fault("tree", working())
        on_flash = not refused and any(kind.kernel == "flash" for kind in policy.tree_attention.kinds)
        if FLASH in working() and not on_flash:
            del faults[FLASH]  # it serves the tree alone, and not every model's layers
        policy.use_paths(working())
    reasons = "; ".join(f"not {packing}, as {found}" for packing, found in refused.items())
    if len(refused) == len(packings):
        remedy = 'Set train.precision = "fp32"' if wanted == "auto" else 'Set it to "auto"'
        raise InputError(f"train.packing: no layout {_MATCHES}: {reasons}. {remedy}.")
    packing = packings[len(refused)]
    chosen = Choice(packing, reasons or _MATCHES) if wanted == "auto" else configured(packing)
    return ProbeResult(chosen, faults, refused, probe.has_unused_weights)


def path_fault(
    policy: Policy, sample: Example, packing: Packing, paths: Sequence[str], longest: int
) -> str | None:
    """What is wrong with one packing and these paths, by the same probe."""
    with _trial_weights(policy):
        return _Probe(policy, sample, longest, bool).fault(packing, paths)


def compilation_fault(
    policy: Policy, sample: Example, packing: Packing, longest: int, any_rank: AnyRank = bool
) -> str | None:
    """What is wrong with the compiled form of the paths that are on. They are left as they were."""
    eager = [path for path in policy.paths if path != COMPILED]
    before = policy.paths
    with _trial_weights(policy):
        probe = _Probe(policy, sample, longest, any_rank)
        # Passes with dropout cannot be compared. Where there is none, check the very graph that trains.
        policy.train(not any_rank(probe.depends_on_training_mode()))
        fault = probe.fault(packing, [*eager, COMPILED])
        policy.use_paths(before)
    return fault


class _Probe:
    def __init__(self, policy: Policy, sample: Example, longest: int, any_rank: AnyRank) -> None:
        self._policy, self._longest, self._any_rank = policy, longest, any_rank
        # A branch inside a branch, and a stranger, made of the run's own tokens.
        text = np.resize(sample.input_ids, _LONG_EXAMPLE)
        other = text[39::-1]
        positions = getattr(policy.model.config.get_text_config(), "max_position_embeddings", None)
        long_row = np.r_[text[:4], other[:3], text[7 : max(16, min(longest, positions or longest))][::-1]]
        rows = [text[:16], np.r_[text[:4], other[:12]], long_row, other[14:30]]
        self._examples = [Example(row.astype(np.int32), np.arange(len(row))[::-1] < _TARGETS) for row in rows]
        policy.use_paths([])
        for self._loss_scale in _LOSS_SCALES:
            self._reference = self._run([[example] for example in self._examples], "padded")
            if not any_rank(not _is_finite(self._reference)):
                break
        else:
            raise InputError(_why_not_finite(policy.dtype))
        self.has_unused_weights = self._unused

    def fault(self, packing: Packing, paths: Sequence[str]) -> str | None:
        """What is wrong with this packing and these paths, if anything. All ranks run the same checks."""

        def differs() -> str | None:
            self._policy.use_paths(paths)
            self._policy.tree_attention.kinds.clear()
            outcome = self._run([self._examples], packing)
            errors, allowed = self._errors(outcome), np.array(_ALLOWED[self._precision])
            if self._any_rank(not all(errors <= allowed)):
                allowed = np.maximum(allowed, np.minimum(_TIMES_ROUNDING * self._rounding, _NEVER_ALLOWED))
                self._policy.use_paths(paths)
            if not _is_finite(outcome):
                return "it gave NaN or infinity, where the model's own forward pass did not"
            if all(errors <= allowed):
                return None
            return f"the losses differed by {errors[0]:.1%} and the gradient by {errors[1]:.1%}"

        checks: list[Callable[[], str | None]] = [differs]
        if COMPILED not in paths:  # the rest is about attention, which compiling leaves as it is
            checks += [partial(each, packing) for each in (self._leak, self._hidden_limit, self._long_rows)]
        for check in checks:
            try:
                found = check()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._policy.abandon_pass()
                found = f"it raised {cause_of(error)}"
            if self._any_rank(found is not None):
                return found or "it failed on another rank"
        return None

    def depends_on_training_mode(self) -> bool:
        """Whether training draws random numbers, or adds to the loss what the layout decides."""
        before = random_state(self._policy.device)
        self._policy.train()
        self._run([self._examples[:1]], "padded")
        drew = not all(map(torch.equal, before, random_state(self._policy.device)))
        return drew or bool(self._policy.balancing_weight)

    @property
    def _precision(self) -> torch.dtype:
        """TF32 has as many digits as fp16."""
        dtype, device = self._policy.dtype, self._policy.device
        tf32 = (
            dtype == torch.float32
            and device.type == "cuda"
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        return torch.float16 if tf32 else dtype

    def _run(self, micro_batches: list[list[Example]], packing: Packing) -> tuple[Tensor, Tensor]:
        policy, losses = self._policy, []
        policy.zero_grad()
        for micro_batch in micro_batches:
            batch = collate(micro_batch, packing).to(policy.device)
            result = policy(batch)
            (result.total * self._loss_scale).backward()
            losses += [result.losses.cpu()[predictions] for predictions in batch.predictions]
        weights = [weight for weight in policy.parameters() if weight.requires_grad]
        gradients = [local_shard(weight.grad).flatten() for weight in weights if weight.grad is not None]
        self._unused = len(gradients) < len(weights)
        sampled = torch.cat([each[:: len(each) // _SAMPLED_GRADIENTS | 1].float() for each in gradients])
        policy.zero_grad()
        return torch.cat(losses), sampled.cpu()

    def _errors(self, outcome: tuple[Tensor, Tensor]) -> np.ndarray:
        pairs = zip(outcome, self._reference, strict=True)
        return np.array(
            [float((found - right).norm() / right.norm().clamp(min=1e-12)) for found, right in pairs]
        )

    @cached_property
    def _rounding(self) -> np.ndarray:
        """How far the model's own results move when it batches, and its inputs are off by a rounding step."""
        step, generator = torch.finfo(self._precision).eps, torch.Generator().manual_seed(0)

        def jolt(embedded: Tensor) -> Tensor:
            noise = step * torch.randn(embedded.shape, generator=generator).to(embedded.device)
            return (embedded * (1 + noise)).to(embedded.dtype)

        self._policy.use_paths([])
        # The long example runs alone, since padding the others to its length would take much memory.
        with self._embeddings_changed(jolt):
            return self._errors(
                self._run([self._examples[:2], *([each] for each in self._examples[2:])], "padded")
            )

    def _leak(self, packing: Packing) -> str | None:
        """Exact in any precision: the last example's loss has no gradient at another example's tokens."""
        if packing == "padded":
            return None
        paths = build_tree(self._examples, share=packing == "tree").paths
        last = max(range(len(paths)), key=lambda index: paths[index][-1])
        batch = collate(self._examples, packing)
        weights = torch.zeros_like(batch.weights)
        weights[batch.predictions[last]] = self._loss_scale
        taps = []

        def tap(embedded: Tensor) -> Tensor:
            taps.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + taps[-1]

        with self._embeddings_changed(tap):
            self._policy(replace(batch, weights=weights).to(self._policy.device)).total.backward()
        assert taps[0].grad is not None
        reached = taps[0].grad[0].abs().sum(-1).nonzero().flatten().tolist()
        return None if set(reached) <= set(paths[last].tolist()) else "one example could see another"

    def _hidden_limit(self, packing: Packing) -> str | None:
        """A limit that a model applies only through its mask would not show in examples as short as these."""
        config, attention = self._policy.model.config.get_text_config(), self._policy.tree_attention
        if packing != "padded" and getattr(config, "attention_chunk_size", None):
            return "the model attends in chunks"
        window = getattr(config, "sliding_window", None) or 0
        slides = window and "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        passed_on = any(kind.window for kind in attention.kinds)
        if packing == "tree" and slides and window < self._longest and not passed_on:
            return "the model keeps its sliding window in its mask"
        return None

    def _long_rows(self, packing: Packing) -> str | None:
        """The kernels alone, on rows too long to put through the whole model twice."""
        policy = self._policy
        kinds = sorted(policy.tree_attention.kinds) if packing == "tree" else []
        faults = (kernel_fault(kind, self._longest, policy.device, policy.dtype) for kind in kinds)
        return next(filter(None, faults), None)

    @contextmanager
    def _embeddings_changed(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self._policy.model.get_input_embeddings().register_forward_hook(
            lambda _, __, output: change(output)
        ):
            yield


def _is_finite(outcome: tuple[Tensor, Tensor]) -> bool:
    return all(bool(each.isfinite().all()) for each in outcome)


def _why_not_finite(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return 'This model\'s own forward pass overflows in fp16. Set train.precision = "bf16" or "fp32".'
    return (
        "This model's own forward pass gives NaN or infinity. Its weights may be damaged: fetch them again."
    )


@contextmanager
def _trial_weights(policy: Policy) -> Iterator[None]:
    """No dropout, and noise in weights that start at zero, without which a wrong LoRA path would pass."""
    was_training = policy.training
    trainable = [local_shard(weight.detach()) for weight in policy.parameters() if weight.requires_grad]
    zeros = [weight for weight in trainable if weight.ndim > 1 and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(0.01 * torch.randn(weight.shape, generator=generator))
        policy.eval()
        with using_random_state(policy.device):
            yield
    finally:
        for weight in zeros:
            weight.zero_()
        policy.zero_grad()
        policy.train(was_training)
