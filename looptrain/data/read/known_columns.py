"""Column names: the usual ones, how they are compared, and dotted paths such as `answers.0.text`.

Readers use the usual names to tell a table's header from a title, and a JSON file's rows from its metadata.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from looptrain.config.schema import SourceSettings
from looptrain.data.read.cells import is_blank, parsed_if_json

PROMPTS: tuple[str, ...] = ("prompt", "question", "query", "q", "problem", "user", "human", "request")
PROMPTS += ("user_input", "input_text")
ANSWERS: tuple[str, ...] = ("completion", "response", "output", "answer", "a", "assistant", "reply")
ANSWERS += ("solution", "target", "outputs", "targets", "bot", "gpt", "output_text", "target_text")
CHATS = ("messages", "conversation", "conversations", "chat", "dialog")
TEXTS = ("text", "content")  # the column of plain text; these words are also common in cells and metadata
CAPTIONS = ("caption", "text", "label", "class")  # beside an image, these are the answer
SQUAD_LISTS = ("paragraphs", "qas")  # an article has paragraphs, and a paragraph has questions
# A line is a usual header if, for one of these entries, it has one of the names for each field.
_USUAL_HEADERS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"prompt": (*PROMPTS, "instruction", "input", "inputs", "context"), "completion": ANSWERS},
    {"prompt": (*PROMPTS, "instruction"), "completion": ("answers", "tool_calls", "winner")},
    {"prompt": ("source", "src"), "completion": ("target", "tgt")},
    {"prompt": ("article", "document", "dialogue"), "completion": ("summary",)},
    {"images": ("image", "images", "file_name"), "completion": (*ANSWERS, *CAPTIONS)},
    {"chosen": ("chosen", "preferred_output"), "rejected": ("rejected", "non_preferred_output")},
    {"messages": (*CHATS, *TEXTS, "input_ids", "segments", "message_tree_id")},
)

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal")
# The keys of an exchange: a prompt and its answer in one object, such as {"human": ..., "assistant": ...}.
ASKING_KEYS = frozenset(("human", "user", "instruction", "prompt", "question", "query", "q", "input"))
ANSWERING_KEYS = frozenset(
    ("assistant", "bot", "gpt", "ai", "model", "output", "response", "completion", "answer", "a", "reply")
)

ABSENT: Any = object()  # the value of a missing column, since a column may hold None
_BRACKETS = re.compile(r"\[(-?\d+)\]")  # answers[0] is another way to write answers.0
_INDEX = re.compile(r"-?\d{1,9}")
BRACED = re.compile(r"\{\{\{([^{}]+)\}\}\}|\{\{([^{}]+)\}\}|\{([^{}]+)\}")  # {{{name}}}, {{name}} or {name}
_LONGEST_NAME = 200  # a longer cell is data, and not a column name worth caching


@dataclass(frozen=True)
class KnownColumns:
    """The headers that a reader looks for."""

    # Each header is a list of required columns, and each column is the set of names that it may have.
    headers: list[list[frozenset[str]]]

    def match(self, names: Iterable[str], *, ignore_generic: bool = False) -> bool:
        """Whether `names` has every column of some header. With `ignore_generic`, TEXTS do not count."""
        present = _all_normalized(names).difference(TEXTS if ignore_generic else ())
        return any(all(column & present for column in header) for header in self.headers)

    def count(self, names: Iterable[str]) -> int:
        """How many of `names` are a column of some header."""
        return len(_all_normalized(names) & {name for each in self.headers for c in each for name in c})


def expected_columns(settings: SourceSettings) -> KnownColumns:
    """The usual headers, with the columns that the settings name in place of the usual names."""
    # The weight's column is no part of a header, since `eval_path` may lack it.
    columns = {field: path for field, path in settings.columns.items() if path and field != "weight"}
    named = {field: _column_names(path) for field, path in columns.items()}
    if settings.prompt or settings.completion or settings.fields:
        # One of the template's names is enough, so that the header is found and a misspelt name is reported.
        paths = named_paths(settings.prompt) + named_paths(settings.completion) + settings.fields
        headers = [[frozenset().union(*map(_column_names, paths), *named.values()) or frozenset(TEXTS)]]
    else:
        taken = frozenset().union(*named.values())
        usual = ({field: frozenset(names) - taken for field, names in h.items()} for h in _USUAL_HEADERS)
        headers = [list((header | named).values()) for header in usual]
        if len(named) > 1 or "text" in named:
            headers.append(list(named.values()))
    return KnownColumns([*headers, [frozenset(SQUAD_LISTS)]])


def _column_names(path: str) -> frozenset[str]:
    """The names of the column that a path may start at."""
    return frozenset([normalized(path), steps_of(path)[0]])


def _all_normalized(names: Iterable[str]) -> set[str]:
    return {normalized(name) for name in names if len(name) < _LONGEST_NAME}


def named_paths(template: str | None) -> list[str]:
    """The paths that a template such as "{question} {options:A}" may name, before any row is known."""
    names = (found[1] or found[3] for found in BRACED.finditer(template or ""))
    return [re.sub(r"(?<=.):[A01]$", "", name) for name in names if name]


@lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """A column's name in lower case with underscores, so that ` System Prompt` equals `system_prompt`."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff\u200b").casefold())


