"""The table of formats. A new one is a line in FORMATS, and a function that fills in a Record."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from looptrain.data.example import IGNORED
from looptrain.data.formats.messages import is_lone_message, is_message, read_messages, read_tools
from looptrain.data.formats.openassistant import flat_node, nested_nodes, threads
from looptrain.data.records import Message, Record, RowError, as_structure, as_text, excerpt, is_blank

Parts = dict[str, Any]  # a row's values, by the part that each plays
Names = dict[str, tuple[str, ...]]  # the column names that may play each part
# Indented JSON, or Python's spelling as pandas writes it: that is then refused, and not trained as text.
_SPELLED_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(?=["'](role|from|content)["'])"""
    r"""(?=.*["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']).*\}\s*\]\s*""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Format:
    name: str
    rank: int  # the lowest that fits wins; two of one rank are a question for the user
    fill: Callable[[Parts, Record], None]
    required: Names
    optional: Names = field(default_factory=dict)
    regroup: Callable[[Iterator[Record]], Iterator[Record]] = iter  # for rows that belong together
    notice: str | None = None


def _chat(parts: Parts, record: Record) -> None:
    record.messages = read_messages(parts["messages"], record.changes)
    record.tools = read_tools(parts.get("tools"))


def _pair(parts: Parts, record: Record) -> None:
    prompt, completion = parts["prompt"], parts["completion"]
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference rows
        parts, prompt = parts | {"tools": prompt.get("tools")}, prompt["messages"]
    if _holds_messages(prompt):
        asked = [message | {"train": False} for message in read_messages(prompt, record.changes)]
    elif isinstance(prompt, dict | list):
        raise RowError(f"the prompt is {excerpt(prompt)}. Write it as text, or as a list of messages")
    else:
        texts = [as_text(value) for value in (prompt, parts.get("context")) if not is_blank(value)]
        asked = [{"role": "user", "content": "\n\n".join(texts)}]
        record.dropped = None if texts else "empty prompt"
    if _holds_messages(completion):
        answered = read_messages(completion, record.changes)
    else:
        if isinstance(completion, dict | list):
            record.changes.add("an answer that is a list or an object was written as JSON")
        answered = [{"role": "assistant", "content": as_text(completion)}]
    if not is_blank(parts.get("reasoning")):
        answered[0]["reasoning"] = as_text(parts["reasoning"])
    if _repeats(asked, answered):
        system = asked[:1] if asked[0]["role"] == "system" != answered[0]["role"] else []
        asked, answered = [*system, *(message | {"train": False} for message in answered[:-1])], answered[-1:]
    record.messages = [*_history(parts.get("history"), record), *asked, *answered]
    record.tools = read_tools(parts.get("tools"))
    record.is_pair = len(record.messages) == 2 and not (record.tools or _holds_messages(prompt))


def _repeats(asked: list[Message], answered: list[Message]) -> bool:
    """Whether a completion holds its prompt again, and does not carry a conversation on."""
    if answered[0]["role"] != "user":
        return answered[0]["role"] == "system"
    opening = next((message["content"] for message in asked if message["role"] != "system"), None)
    return asked[-1]["role"] == "user" or opening == answered[0]["content"]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):  # a table's cell
        compact = value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value.endswith("}]")
        return compact or bool(_SPELLED_MESSAGES.fullmatch(value))
    if isinstance(value, dict) and not is_lone_message(value):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return is_message(first) or (isinstance(first, dict) and first.keys() >= {"role", "tool_calls"})


def _history(value: Any, record: Record) -> list[Message]:
    turns = as_structure(value, "the history")
    if not turns or _holds_messages(turns):
        return read_messages(turns or [], record.changes)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise RowError("the history is malformed. Write it as [[prompt, answer], ...]")
    roles = ("user", "assistant")
    listed = [
        {"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)
    ]
    return read_messages(listed, record.changes)


def _preference(parts: Parts, record: Record) -> None:
    chosen = parts["chosen"]
    if "prompt" not in parts and "context" in parts:
        parts["prompt"] = parts.pop("context")
    if "prompt" in parts or _holds_messages(chosen):
        _pair({"prompt": chosen} | parts | {"completion": chosen}, record)
        return
    # With no prompt column, the prompt is the words that both texts begin with.
    shared = os.path.commonprefix([as_text(chosen), as_text(parts["rejected"])])
    start = max(shared.rfind(" "), shared.rfind("\n"), 0)
    record.segments = [(shared[:start], False), (as_text(chosen)[start:], True)]


def _text(parts: Parts, record: Record) -> None:
    if isinstance(parts["text"], dict | list):
        raise RowError(f"the text is {excerpt(parts['text'])}. Write it as a string")
    record.segments = [(as_text(parts["text"]), True)]
    record.dropped = "empty text" if is_blank(parts["text"]) else None


def _segments(parts: Parts, record: Record) -> None:
    items = as_structure(parts["segments"], "the list of segments")
    if not isinstance(items, list) or not all(
        isinstance(i, dict) and i.keys() >= {"text", "label"} for i in items
    ):
        raise RowError('the segments are malformed. Write each as {"text": ..., "label": true or false}')
    record.segments = [(as_text(item["text"]), item["label"] in (True, "true")) for item in items]
    record.add_eos = False
    record.dropped = None if items else "empty text"


def _tokenized(parts: Parts, record: Record) -> None:
    lists = {
        part: as_structure(parts[part], part)
        for part in ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
        if parts.get(part) is not None
    }
    ids = lists["input_ids"]
    for part, values in lists.items():
        if (
            not isinstance(values, list)
            or len(values) != len(ids)
            or not set(map(type, values)) <= {int, bool}
        ):
            raise RowError(f"{part} must be a list of whole numbers, one for each token. Correct it")
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise RowError("input_ids holds a number that is no token id. Tokenize it again")
    labels, real = lists.get("labels", ids), lists.get("attention_mask", [1] * len(ids))
    masks = [lists.get(part, real) for part in ("completion_mask", "assistant_masks")]
    columns = [column for column in zip(ids, labels, *masks, real, strict=True) if column[-1]]
    if any(label not in (token, IGNORED) for token, label, *_ in columns):
        raise RowError(f"a label is neither its own token nor {IGNORED}. Do not shift the labels")
    if len(columns) < len(ids):
        record.changes.add("padding was removed")
    record.tokens = [([c[0] for c in columns], [c[1] != IGNORED and all(c[2:]) for c in columns])]
    record.held_out, record.link = parts.get("split") == "eval", parts.get("continues") is True


def _join_turns(records: Iterator[Record]) -> Iterator[Record]:
    """A dump has a line for each example. Those of one row become one row again."""
    row = next(records, None)
    for record in records:
        if record.link and row and row.tokens:
            row.tokens += record.tokens
            continue
        yield from [row] if row else []
        row = record
    yield from [row] if row else []


def besides_text(names: Iterable[str]) -> list[str]:
    """A column named `text` makes a format all by itself, and so is weak evidence of one."""
    return [name for name in names if name.strip().lower() not in _TEXTS]


def _same(*parts: str) -> Names:
    return {part: (part,) for part in parts}


PROMPTS = (
    "prompt",
    "question",
    "query",
    "q",
    "problem",
    "user",
    "human",
    "request",
    "user_input",
    "input_text",
)
ANSWERS: tuple[str, ...] = (
    "completion",
    "response",
    "output",
    "answer",
    "a",
    "assistant",
    "reply",
    "solution",
    "target",
)
ANSWERS += ("outputs", "targets", "bot", "gpt", "output_text", "target_text")
_TEXTS = ("text", "content")
_CHATS = ("messages", "conversation", "chat", "dialog")
_MEDIA: Names = {"images": ("images", "image"), "audio": ("audios", "audio"), "video": ("videos", "video")}
_CHAT = _MEDIA | {"system": ("system", "system_prompt", "system_message"), "tools": ("tools", "functions")}
_CHAT |= {"label": ("label", "kto_tag")}
_PAIR = _CHAT | _same("history") | {"context": ("input", "context", "passage", "article", "choices")}
_PAIR |= {"reasoning": ("reasoning_content", "reasoning", "thinking")}
_CHOICE: Names = {"chosen": ("chosen", "preferred_output"), "rejected": ("rejected", "non_preferred_output")}
_CHOICE_OF = _PAIR | {"prompt": ("instruction", *PROMPTS, "conversations")}
_MASKS = _same("labels", "attention_mask", "completion_mask", "assistant_masks", "split", "continues")
_REVIEW = _same("parent_id", "deleted", "review_result")
_ONLY_CHOSEN = "these are preference rows. Only the chosen answers are trained."
_THREADS = "messages were rebuilt into threads. Each thread is a row, and each answer is trained once."

FORMATS = (
    Format("tokenized", 0, _tokenized, _same("input_ids"), _MASKS, _join_turns),
    Format("oasst", 0, flat_node, _same("message_id", "role", "text"), _REVIEW, threads, _THREADS),
    Format("oasst_trees", 0, nested_nodes, _same("message_tree_id", "prompt"), {}, threads, _THREADS),
    Format("preference", 1, _preference, _CHOICE, _CHOICE_OF, notice=_ONLY_CHOSEN),
    Format("messages", 2, _chat, {"messages": _CHATS}, _CHAT),
    Format("sharegpt", 2, _chat, {"messages": ("conversations",)}, _CHAT),
    Format("alpaca", 2, _pair, {"prompt": ("instruction",), "completion": ANSWERS}, _PAIR),
    Format("prompt_completion", 2, _pair, {"prompt": PROMPTS, "completion": ANSWERS}, _PAIR),
    Format(
        "input_output", 3, _pair, {"prompt": ("input", "inputs", "context"), "completion": ANSWERS}, _PAIR
    ),
    Format("source_target", 4, _pair, {"prompt": ("source", "src"), "completion": ("target", "tgt")}, _CHAT),
    Format("summary", 4, _pair, {"prompt": ("article", "document", "dialogue"), "completion": ("summary",)}),
    Format("segments", 4, _segments, _same("segments")),
    Format("text", 5, _text, {"text": _TEXTS}, _MEDIA),
)
ALIASES = {
    "dolly": "alpaca",
    "question_answer": "prompt_completion",
    "openai": "messages",
    "openassistant": "oasst",
}
