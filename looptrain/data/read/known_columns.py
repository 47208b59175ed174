"""The names by which a reader finds a table's header, or the list of rows in a JSON file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal")
# The two sides of an exchange that is saved as one object, such as {"human": ..., "assistant": ...}.
ASKING_KEYS = frozenset(("human", "user", "instruction", "prompt", "question", "query", "q", "input"))
ANSWERING_KEYS = frozenset(
    ("assistant", "bot", "gpt", "ai", "model", "output", "response", "completion", "answer", "a", "reply")
)
_LONGEST_NAME = 200  # a longer cell is data, and is kept out of the cache of `normalized`


@dataclass(frozen=True)
class KnownColumns:
    """The headers that can be trained on. Readers get this list, and know nothing else about formats."""

    # Each header is a list of required columns, and each column is the set of names that it may have.
    headers: list[list[frozenset[str]]]
    # Names such as `text`, which are a valid header alone but also turn up as values and in metadata.
    generic_names: tuple[str, ...] = ()

    def match(self, names: Iterable[str], *, ignore_generic: bool = False) -> bool:
        """Whether `names` has every required column of some header."""
        present = {normalized(name) for name in names if len(name) < _LONGEST_NAME}
        if ignore_generic:
            present.difference_update(self.generic_names)
        return any(all(column & present for column in header) for header in self.headers)

    def count(self, names: Iterable[str]) -> int:
        """How many of `names` are a column of some header."""
        present = {normalized(name) for name in names if len(name) < _LONGEST_NAME}
        return len(present & {name for header in self.headers for column in header for name in column})


@lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """A column's name in lower case with underscores, so that ` System Prompt` equals `system_prompt`."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff\u200b").casefold())


def is_group_id(name: str) -> bool:
    """Whether a column's name says that it tells which chat or document a row is from."""
    groups = "conversation|conv|chat|dialog|dialogue|session|thread|document|doc"
    return bool(re.fullmatch(f"({groups})_?id", normalized(name)))


def is_message(value: Any) -> bool:
    """Whether a value is a chat message. One with an id is not: OpenAssistant saves those as rows."""
    if not isinstance(value, dict) or "parent_id" in value or "message_id" in value:
        return False
    keys = {str(key).lower() for key in value}
    return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def is_exchange(value: Any) -> bool:
    """Whether a value is a prompt and its answer in one object."""
    keys = {normalized(str(key)) for key in value} if isinstance(value, dict) else set()
    return keys.isdisjoint(ROLE_KEYS) and not (
        keys.isdisjoint(ASKING_KEYS) or keys.isdisjoint(ANSWERING_KEYS)
    )
