"""How a trained model expects to be prompted, and how it answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

PROMPTING_FILE = "prompting.json"  # in final/
SCHEMA_FILE = "schema.json"  # in final/, if the trained answers are JSON objects
SHORT_SHARE = 0.9  # answers are classes only if this share is short; a few long names are fine


def is_short(answer: str) -> bool:
    """Whether an answer could be the name of a class."""
    return len(answer.split()) <= 6 and len(answer) <= 60


@dataclass(frozen=True)
class Prompting:
    """How to prompt the trained model and when to stop generating. It is saved with the model."""

    style: Literal["chat", "completion", "text"]
    stop_token_ids: list[int]  # what ends an answer: the end-of-turn token first, then EOS
    system: str | None = None  # the system prompt, if every trained chat has the same one
    separator: str | None = None  # `data.separator`, for the completion style
    tools: list[dict[str, Any]] = field(default_factory=list)  # the first distinct tools in the rows
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # from the config, or all chats
    # The text of `data.prompt` around each use of its one column. Empty unless all sources share it.
    form: list[str] = field(default_factory=list)
    # How the image processor differs from the base's. None if no row had an image.
    image_settings: dict[str, Any] | None = None
    needs_images: bool = False  # every trained prompt had one

    def in_form(self, message: str) -> str:
        """`data.prompt`, filled in with a user's message."""
        return message.join(self.form) if self.form else message

    def messages_in_form(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            each | {"content": self.in_form(each["content"])} if each["role"] == "user" else each
            for each in messages
        ]


@dataclass(frozen=True)
class Task:
    """What the trained answers have in common. The run folder stores it."""

    labels: dict[str, list[int]] = field(default_factory=dict)  # each class's tokens, with the stop token
    schema: dict[str, Any] | None = None  # if the answers are JSON objects
