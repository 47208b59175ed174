"""The table of formats. To add one, write a function that returns a record, and list it in FORMATS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from looptrain.data.formats.chats import Fields, calls, chat, holds_a_chat, is_squad, pair, preference, squad
from looptrain.data.formats.openassistant import flat_message, nested_tree, trees_to_chats
from looptrain.data.formats.records import Record
from looptrain.data.formats.texts import TOKEN_LISTS, join_continued_rows, segments, text, tokenized
from looptrain.data.read.cells import is_blank
from looptrain.data.read.known_columns import ABSENT, ANSWERS, CAPTIONS, PROMPTS, TEXTS

# For each field, such as `prompt`, the column names that are accepted, in lower case with underscores.
ColumnNames = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Format:
    """A set of columns, and how a row that has them becomes a record."""

    name: str
    priority: int  # the lowest that fits is chosen; a tie stops the run
    to_record: Callable[[Fields], Record]  # raises RowError for a broken row
    required: ColumnNames
    optional: ColumnNames = field(default_factory=dict)
    # Checks a row's values, if the column names are too common to identify the format.
    fits: Callable[[Fields, dict[str, str]], bool] | None = None
    combine_rows: Callable[[Iterator[Record]], Iterator[Record]] = iter  # merges rows that form one example

    @property
    def fields(self) -> ColumnNames:
        # `weight` must be named in data.columns, since a column of that name may hold kilograms.
        return self.required | self.optional | {"weight": ()}


def _own_names(*fields: str) -> ColumnNames:
    """Fields whose column has the field's own name."""
    return {name: (name,) for name in fields}


def _answer_names(*words: str) -> tuple[str, ...]:
    """Names for one of two answers, such as `chosen_response`, `response_chosen` and `response1`."""
    nouns = ("response", "answer", "completion", "output", "reply", "text")
    return tuple(name for w in words for n in nouns for name in (f"{w}_{n}", f"{n}_{w}", f"{n}{w}"))


def _has_images(fields: Fields, _columns: dict[str, str]) -> bool:
    return fields.get("images", ABSENT) is not ABSENT and not is_blank(fields["images"])


LAST_RESORT = 7  # the priority of formats that are tried only if no other fits
# These are not always the answer, so they count only if `data.prompt` is set or the rows list options.
LIKELY_ANSWERS: tuple[str, ...] = ("correct", "correct_answer", "correct_option", "answer_key", "answerkey")
LIKELY_ANSWERS += ("label", "gold", "cop", "answer_idx", "answer_index", "right_answer")
_ANY_PROMPT = ("instruction", *PROMPTS)

# Optional fields. Sound and video are listed so that such a row is refused, and not trained without it.
MEDIA: ColumnNames = {
    "images": ("images", "image"),
    "audio": ("audios", "audio"),
    "video": ("videos", "video"),
}
_CHAT = MEDIA | {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
    "tool_config": ("tool_config", "toolconfig"),
    "documents": ("documents",),
    "template_kwargs": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
}
_PAIR = _CHAT | {
    "history": ("history",),
    "context": ("input", "context", "passage", "article", "choices"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "options": (),  # detected by their values: see options.py
}
_PREFERENCE = _PAIR | {"prompt": (*_ANY_PROMPT, "conversations")}
_CAPTIONS = _PAIR | {"prompt": _ANY_PROMPT}
_RESPONSES = {"system": (*_CHAT["system"], "instructions")}  # as OpenAI's Responses API has it
_SQUAD = _CHAT | {"context": ("context", "passage", "paragraph")}
_TOKENS = _own_names(*TOKEN_LISTS[1:], "weights", "row_weight", "split", "continues", "side", "images")
_OASST = _own_names("parent_id", "deleted", "review_result")

_SIDES: ColumnNames = {
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
_BETTER = ("chosen", "preferred", "accepted", "better", "good", "winning")
_WORSE = ("rejected", "dispreferred", "non_preferred", "worse", "bad", "losing")
_RARE_SIDES = {
    "chosen": (*_BETTER, *_answer_names(*_BETTER), "response_j"),
    "rejected": (*_WORSE, *_answer_names(*_WORSE), "response_k"),
}
_COMPARISONS = [
    {"prompt": _ANY_PROMPT, "winner": ("winner",), "answer_a": _answer_names(a), "answer_b": _answer_names(b)}
    for a, b in (("a", "b"), ("0", "1"), ("1", "2"))
]
_INPUT_OUTPUT = {"prompt": ("input", "inputs", "context"), "completion": ANSWERS}

FORMATS = (
    Format("tokenized", 0, tokenized, _own_names("input_ids"), _TOKENS, combine_rows=join_continued_rows),
    Format("oasst", 0, flat_message, _own_names("message_id", "role", "text"), _OASST, None, trees_to_chats),
    Format("oasst_trees", 0, nested_tree, _own_names("message_tree_id", "prompt"), {}, None, trees_to_chats),
    Format("preference", 1, preference, _SIDES, _PREFERENCE),
    Format("squad", 1, squad, {"prompt": ("question",), "answers": ("answers", "answer")}, _SQUAD, is_squad),
    Format("messages", 2, chat, {"messages": ("messages", "conversation", "chat", "dialog")}, _CHAT),
    Format("sharegpt", 2, chat, {"messages": ("conversations",)}, _CHAT),
    Format("alpaca", 2, pair, {"prompt": ("instruction",), "completion": ANSWERS}, _PAIR),
    Format("prompt_completion", 2, pair, {"prompt": PROMPTS, "completion": ANSWERS}, _PAIR),
    Format("input_output", 3, pair, _INPUT_OUTPUT, _PAIR | _RESPONSES),
    Format("source_target", 4, pair, {"prompt": ("source", "src"), "completion": ("target", "tgt")}, _CHAT),
    Format(
        "summary",
        4,
        pair,
        {"prompt": ("article", "document", "dialogue"), "completion": ("summary",)},
        {"images": ()},
    ),
    Format("captions", 4, pair, {"completion": (*ANSWERS, *CAPTIONS)}, _CAPTIONS, _has_images),
    Format("segments", 4, segments, _own_names("segments")),
    Format("text", 5, text, {"text": TEXTS}, MEDIA),
    Format("tool_calls", 6, calls, {"prompt": _ANY_PROMPT, "tool_calls": ("tool_calls",)}, _PAIR),
    Format("gemini", 6, chat, {"messages": ("contents",)}, _CHAT, holds_a_chat),
    Format("responses", 6, chat, {"messages": ("input", "items")}, _CHAT | _RESPONSES, holds_a_chat),
    Format("turns", 6, chat, {"messages": ("turns", "dialogue")}, _CHAT, holds_a_chat),
    Format("preference", LAST_RESORT, preference, _RARE_SIDES, _PREFERENCE),
    *(Format("comparison", LAST_RESORT, preference, names, _PAIR) for names in _COMPARISONS),
)
PREFERENCE_FORMATS = ("preference", "comparison")
TREE_FORMATS = ("oasst", "oasst_trees")
