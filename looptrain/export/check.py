"""Measure how far an export's next-token probabilities are from the trained model's."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from looptrain.data.example import PlacedImages
from looptrain.data.render.processor import ImageProcessor
from looptrain.errors import LooptrainError
from looptrain.kernels.recurrence.tree_recurrence import without_gpu_kernels
from looptrain.model.vision.tower import pixel_inputs
from looptrain.runs.predictions import CheckCase, Show, log_probs_of, no_images
from looptrain.terminal import progress, say, warn

TOP_TOKENS = 64  # compared at each position, since servers report only the likeliest tokens
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}

# The mean KL divergence, in nats a token, that rounding to each type may cause. Rounding hurts small models
# most, so each limit is several times what SmolLM2-135M shows.
KL_LIMITS = {
    "float32": 0.0,
    "float16": 0.002,
    "bfloat16": 0.01,
    "int8": 0.1,  # bitsandbytes rounds the activations too, which no export does
    "F16": 0.002,
    "Q8_0": 0.02,
    "Q6_K": 0.05,
    "Q5_K_M": 0.15,
    "Q5_K_S": 0.15,
    "Q4_K_M": 0.4,
    "Q4_K_S": 0.4,
    "Q4_0": 0.7,
    "Q3_K_M": 1.0,
    "Q2_K": 2.0,
}

# Asks a server for the log-probabilities of the likeliest tokens after these ids. Empty if it gives none.
Predict = Callable[[list[int], PlacedImages], dict[int, float]]


class Agreement(NamedTuple):
    difference: float  # the mean KL divergence
    same: int  # positions with the same likeliest token
    positions: int
    left_out: int  # positions that the mean leaves out


@dataclass
class Checks:
    """Compares an export with the trained model, and records each check that passed or was skipped."""

    cases: list[CheckCase]
    trained_rounding: float  # added to each limit, since the trained model's predictions are rounded too
    record: list[str] = field(default_factory=list)
    has_experts: bool = False
    # The cases recomputed in float32. That is slow, so it is called only when a comparison fails.
    unrounded: Callable[[], list[CheckCase] | None] = lambda: None
    processor: ImageProcessor | None = None  # the export's own, if the run had images
    prompts: list[list[int]] = field(default_factory=list)  # whole, unlike those of the cases

    def passed(self, message: str) -> None:
        self.record.append(f"checked: {message}")
        say(self.record[-1])

    def skipped(self, message: str) -> None:
        self.record.append(f"not checked: {message}")
        warn(self.record[-1])

    def predictions_of(self, model: PreTrainedModel) -> list[dict[int, float]]:
        """The model's likeliest tokens at each position of the cases."""
        tops = []
        with progress("Checking the export", len(self.cases), "prompt") as advance:
            for case in self.cases:
                tops += likeliest(predict_case(model, case, self.processor))
                advance(1)
        return tops

    def compare_server(self, program: str, predict: Predict, stored_as: str) -> None:
        """Check the predictions of a running server. Raises LooptrainError if it differs too much."""
        tops = []
        with progress(f"Checking the export in {program}", len(self.cases), "prompt") as advance:
            for case in self.cases:
                tops += [
                    predict(case.prompt + case.answer[:at], case.images) for at in range(len(case.answer))
                ]
                advance(1)
        images = [case.images for case in self.cases for _ in case.answer]
        if self.processor and not any(top for top, shown in zip(tops, images, strict=True) if shown):
            raise check_failed(f"none of the run's prompts with images could be sent to {program}")
        self.compare(program, stored_as, tops)

    def compare_tokenization(self, claim: str, matches: list[bool]) -> None:
        """Record how many texts a server tokenizes as training did. Raises if half or more differ."""
        outcome = f"{claim} for {sum(matches)} of {len(matches)} texts"
        # A few mismatches pass, since llama.cpp splits rare characters differently. A wrong file fails most.
        if sum(matches) <= len(matches) / 2:
            raise check_failed(outcome)
        self.passed(outcome)

    def measure(self, cases: list[CheckCase], tops: list[dict[int, float]]) -> Agreement:
        """Compare the cases with a model's likeliest tokens at each of their positions, where it has any."""
        rows = (row for case in cases for row in case.log_probs)
        pairs = [(row, top) for row, top in zip(rows, tops, strict=True) if top]
        each = torch.tensor([divergence(*pair) for pair in pairs])
        # Rounding sends a few tokens to other experts, which moves those predictions far. A fault moves most.
        left_out = len(pairs) // 4 if self.has_experts and not each.isnan().any() else 0
        same = sum(int(row.argmax()) == max(top, key=top.__getitem__) for row, top in pairs)
        kept = each.sort().values[: len(pairs) - left_out]
        return Agreement(float(kept.mean()), same, len(pairs), left_out)

    def compare(self, program: str, stored_as: str, tops: list[dict[int, float]]) -> None:
        """Record that these predictions pass, or raise LooptrainError."""
        if not any(tops):
            self.skipped(f"the predictions in {program}, because it gave no probabilities for any prompt")
            return
        limit = KL_LIMITS[stored_as] + self.trained_rounding
        found, reference = self.measure(self.cases, tops), "the trained model"
        if found.difference > limit and (exact := self.unrounded()):
            found, reference = self.measure(exact, tops), "the trained model, run in float32,"
        outcome = (
            f"{stored_as} in {program} differs from {reference} by {found.difference:.2g} nats a token "
            f"(limit {limit:.2g}), with the same likeliest token at {found.same} of "
            f"{found.positions} positions"
        )
        if with_images := sum(bool(case.images) for case in self.cases):
            outcome += f"; {with_images} of the {len(self.cases)} prompts have images"
        if found.left_out:
            outcome += f"; the {found.left_out} that differ most are left out, as rounding reroutes experts"
        if not found.difference <= limit:  # a NaN fails too
            if stored_as.startswith("Q"):
                outcome += ". Try a type with more bits, such as --type F16"
            raise check_failed(outcome)
        self.passed(outcome)


