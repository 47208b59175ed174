"""Settings that might read a file which was not recognised. ask.py tries each before it is offered."""

import re
from collections.abc import Iterator
from typing import Any

from looptrain.data.formats.chats import ends_with_a_prompt, is_chat
from looptrain.data.formats.columns.mappings import Sample
from looptrain.data.formats.columns.paths import lookup
from looptrain.data.formats.known_formats import ANSWERS, CHAT_EXTRAS, LIKELY_ANSWERS, PROMPTS
from looptrain.data.formats.messages.turns import holds_messages
from looptrain.data.read.cells import as_text, is_flat, parsed_if_json
from looptrain.data.read.known_columns import is_message, normalized

Proposal = dict[str, Any]  # keys of `[data]`: columns, prompt, completion

_MAX_PATHS = 60
_ASKING = {*PROMPTS, "instruction", "instructions", "input", "inputs", "ask", "stem", "task", "src", "source"}
_ASKING |= {"hypothesis", "claim", "goal", "questions", "frage", "pregunta"}
_ANSWERING = {*ANSWERS, *LIKELY_ANSWERS, "answers", "summary", "highlights", "tgt", "code", "sql", "antwort"}
_ANSWERING -= {"a"}
CONTEXTS = {"context", "contexts", "passage", "passages", "article", "paragraph", "story", "document"}
CONTEXTS |= {"premise", "background", "evidence", "support", "table", "schema", "ctx", "sentence", "body"}
_CONTEXT = CONTEXTS | {"input", "text"}
# Words in the names of columns that say something about a row, and are no part of it.
_ABOUT_A_ROW = {"id", "ids", "uid", "uuid", "guid", "idx", "index", "unnamed", "url", "link", "hash", "toks"}
_ABOUT_A_ROW |= {"version", "timestamp", "time", "date", "created", "updated", "split", "start", "end"}
_ABOUT_A_ROW |= {"offset", "license", "status", "model", "html"}
_ABOUT_A_ROW |= {"distractor", "incorrect", "wrong", "rejected", "tokens", "count", "length", "role"}
_NOT_TEXT = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?|[0-9a-f-]{16,}|https?://\S+")
_IDENTIFIER = re.compile(r"[\w.-]*", re.ASCII)  # such as `chat.completion`


def proposals(sample: Sample, readings: list[dict[str, str]]) -> Iterator[Proposal]:
    """Yield settings to try, the likeliest first. `readings` are the mappings that the names allowed."""
    paths = [
        path for path in list(_paths(sample.usual.value, "", 0))[:_MAX_PATHS] if may_be_trained(path, sample)
    ]
    texts = [path for path in paths if all(map(is_flat, sample.at(path))) and not _is_chat(path, sample)]
    options = sample.options
    if options and not any("messages" in reading for reading in readings):
        texts = [path for path in texts if path.partition(".")[0] not in options.columns]
        if multiple_choice := list(_multiple_choice(sample, texts)):
            yield from multiple_choice
            return
    if readings:
        yield from _from_readings(readings)
        return
    chats = [path for path in paths if _is_chat(path, sample)]
    yield from _from_chats(sample, chats, paths) if chats else _from_texts(sample, texts, paths)


def _paths(value: dict[str, Any], prefix: str, depth: int) -> Iterator[str]:
    """The path of each text, number, list of texts, chat and list of calls in a row."""
    for key, cell in list(value.items())[:_MAX_PATHS]:
        path, item = f"{prefix}{key}", parsed_if_json(cell)
        first = item[0] if isinstance(item, list) and item else item
        if "{" in key or "}" in key or (depth and normalized(key) in CHAT_EXTRAS["tools"]):
            continue
        if not isinstance(first, dict) or is_message(first) or is_chat(item) or _are_calls(item):
            yield path
        elif depth < 3 and normalized(key) not in CHAT_EXTRAS["tools"]:
            yield from _paths(first, f"{path}.", depth + 1)


