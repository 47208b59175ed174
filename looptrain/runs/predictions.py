"""What the trained model predicts on a few fixed examples. Every export is compared with that."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from looptrain.errors import InputError, LooptrainError
from looptrain.storage.files import remedy_for, write_bytes

_ANSWER_TOKENS = 16  # how much of each reference answer is used
_STORED_TOKENS = 512  # at each position; eight times as many as an export is compared on


@dataclass(frozen=True)
class CheckCase:
    """A held-out prompt, and what the trained model predicts along the start of its reference answer."""

    prompt: list[int]
    answer: list[int]
    log_probs: Tensor  # one row for each token of the answer


def predict_cases(model: Any, rows: Sequence[dict[str, list[int]]]) -> list[CheckCase]:
    """The model's predictions on the rows of prompts.json."""
    pairs = [(row["prompt"], row["reference"][:_ANSWER_TOKENS]) for row in rows if row["reference"]]
    cases = [CheckCase(prompt, answer, log_probs_of(model, prompt, answer)) for prompt, answer in pairs]
    if any(case.log_probs.isnan().any() for case in cases):
        raise LooptrainError("The model's logits are not finite on the run's own prompts")
    return cases


@torch.no_grad()
def log_probs_of(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """The log-probabilities of the whole vocabulary at each token of the answer."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    can_skip = "logits_to_keep" in inspect.signature(inner.forward).parameters
    options = {"logits_to_keep": len(answer)} if can_skip else {}
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits: Tensor = model(input_ids=ids, use_cache=False, **options).logits
    return logits[0, -len(answer) :].float().log_softmax(-1).cpu()


def write_predictions(file: Path, cases: Sequence[CheckCase]) -> None:
    """Store the likeliest tokens at each position, since a whole vocabulary would take tens of megabytes."""
    tensors: dict[str, Tensor] = {}
    for number, case in enumerate(cases):
        vocabulary = case.log_probs.shape[-1]
        top = case.log_probs.topk(min(_STORED_TOKENS, vocabulary))
        tensors |= {
            f"{number}.prompt": torch.tensor(case.prompt, dtype=torch.int32),
            f"{number}.answer": torch.tensor(case.answer, dtype=torch.int32),
            f"{number}.vocabulary": torch.tensor(vocabulary),
            f"{number}.ids": top.indices.int(),
            f"{number}.log_probs": top.values,
        }
    try:
        write_bytes(file, save(tensors))
    except OSError as error:
        raise LooptrainError(
            f"Could not write {file}: {error}. {remedy_for(error)}, and run the same command again."
        ) from None


def read_predictions(file: Path) -> list[CheckCase]:
    """The stored cases. The tokens that were not stored share the remaining probability equally."""

    def case(number: int) -> CheckCase:
        ids, top = tensors[f"{number}.ids"], tensors[f"{number}.log_probs"]
        vocabulary = int(tensors[f"{number}.vocabulary"])
        rest = (1 - top.double().exp().sum(-1, keepdim=True)).clamp(min=0)
        each = rest / max(1, vocabulary - top.shape[-1])
        log_probs = each.log().float().repeat(1, vocabulary).scatter(1, ids.long(), top)
        return CheckCase(
            tensors[f"{number}.prompt"].tolist(), tensors[f"{number}.answer"].tolist(), log_probs
        )

    try:
        tensors = load(file.read_bytes())
        return [case(number) for number in range(sum(key.endswith(".prompt") for key in tensors))]
    except (SafetensorError, KeyError, RuntimeError):
        raise InputError(
            f"{file} is damaged. Put back a copy, or delete it to export without comparing with it."
        ) from None
