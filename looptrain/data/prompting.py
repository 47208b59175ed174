"""How a trained model expects to be prompted."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Prompting:
    """How to prompt the trained model and when to stop generating. It is saved with the model."""

    style: Literal["chat", "completion", "text"]
    stop_token_ids: list[int]  # what ends an answer: the end-of-turn token first, then EOS
    system: str | None = None  # the system prompt, if every trained chat has the same one
    separator: str | None = None  # `data.separator`, for the completion style
    tools: list[dict[str, Any]] = field(default_factory=list)  # the first distinct ones in the rows
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # those of the config, or of every chat