def is_group_id(name: str) -> bool:
    """Whether a name, such as `conversation_id`, is that of the chat or document that a row is from."""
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


def matching_columns(column: str, names: Collection[str]) -> list[str]:
    """The name that equals `column`, or else those that differ from it only in case and spacing."""
    if column and column in names:
        return [column]
    wanted = normalized(column)
    return [name for name in names if wanted and normalized(name) == wanted]


def root_of(path: str, names: Collection[str]) -> tuple[str, str] | None:
    """The column where a path starts, and the rest of the path. A column's own name may hold dots."""
    if found := matching_columns(path, names):
        return found[0], ""
    head = dotted = _BRACKETS.sub(r".\1", path)
    while head := head.rpartition(".")[0]:
        if (found := matching_columns(head, names)) and (rest := dotted[len(head) + 1 :]):
            return found[0], rest
    return None


def lookup(value: Any, path: str) -> Any:
    """The value at a path, or ABSENT.

    A number picks from a list, and from its end if it is negative. A name picks from each item of a list.
    """
    value = parsed_if_json(value)  # a table's cell holds an object as text
    if isinstance(value, dict):
        if not (root := root_of(path, value)):
            return ABSENT
        return lookup(value[root[0]], root[1]) if root[1] else value[root[0]]
    if not isinstance(value, list):
        return ABSENT
    index, _, rest = path.partition(".")
    if not _INDEX.fullmatch(index):
        items = [lookup(item, path) for item in value]
        return ABSENT if any(item is ABSENT for item in items) else items
    if not -len(value) <= int(index) < len(value):
        return ABSENT
    return lookup(value[int(index)], rest) if rest else value[int(index)]


def is_in(path: str, rows: Iterable[dict[str, Any]]) -> bool:
    """Whether any of the rows has this path, even with a blank value."""
    return any(lookup(row, path) is not ABSENT for row in rows)


def values_at(path: str, rows: Iterable[dict[str, Any]]) -> list[Any]:
    """The values at a path, apart from blank ones."""
    values = (lookup(row, path) for row in rows)
    return [value for value in values if value is not ABSENT and not is_blank(value)]


def steps_of(path: str) -> list[str]:
    """The normalized names and the indexes that a path is made of."""
    return [
        step if _INDEX.fullmatch(step) else normalized(step)
        for step in _BRACKETS.sub(r".\1", path).split(".")
    ]


def includes(outer: str, inner: str) -> bool:
    """Whether the path `outer` contains `inner`, as `a` contains `a.b` and `a.b` contains `a.0.b`."""
    first, second = steps_of(outer), steps_of(inner)
    if not any(map(_INDEX.fullmatch, first)):
        second = [step for step in second if not _INDEX.fullmatch(step)]
    return second[: len(first)] == first
