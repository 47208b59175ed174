"""Greedy answers to prompts that are already tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from looptrain.errors import InputError
from looptrain.runtime.torch_settings import without_cudnn_attention


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[list[int]],
    stop_token_ids: list[int],
    max_new_tokens: int,
    streamer: Any = None,
) -> list[list[int]]:
    """Generate greedily for one batch of prompts. Each answer includes its stop token, if it reached one."""
    width = max(len(prompt) for prompt in prompts)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and width >= limit:
        raise InputError(f"The prompt has {width} tokens, and the model takes {limit}. Shorten it.")
    padded = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    with without_cudnn_attention():
        output = model.generate(
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
            max_new_tokens=min(max_new_tokens, limit - width) if limit else max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=stop_token_ids or None,
            pad_token_id=stop_token_ids[0] if stop_token_ids else 0,
            use_cache=True,
            streamer=streamer,
        )
    return [_until_stop(answer, stop_token_ids) for answer in output[:, width:].tolist()]


def _until_stop(tokens: list[int], stop_token_ids: list[int]) -> list[int]:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stop_token_ids), len(tokens))
    return tokens[:end]