def _words(path: str) -> list[str]:
    """The words of a path, such as `chat` and `id` for `chatId`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower())


def may_be_trained(path: str, sample: Sample) -> bool:
    """Whether a value may be part of a prompt or an answer, and is not an id, a time or a link."""
    values, words = sample.at(path), _words(path.rpartition(".")[2])
    if not values or re.fullmatch(r"column \d+", path) or _ABOUT_A_ROW.intersection(words):
        return False
    return not all(isinstance(value, str) and _NOT_TEXT.fullmatch(value) for value in values)


def _is_chat(path: str, sample: Sample) -> bool:
    is_context = CONTEXTS.intersection(_words(path))  # whose paragraphs of two sentences look like exchanges
    return all(holds_messages(value) or (is_chat(value) and not is_context) for value in sample.at(path))


def _are_calls(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(
        isinstance(item, dict) and ("function" in item or item.keys() >= {"name", "arguments"})
        for item in items
    )


def _named(paths: list[str], words: set[str]) -> list[str]:
    """The paths whose names have one of these words, those that end in one first."""

    def own_words(path: str) -> list[str]:  # `context.year` is no context, but `context.text` is
        steps = path.split(".")
        return _words(".".join(steps[-2:]) if steps[-1] in ("text", "value", "content") else steps[-1])

    found = [path for path in paths if words.intersection(own_words(path)) or normalized(path) in words]
    return sorted(found, key=lambda path: (_words(path) or [""])[-1] not in words)


def _from_readings(readings: list[dict[str, str]]) -> Iterator[Proposal]:
    """Offer each reading. Where two columns could each be the prompt or its context, first offer both."""
    pairs = [reading for reading in readings if reading.keys() >= {"prompt", "completion"}]
    asking = list(dict.fromkeys(r[field] for field in ("prompt", "context") for r in pairs if field in r))
    contexts = {reading.get("context") for reading in pairs}
    for completion in dict.fromkeys(reading["completion"] for reading in pairs):
        if completion not in asking and (len(contexts) > 1 or len({r["prompt"] for r in pairs}) > 1):
            yield _pair(asking, completion)
    if len(contexts) <= 1:  # choosing one of two contexts would lose the other
        yield from ({"columns": reading} for reading in readings)
    else:
        yield from ({"columns": reading} for reading in readings if reading not in pairs)


def _pair(asking: list[str], answer: str, after: str = "") -> Proposal:
    """Settings for a prompt of these columns, in `columns` alone where that can say it."""
    if len(asking) <= 2 and not after:
        return {"columns": dict(zip(("prompt", "context"), asking, strict=False)) | {"completion": answer}}
    prompt = "\n\n".join(f"{{{path}}}" for path in asking) + after
    return {"prompt": prompt, "completion": f"{{{answer}}}"}


def _multiple_choice(sample: Sample, texts: list[str]) -> Iterator[Proposal]:
    options = sample.options
    assert options

    def picks_an_option(path: str) -> bool:
        return all(
            options.picks_one(row[path], row) for row in sample.values if as_text(row.get(path)).strip()
        )

    answers = _named(texts, _ANSWERING)
    answers = [path for path in answers or texts if "." not in path and picks_an_option(path)] or answers
    rest = [path for path in texts if path not in answers and not _named([path], _ANSWERING)]
    questions = _named(rest, _ASKING - _CONTEXT - {"source", "src"})
    questions = questions or [path for path in rest if _is_prose(path, sample)]
    asking = [*(path for path in _named(rest, _CONTEXT) if path not in questions), *questions]
    asking = [path for path in asking if not any(_is_part_of(path, other, sample) for other in asking)]
    for answer in answers[:2] if asking else ():
        yield _pair(asking, answer, "\n" + options.as_template(sample.at(answer)))


def _is_part_of(path: str, other: str, sample: Sample) -> bool:
    pairs = [(as_text(lookup(row, path)), as_text(lookup(row, other))) for row in sample.values]
    return all(part in whole for part, whole in pairs) and any(part != whole for part, whole in pairs)


def _from_chats(sample: Sample, chats: list[str], paths: list[str]) -> Iterator[Proposal]:
    """A chat as it is, or as the prompt of an answer that has a column of its own."""
    for chat in chats:
        extras = _extras_beside(chat, sample)
        answers = [path for path in paths if path != chat and (path in chats or _named([path], _ANSWERING))]
        if not (answers and all(map(ends_with_a_prompt, sample.at(chat)))):
            yield {"columns": {"messages": chat} | extras}
        for answer in answers:
            field = "tool_calls" if _are_calls(parsed_if_json(sample.at(answer)[0])) else "completion"
            yield {"columns": {"prompt": chat, field: answer} | extras}


def _extras_beside(chat: str, sample: Sample) -> dict[str, str]:
    """The system prompt and the tools in the same object as a chat. In the row itself they need no key."""
    parent = chat.rpartition(".")[0]
    outer = parsed_if_json(sample.at(parent)[0]) if parent and sample.at(parent) else None
    extras = CHAT_EXTRAS | {"system": (*CHAT_EXTRAS["system"], "instructions")}
    keys = outer if isinstance(outer, dict) else ()
    return {field: f"{parent}.{key}" for key in keys for field in extras if normalized(key) in extras[field]}


def _from_texts(sample: Sample, texts: list[str], paths: list[str]) -> Iterator[Proposal]:
    """A prompt and an answer, by their names. Where those say nothing, by their order."""
    answers = [path for path in _named(texts, _ANSWERING) if _words(path)[-1:] != ["question"]]
    rest = [path for path in texts if path not in answers]
    questions = [path for path in _named(rest, _ASKING - _CONTEXT) if _is_prose(path, sample)]
    contexts = [path for path in _named(rest, _CONTEXT) if path not in questions]
    prose = [path for path in rest if _is_prose(path, sample)]
    asking = [*questions, *contexts] if questions else [p for p in rest if p in contexts or p in prose]
    for calls in (path for path in paths if _are_calls(parsed_if_json(sample.at(path)[0]))):
        if asking:
            yield {"columns": dict(zip(("prompt", "context"), asking, strict=False)) | {"tool_calls": calls}}
    if answers and asking:
        for answer in answers[:3]:
            # A list under `answers` is a choice of them, and its first is the usual one to train.
            listed = all(isinstance(value, list) and value for value in sample.at(answer))
            yield _pair(asking, f"{answer}.0" if listed and _words(answer)[0] == "answers" else answer)
        return
    ordered = [path for path in texts if _is_prose(path, sample)]
    ordered = ordered if len(ordered) > 1 or len(texts) != 2 else texts
    others = [path for path in ordered if path not in asking]
    if questions and others:
        yield from (_pair(asking, answer) for answer in others[:3])
    elif len(questions) == 2 == len(ordered):  # a `query` may be the SQL that answers a `question`
        first, second = sorted(questions, key=lambda path: "question" not in _words(path))
        yield from (_pair([first], second), _pair([second], first))
    elif len(ordered) == 1:  # a tag beside one text may be the class to learn
        yield from (_pair(ordered, tag) for tag in texts[:4] if tag not in ordered)
        if not all(_IDENTIFIER.fullmatch(as_text(value)) for value in sample.at(ordered[0])):
            yield {"columns": {"text": ordered[0]}}
    elif 1 < len(ordered) <= 4:
        yield _pair(ordered[:-1], ordered[-1])
        if len(ordered) == 2:
            yield _pair(ordered[1:], ordered[0])


def _is_prose(path: str, sample: Sample) -> bool:
    """Whether a column holds text that differs from row to row, and not a number or one of a few tags."""
    texts = [as_text(value) for value in sample.at(path)]
    is_tag = len(set(texts)) * 4 <= len(texts) and all(len(text) < 40 for text in texts)
    return not is_tag and not all(
        re.fullmatch(r"[\d.,+-]+|true|false", text, re.IGNORECASE) for text in texts
    )
