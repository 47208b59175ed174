"""Answering with Transformers' `generate`: the reference for the sampler's probe, and its fallback."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from looptrain.errors import InputError, cause_of
from looptrain.kernels.tree_scope import swapped
from looptrain.model.architecture import unwrapped
from looptrain.model.vision.tower import Tower, pixel_inputs
from looptrain.rollouts.json_schema import Guide, masked
from looptrain.rollouts.sampling import Choose, OnToken, Request, Rollout
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.torch_settings import without_cudnn_attention


@torch.no_grad()
def generate(
    model: Any, requests: Sequence[Request], stop_ids: list[int], choose: Choose, on_token: OnToken = None
) -> list[Rollout]:
    """Answer with the model's own `generate`, in one call for each distinct `max_tokens`."""
    answers: dict[int, Rollout] = {}
    for budget in sorted({each.max_tokens for each in requests}):
        rows = [row for row, each in enumerate(requests) if each.max_tokens == budget]
        batch = [requests[row] for row in rows]
        answers |= zip(rows, _generate(model, batch, stop_ids, choose, on_token), strict=True)
    return [answers[row] for row in range(len(requests))]


@torch.no_grad()
def generate_with_pixels(
    model: Any, tower: Tower, request: Request, stop_ids: list[int], choose: Choose, on_token: OnToken = None
) -> Rollout:
    """Answer one prompt that has images with the model's own `generate`."""
    pixels = pixel_inputs(model, tower.processor, request.prompt, request.images)
    with tower.lent_to(model):
        return _generate(model, [request], stop_ids, choose, on_token, **pixels)[0]


def _generate(
    model: Any, requests: list[Request], stop_ids: list[int], choose: Choose, on_token: OnToken, **inputs: Any
) -> list[Rollout]:
    prompts, budgets, keys, *_ = zip(*requests, strict=True)
    width = max(map(len, prompts))
    padded = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    ends = [len(prompt) - 1 for prompt in prompts]
    noise_keys, last_positions = torch.tensor([keys, ends], device=model.device)
    log_probs: list[Tensor] = []

    def leave_only_the_chosen(tokens: Tensor, logits: Tensor) -> Tensor:
        if guides := [each.guide for each in requests if each.guide]:
            bits = np.stack(list(map(Guide.allowed, guides, tokens[:, width:].tolist())))
            logits = masked(logits, torch.from_numpy(bits).to(logits.device))
        chosen, chosen_log_probs = choose(logits, noise_keys, last_positions + len(log_probs))
        log_probs.append(chosen_log_probs)
        if on_token and not chosen_log_probs[0].isnan():
            on_token(int(chosen[0]))
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0)

    inner = unwrapped(model)
    # The model's generation config is set aside, since its penalties or beams would change the answers.
    plain_config = swapped({(inner, "generation_config"): GenerationConfig()})
    with without_cudnn_attention(), plain_config, _explaining_failure(inner):
        output = GenerationMixin.generate(  # a class's own version may drop the logits processor
            inner,
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
            max_new_tokens=budgets[0],
            do_sample=False,
            logits_processor=LogitsProcessorList([leave_only_the_chosen]),
            eos_token_id=stop_ids or None,
            pad_token_id=stop_ids[0] if stop_ids else 0,
            use_cache=True,
            synced_gpus=False,  # ranks make different numbers of calls, and the sampler keeps them in step
            **inputs,
        )
    rows = zip(output[:, width:].tolist(), torch.stack(log_probs, 1).tolist(), strict=True)
    return [_until_stop(*row, stop_ids) for row in rows]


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


def _until_stop(tokens: list[int], log_probs: list[float], stop_ids: list[int]) -> Rollout:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return Rollout(tokens[:end], log_probs[:end])
