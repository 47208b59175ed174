"""The rows of the embeddings and the head that LoRA trains in full: added tokens, and unlearnt end tokens."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from looptrain.data.prepare import PreparedData

TOKEN_ROWS = "token_rows"  # the key of their ids in a run's signature
# Tokens that never occur get the same gradient, so their rows end up almost equal. As a share of its length,
# <|im_end|>'s row is 0.014 from the nearest other row in SmolLM2-135M, and 0.14 in the Instruct model.
_SAME_ROW = 0.05
_ROWS_AT_ONCE = 4096


def end_tokens(data: PreparedData) -> list[int]:
    """The tokens that end the trained answers, and any trained tool calls."""
    first, *others = data.prompting.stop_token_ids
    after_calls = [token for token in others if token != data.tokenizer.eos_token_id]
    return [first, *after_calls] if data.prompting.tools else [first]


@torch.no_grad()
def has_unlearnt_row(model: Any, token: int) -> bool:
    """Whether the head's row for this token is zero, or cannot be told from another token's."""
    head: Tensor = model.get_output_embeddings().weight
    if not head.is_floating_point() or token >= len(head):
        return False
    row = head[token].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    return int((distances <= _SAME_ROW * row.norm()).sum()) > 1 or not row.any()


def trained_rows(model: Any) -> list[int]:
    """The tokens whose rows the model's adapter trains one by one."""
    rows = getattr(getattr(model, "active_peft_config", None), "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def can_learn_to_predict(adapted: Any, token: int) -> bool:
    """Whether the adapter can change the head's row for this token."""
    head = adapted.get_output_embeddings()
    if isinstance(head, LoraLayer | ModulesToSaveWrapper):
        return True
    return token in trained_rows(adapted) and any(weight.requires_grad for weight in head.parameters())
