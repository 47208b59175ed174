"""The table of formats. To add one, write a function that returns a record, and list it in FORMATS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from looptrain.data.formats.chats import Fields, calls, chat, is_chat, pair, preference
from looptrain.data.formats.openassistant import flat_message, nested_tree, trees_to_chats
from looptrain.data.formats.records import Record
from looptrain.data.formats.squad import is_squad, squad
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
    # For a format whose column names are too common to tell: whether a row's fields, in these columns, fit.
    fits: Callable[[Fields, dict[str, str]], bool] | None = None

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
# These hold the answer too, but often something else. They count only beside `data.prompt`.
LIKELY_ANSWERS: tuple[str, ...] = ("correct", "correct_answer", "correct_option", "answer_key", "answerkey")
LIKELY_ANSWERS += ("label", "gold", "cop", "answer_idx", "answer_index", "right_answer")
TEXTS = ("text", "content")

# Optional fields. Media columns are listed so that a row with media is refused, and not trained without it.
_MEDIA: ColumnNames = {
    "images": ("images", "image"),
    "audio": ("audios", "audio"),
    "video": ("videos", "video"),
}
CHAT_EXTRAS = _MEDIA | {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
    "tool_config": ("tool_config", "toolconfig"),
    "documents": ("documents",),
    "template_kwargs": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
}
_PAIR_EXTRAS = CHAT_EXTRAS | {
    "history": ("history",),
    "context": ("input", "context", "passage", "article", "choices"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "options": (),  # found by their values: see columns/detect.py
}
_PREFERENCE_EXTRAS = _PAIR_EXTRAS | {"prompt": ("instruction", *PROMPTS, "conversations")}
_SIDES = ("response", "answer", "completion", "output", "reply", "text")
_BETTER = ("chosen", "preferred", "accepted", "better", "good", "winning")
_WORSE = ("rejected", "dispreferred", "non_preferred", "worse", "bad", "losing")
LAST_RESORT = 7  # the priority of names that count only where no other format fits
_PREFERENCE_NOTICE = (
    "these are preference rows. Only the chosen answers are trained. "
    'To learn from the rejected ones too, set method.name = "dpo".'
)
_RESPONSES_SYSTEM = {"system": (*CHAT_EXTRAS["system"], "instructions")}  # as OpenAI's Responses API has it
_TREES_NOTICE = "messages were rebuilt into threads. Each thread is a row, and each answer is trained once."


def _holds_a_chat(fields: Fields, _columns: dict[str, str]) -> bool:
    return is_chat(fields["messages"])


def _side_names(*words: str) -> tuple[str, ...]:
    """Such as `chosen_response`, `response_chosen` and `response1`."""
    forms = ("{word}_{side}", "{side}_{word}", "{side}{word}")
    return tuple(form.format(word=word, side=side) for word in words for side in _SIDES for form in forms)


FORMATS = (
    Format(
        "tokenized",
        0,
        tokenized,
        _own_names("input_ids"),
        _own_names("labels", "attention_mask", "completion_mask", "assistant_masks", "split", "continues")
        | _own_names("side"),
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
        _PREFERENCE_EXTRAS,
        notice=_PREFERENCE_NOTICE,
    ),
    Format(
        "squad",
        1,
        squad,
        {"prompt": ("question",), "answers": ("answers", "answer")},
        CHAT_EXTRAS | {"context": ("context", "passage", "paragraph")},
        fits=is_squad,
    ),
    Format("messages", 2, chat, {"messages": ("messages", "conversation", "chat", "dialog")}, CHAT_EXTRAS),
    Format("sharegpt", 2, chat, {"messages": ("conversations",)}, CHAT_EXTRAS),
    Format("alpaca", 2, pair, {"prompt": ("instruction",), "completion": ANSWERS}, _PAIR_EXTRAS),
    Format("prompt_completion", 2, pair, {"prompt": PROMPTS, "completion": ANSWERS}, _PAIR_EXTRAS),
    Format(
        "input_output",
        3,
        pair,
        {"prompt": ("input", "inputs", "context"), "completion": ANSWERS},
        _PAIR_EXTRAS | _RESPONSES_SYSTEM,
    ),
    Format(
        "source_target", 4, pair, {"prompt": ("source", "src"), "completion": ("target", "tgt")}, CHAT_EXTRAS
    ),
    Format("summary", 4, pair, {"prompt": ("article", "document", "dialogue"), "completion": ("summary",)}),
    Format("segments", 4, segments, _own_names("segments")),
    Format("text", 5, text, {"text": TEXTS}, _MEDIA),
    Format(
        "tool_calls",
        6,
        calls,
        {"prompt": ("instruction", *PROMPTS), "tool_calls": ("tool_calls",)},
        _PAIR_EXTRAS,
    ),
    Format("gemini", 6, chat, {"messages": ("contents",)}, CHAT_EXTRAS, fits=_holds_a_chat),
    Format(
        "responses",
        6,
        chat,
        {"messages": ("input", "items")},
        CHAT_EXTRAS | _RESPONSES_SYSTEM,
        fits=_holds_a_chat,
    ),
    Format("turns", 6, chat, {"messages": ("turns", "dialogue")}, CHAT_EXTRAS, fits=_holds_a_chat),
    Format(
        "preference",
        LAST_RESORT,
        preference,
        {
            "chosen": (*_BETTER, *_side_names(*_BETTER), "response_j"),
            "rejected": (*_WORSE, *_side_names(*_WORSE), "response_k"),
        },
        _PREFERENCE_EXTRAS,
        notice=_PREFERENCE_NOTICE,
    ),
    *(
        Format(
            "comparison",
            LAST_RESORT,
            preference,
            {"prompt": ("instruction", *PROMPTS), "winner": ("winner",)}
            | {"answer_a": _side_names(first), "answer_b": _side_names(second)},
            _PAIR_EXTRAS,
            notice=_PREFERENCE_NOTICE,
        )
        for first, second in ("ab", "01", "12")
    ),
)
ALIASES = {
    "dolly": "alpaca",
    "question_answer": "prompt_completion",
    "openai": "messages",
    "openassistant": "oasst",
}