def check_failed(outcome: str) -> LooptrainError:
    return LooptrainError(f"The export failed its check and was not kept: {outcome}.")


def likeliest(log_probs: torch.Tensor) -> list[dict[int, float]]:
    """The likeliest tokens of each row, as a server would give them."""
    top = log_probs.topk(min(TOP_TOKENS, log_probs.shape[-1]))
    rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [dict(zip(ids, values, strict=True)) for ids, values in rows]


class _Float32Products(TorchDispatchMode):
    """Computes 16-bit matrix products in float32 and rounds the result, since most CPUs are slow at them."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in _PRODUCTS and args[0].dtype in (torch.float16, torch.bfloat16):
            return operation(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return operation(*args, **kwargs or {})


def with_pixels(model: PreTrainedModel, processor: ImageProcessor | None) -> Show:
    """Show images as any user of the model does: through its processor and its own forward pass."""
    if not processor:
        return no_images
    return lambda input_ids, images: nullcontext(pixel_inputs(model, processor, input_ids, images))


def predict_case(
    model: PreTrainedModel, case: CheckCase, processor: ImageProcessor | None = None
) -> torch.Tensor:
    with _Float32Products(), without_gpu_kernels(model):
        return log_probs_of(model, case.prompt, case.answer, case.images, with_pixels(model, processor))


def divergence(trained: torch.Tensor, exported: dict[int, float]) -> float:
    """KL(trained || exported). The tokens that `exported` does not list count together as one."""
    p = trained[list(exported)].double().exp()
    q = torch.tensor(list(exported.values()), dtype=torch.float64).exp()
    floor = 1e-6  # the unlisted tokens' probability is 1 minus a sum, so anything smaller is rounding error
    p, q = (torch.cat([side, (1 - side.sum()).clamp(min=floor)[None]]) for side in (p, q))
    value = float(torch.xlogy(p, p / q.clamp(min=1e-30)).sum())
    return value if math.isnan(value) else max(value, 0.0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
