"""The table of formats. To add one, write a function that returns a record, and list it in FORMATS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from looptrain.data.formats.chats import Fields, chat, pair, preference
from looptrain.data.formats.openassistant import flat_message, nested_tree, trees_to_chats
from looptrain.data.formats.records import Record
from looptrain.data.formats.texts import join_continued_rows, segments, text, tokenized

# For each field, such as `prompt`, the column names that are accepted, in lower case with underscores.
ColumnNames = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Format:
    """A set of columns, and how a row that has them becomes a record."""

    name: str
    priority: int  # the lowest that fits is chosen; if two fit equally, the user is asked
    to_record: Callable[[Fields], Record]  # raises RowError for a broken row
    required: ColumnNames
    optional: ColumnNames = field(default_factory=dict)
    combine_rows: Callable[[Iterator[Record]], Iterator[Record]] = iter  # if an example spans several rows
    notice: str | None = None  # shown whenever the format is used

    @property
    def fields(self) -> ColumnNames:
        return self.required | self.optional


def _own_names(*fields: str) -> ColumnNames:
    """Fields whose column has the field's own name."""
    return {name: (name,) for name in fields}


PROMPTS: tuple[str, ...] = ("prompt", "question", "query", "q", "problem", "user", "human", "request")
PROMPTS += ("user_input", "input_text")
ANSWERS: tuple[str, ...] = ("completion", "response", "output", "answer", "a", "assistant", "reply")
ANSWERS += ("solution", "target", "outputs", "targets", "bot", "gpt", "output_text", "target_text")
TEXTS = ("text", "content")

# Optional fields. Media columns are listed so that a row with media is refused, and not trained without it.
_MEDIA: ColumnNames = {
    "images": ("images", "image"),
    "audio": ("audios", "audio"),
    "video": ("videos", "video"),
}
_CHAT_EXTRAS = _MEDIA | {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
_PAIR_EXTRAS = _CHAT_EXTRAS | {
    "history": ("history",),
    "context": ("input", "context", "passage", "article", "choices"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
}

TEXT_FORMAT = Format("text", 5, text, {"text": TEXTS}, _MEDIA)
_TREES_NOTICE = "messages were rebuilt into threads. Each thread is a row, and each answer is trained once."

FORMATS = (
    Format(
        "tokenized",
        0,
        tokenized,
        _own_names("input_ids"),
        _own_names("labels", "attention_mask", "completion_mask", "assistant_masks", "split", "continues"),
        combine_rows=join_continued_rows,
    ),
    Format(
        "oasst",
        0,
        flat_message,
        _own_names("message_id", "role", "text"),
        _own_names("parent_id", "deleted", "review_result"),
        combine_rows=trees_to_chats,
        notice=_TREES_NOTICE,
    ),
    Format(
        "oasst_trees",
        0,
        nested_tree,
        _own_names("message_tree_id", "prompt"),
        combine_rows=trees_to_chats,
        notice=_TREES_NOTICE,
    ),
    Format(
        "preference",
        1,
        preference,
        {"chosen": ("chosen", "preferred_output"), "rejected": ("rejected", "non_preferred_output")},
        _PAIR_EXTRAS | {"prompt": ("instruction", *PROMPTS, "conversations")},
        notice="these are preference rows. Only the chosen answers are trained.",
    ),
    Format("messages", 2, chat, {"messages": ("messages", "conversation", "chat", "dialog")}, _CHAT_EXTRAS),
    Format("sharegpt", 2, chat, {"messages": ("conversations",)}, _CHAT_EXTRAS),
    Format("alpaca", 2, pair, {"prompt": ("instruction",), "completion": ANSWERS}, _PAIR_EXTRAS),
    Format("prompt_completion", 2, pair, {"prompt": PROMPTS, "completion": ANSWERS}, _PAIR_EXTRAS),
    Format(
        "input_output",
        3,
        pair,
        {"prompt": ("input", "inputs", "context"), "completion": ANSWERS},
        _PAIR_EXTRAS,
    ),
    Format(
        "source_target", 4, pair, {"prompt": ("source", "src"), "completion": ("target", "tgt")}, _CHAT_EXTRAS
    ),
    Format("summary", 4, pair, {"prompt": ("article", "document", "dialogue"), "completion": ("summary",)}),
    Format("segments", 4, segments, _own_names("segments")),
    TEXT_FORMAT,
)
ALIASES = {
    "dolly": "alpaca",
    "question_answer": "prompt_completion",
    "openai": "messages",
    "openassistant": "oasst",
}
