"""How a trained model expects to be prompted."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Prompting:
    """How the trained model expects to be asked. It is saved with the result."""

    style: Literal["chat", "completion", "text"]
    stop_token_ids: list[int]  # what ends an answer: the end-of-turn token first, then EOS
    system: str | None = None  # the system prompt, where every trained chat has the same one
    separator: str | None = None  # `data.separator`, for the completion style
