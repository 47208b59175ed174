"""The model's own `generate`: the reference for the sampler's probe, and its fallback."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from looptrain.errors import InputError, cause_of
from looptrain.inference.sampling import Choose
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.torch_settings import without_cudnn_attention


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[list[int]], rooms: Sequence[int], stop_ids: list[int], choose: Choose
) -> list[list[int]]:
    """As `decode`. `generate` has one limit for a whole batch, so each size of room gets a call."""
    answers: dict[int, list[int]] = {}
    for room in sorted(set(rooms)):
        rows = [row for row, own in enumerate(rooms) if own == room]
        answers |= zip(rows, _generate(model, prompts, rows, room, stop_ids, choose), strict=True)
    return [_until_stop(answers[row], stop_ids) for row in range(len(prompts))]


def _generate(
    model: Any, prompts: Sequence[list[int]], rows: list[int], room: int, stop_ids: list[int], choose: Choose
) -> list[list[int]]:
    width = max(len(prompts[row]) for row in rows)
    padded = [[0] * (width - len(prompts[row])) + prompts[row] for row in rows]
    attention_mask = [[0] * (width - len(prompts[row])) + [1] * len(prompts[row]) for row in rows]

    def leave_only_the_chosen(input_ids: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits, rows, input_ids.shape[1] - width)
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0)

    with without_cudnn_attention(), _without_own_settings(model), _explaining_failure(model):
        output = model.generate(
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
            max_new_tokens=room,
            do_sample=False,
            logits_processor=LogitsProcessorList([leave_only_the_chosen]),
            eos_token_id=stop_ids or None,
            pad_token_id=stop_ids[0] if stop_ids else 0,
            use_cache=True,
        )
    return list(output[:, width:].tolist())


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """Set the model's generation config aside, whose penalties or beams would change the answers."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own


@contextmanager
def _explaining_failure(model: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"model.name: {model.config.model_type} cannot generate here, since its own `generate` fails "
            f"({cause_of(error)}). To train it without answers, set eval.samples = 0 and no eval.scores."
        ) from None


def _until_stop(tokens: list[int], stop_token_ids: list[int]) -> list[int]:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stop_token_ids), len(tokens))
    return tokens[:end]
