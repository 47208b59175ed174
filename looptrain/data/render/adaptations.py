"""Rewriting a chat for a template that lacks a feature, such as system messages or tools.

Each function adds a phrase to `changes`, which the report counts. preamble.jinja repeats them for servers.
"""

import json
from typing import Any

from looptrain.data.formats.messages.template_inputs import Document, document_text
from looptrain.data.formats.messages.turns import split_thinking
from looptrain.data.formats.records import Message
from looptrain.data.read.row import RowError
from looptrain.data.render.template import REMEDY, Template, Tools

# The changes that the saved template repeats. A stored run's report has these phrases, so they must stay.
REASONING_TAGGED = "the template has no field for reasoning, so it was written inside <think> tags"
THINKING_FLAG = "rendered with enable_thinking=True, which inference must pass too"
TOOLS_LISTED = "the template does not list tools, so they were written into the system prompt"
CALLS_TAGGED = "the template has no tool calls, so they were written inside <tool_call> tags"
SYSTEM_FOLDED = "the template takes no system message there, so it opens the next user turn"
FIRST_SYSTEM_FOLDED = "the template takes a system prompt in some chats, but not in this one"
DOCUMENTS_LISTED = "the template does not print the documents, so they were written into the system prompt"
REPEATS_JOINED = "the template takes no two messages of one role in a row, so they were joined"
THINKING_OPENED = "an answer closes a <think> block that it does not open, so it was opened at its start"
CALLS_SPLIT = "the template takes one tool call at a time, so each parallel call became a turn of its own"


def adapt_reasoning(chat: list[Message], template: Template, changes: set[str]) -> bool:
    """Move reasoning to where the template reads it. Return whether to pass `enable_thinking`."""
    has_reasoning = False
    for message in (message for message in chat if message["role"] == "assistant"):
        inline, rest = split_thinking(message["content"])
        given = message.pop("reasoning", "").strip("\n")
        reasoning = "\n".join(dict.fromkeys(filter(None, (given, inline))))
        has_reasoning |= bool(reasoning)
        if template.has_reasoning:
            message |= {"content": rest} | ({"reasoning": reasoning} if reasoning else {})
        elif given:
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{rest}"
            changes.add(REASONING_TAGGED)
    if has_reasoning and template.needs_thinking_flag:
        changes.add(THINKING_FLAG)
    return has_reasoning and template.needs_thinking_flag


def list_documents(chat: list[Message], documents: list[Document], changes: set[str]) -> list[Message]:
    changes.add(DOCUMENTS_LISTED)
    return _added_to_system(
        chat, "\n\n".join(["You can use these documents:", *map(document_text, documents)])
    )


def adapt_tools(
    chat: list[Message], tools: Tools, template: Template, changes: set[str]
) -> tuple[list[Message], Tools]:
    """Write tools, calls and replies into the text of messages, if the template would leave them out."""
    if tools and not template.lists_tools:
        changes.add(TOOLS_LISTED)
        listing = "\n".join(["You can call these tools:", *(_json(tool["function"]) for tool in tools)])
        chat, tools = _added_to_system(chat, listing), None
    if not any(message["role"] == "tool" or "tool_calls" in message for message in chat):
        return chat, tools
    if not template.has_calls:
        return _with_calls_tagged(chat, changes), tools
    return chat if template.has_parallel_calls else _one_call_a_turn(chat, changes), tools


def _added_to_system(chat: list[Message], text: str) -> list[Message]:
    own = [chat[0]["content"]] if chat[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *chat[len(own) :]]


def _with_calls_tagged(chat: list[Message], changes: set[str]) -> list[Message]:
    changes.add(CALLS_TAGGED)
    plain: list[Message] = []
    after_reply = False
    for message in chat:
        is_reply = message["role"] == "tool"
        if is_reply:
            message = {
                "role": "user",
                "content": f"<tool_response>\n{message['content']}\n</tool_response>",
            }
        elif calls := message.pop("tool_calls", None):
            tagged = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
            message["content"] = "\n".join(filter(None, [message["content"].rstrip("\n"), *tagged]))
        if after_reply and message["role"] == "user":
            plain[-1]["content"] += "\n" + message["content"]
        else:
            plain.append(message)
        after_reply = is_reply
    return plain


def _one_call_a_turn(chat: list[Message], changes: set[str]) -> list[Message]:
    """Follow each of an answer's calls with its own result."""
    turns: list[Message] = []
    taken = 0
    for index, message in enumerate(chat):
        if len(calls := message.get("tool_calls", ())) < 2:
            turns += [message] * (index >= taken)
            continue
        taken = index + 1 + len(calls)
        results = [each for each in chat[index + 1 : taken] if each["role"] == "tool"]
        if len(results) < len(calls):
            raise RowError(
                f"an answer makes {len(calls)} tool calls at once, and the template takes one at a time. "
                f"They cannot become turns of their own, since a result of each does not follow. {REMEDY}"
            )
        changes.add(CALLS_SPLIT)
        for call in calls:
            result = next((each for each in results if each.get("tool_call_id") == call["id"]), results[0])
            results.remove(result)
            turns += [message | {"tool_calls": [call]}, result]
            message = {"role": "assistant", "content": "", "train": message["train"]}
    return turns


def merge_system_into_user(chat: list[Message], changes: set[str]) -> list[Message]:
    """Move each system message to the start of the next user message."""
    merged: list[Message] = []
    system_texts: list[str] = []
    for message in chat:
        if message["role"] == "system":
            changes.add(SYSTEM_FOLDED)
            system_texts.append(message["content"])
            continue
        if system_texts and message["role"] == "user":
            message = message | {"content": "\n\n".join([*system_texts, message["content"]])}
        elif system_texts:
            merged.append({"role": "user", "content": "\n\n".join(system_texts)})
        merged.append(message)
        system_texts = []
    return merged


def open_thinking(chat: list[Message]) -> list[Message]:
    """Add the <think> that an answer lacks. It was in the prompt of the model that wrote the answer."""

    def lacks_it(message: Message) -> bool:
        return message["role"] == "assistant" and "</think>" in message["content"].partition("<think>")[0]

    return [m | {"content": f"<think>\n{m['content']}"} if lacks_it(m) else m for m in chat]


def join_repeated_roles(chat: list[Message]) -> list[Message]:
    """Join each run of the user's messages, or of the assistant's, as far as nothing is lost by it."""
    joined = chat[:1]
    for message in chat[1:]:
        before = joined[-1]
        if (
            before["role"] == message["role"] in ("user", "assistant")
            and before.keys().isdisjoint(("tool_calls", "reasoning"))
            and "reasoning" not in message
            and before.get("train", True) == message.get("train", True)
        ):
            joined[-1] = message | {
                "content": "\n\n".join(filter(None, (before["content"], message["content"])))
            }
        else:
            joined.append(message)
    return joined


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
