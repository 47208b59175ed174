"""Measure how far an export's next-token probabilities are from the trained model's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from looptrain.errors import LooptrainError
from looptrain.terminal import say, warn

TOP_TOKENS = 64  # compared at each position, since servers report only the likeliest tokens
_ANSWER_TOKENS = 16  # compared at the start of each reference answer

# The mean KL divergence, in nats a token, that rounding to each type may cause. Rounding hurts small models
# most, so each limit is several times what SmolLM2-135M shows. docs/export.md has the measurements.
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
Predict = Callable[[list[int]], dict[int, float]]


@dataclass(frozen=True)
class CheckCase:
    """A held-out prompt, and what the trained model predicts along the start of its reference answer."""

    prompt: list[int]
    answer: list[int]
    log_probs: torch.Tensor  # one row for each token of the answer


@dataclass
class Checks:
    """Compares an export with the trained model, and records each check that passed or was skipped."""

    cases: list[CheckCase]
    trained_rounding: float  # added to each limit, since the trained model's predictions are rounded too
    record: list[str] = field(default_factory=list)

    @property
    def prompts(self) -> list[list[int]]:
        return [case.prompt for case in self.cases]

    def passed(self, message: str) -> None:
        self.record.append(f"checked: {message}")
        say(self.record[-1])

    def skipped(self, message: str) -> None:
        self.record.append(f"not checked: {message}")
        warn(self.record[-1])

    def compare_model(self, model: PreTrainedModel, stored_as: str) -> None:
        """Check an export that Transformers has loaded. Raises LooptrainError if it differs too much."""
        pairs = []
        for case in self.cases:
            top = log_probs_of(model, case.prompt, case.answer).topk(min(TOP_TOKENS, model.config.vocab_size))
            for trained, ids, values in zip(case.log_probs, top.indices, top.values, strict=True):
                pairs.append((trained, dict(zip(ids.tolist(), values.tolist(), strict=True))))
        self._pass_or_fail("Transformers", stored_as, pairs)

    def compare_server(self, program: str, predict: Predict, stored_as: str) -> None:
        """Check an export that `program` serves. Raises LooptrainError if it differs too much."""
        pairs = [
            (trained, predict(case.prompt + case.answer[:position]))
            for case in self.cases
            for position, trained in enumerate(case.log_probs)
        ]
        self._pass_or_fail(program, stored_as, [pair for pair in pairs if pair[1]])

    def _pass_or_fail(
        self, program: str, stored_as: str, pairs: list[tuple[torch.Tensor, dict[int, float]]]
    ) -> None:
        if not pairs:
            self.skipped(f"the predictions in {program}, because it gave no probabilities for any prompt")
            return
        difference = sum(divergence(*pair) for pair in pairs) / len(pairs)
        same = sum(int(trained.argmax()) == max(top, key=top.__getitem__) for trained, top in pairs)
        limit = KL_LIMITS[stored_as] + self.trained_rounding
        outcome = (
            f"{stored_as} in {program} differs from the trained model by {difference:.2g} nats a token "
            f"(limit {limit:.2g}), with the same likeliest token at {same} of {len(pairs)} positions"
        )
        if not difference <= limit:  # a NaN fails too
            remedy = " Try a type with more bits, such as --type F16." if stored_as.startswith("Q") else ""
            raise LooptrainError(f"The export failed its check and was not kept: {outcome}.{remedy}")
        self.passed(outcome)


def make_checks(model: PreTrainedModel, rows: list[dict[str, list[int]]], quantization: str) -> Checks:
    """Record the trained model's predictions on the rows of prompts.json, before a merge changes it."""
    cases = []
    for row in rows:
        if answer := row["reference"][:_ANSWER_TOKENS]:
            cases.append(CheckCase(row["prompt"], answer, log_probs_of(model, row["prompt"], answer)))
    dtypes = {dtype_name(weight.dtype) for weight in model.parameters() if weight.is_floating_point()}
    return Checks(cases, max(KL_LIMITS.get(name, 0.0) for name in {*dtypes, quantization}))


@torch.no_grad()
def log_probs_of(model: PreTrainedModel, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """The log-probabilities of the whole vocabulary at each token of the answer."""
    logits = model(
        input_ids=torch.tensor([prompt + answer[:-1]], device=model.device), use_cache=False
    ).logits
    return logits[0, -len(answer) :].float().log_softmax(-1).cpu()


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
