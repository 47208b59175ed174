"""How a trained model expects to be prompted."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Prompting:
    """How to prompt the trained model and when to stop generating. It is saved with the model."""

    style: Literal["chat", "completion", "text"]
    stop_token_ids: list[int]  # what ends an answer: the end-of-turn token first, then EOS
    system: str | None = None  # the system prompt, if every trained chat has the same one
    separator: str | None = None  # `data.separator`, for the completion style
