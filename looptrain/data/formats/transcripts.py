"""Chats that were saved as text: Human/Assistant transcripts, and prompts in a chat template's markers."""

import re
from typing import Any

from looptrain.data.formats.records import ChatRecord, ErrorRecord, PairRecord, PreferenceRecord, Record
from looptrain.data.read.cells import excerpt

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# A turn opens at the very start and another follows, so a question about such a marker does not match.
_RENDERED = re.compile(
    r"\s*+(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(<\|im_start\|>|<\|(?:start_header_id|header_start|start_of_role|start|system|user)\|>|<start_of_turn>"
    r"|<\|turn>|<\uff5cUser\uff5c>|\[INST\]).*(?:(?i:assistant)|model\n|\[/INST\])",
    re.DOTALL,
)


def with_turns(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with each transcript as messages. A prompt is one only if it ends with `Assistant:`."""
    for field in "prompt", "chosen", "rejected", "messages":
        if not isinstance(text := fields.get(field), str) or not text.lstrip().startswith("Human:"):
            continue
        parts = _SPEAKER.split(text)[1:]
        turns = [{"role": parts[at], "content": parts[at + 1].strip()} for at in range(0, len(parts), 2)]
        if field != "prompt" and len(turns) > 1:
            fields = fields | {field: turns}
        elif turns[-1] == {"role": "Assistant", "content": ""}:
            asked = turns[0]["content"] if len(turns) == 2 else turns[:-1]
            # The space after `Assistant:` is saved with the answer.
            answers = {key: fields.get(key) for key in ("completion", "chosen", "rejected")}
            fields = fields | {
                key: each.lstrip(" ") for key, each in answers.items() if isinstance(each, str)
            }
            fields[field] = asked
    return fields


def unless_rendered(record: Record, pairs_are_chats: bool) -> Record:
    """The record, or an error if the chat template would be applied to a prompt that has one already."""
    chat = record.chosen if isinstance(record, PreferenceRecord) else record
    if not isinstance(chat, ChatRecord) or (isinstance(chat, PairRecord) and not pairs_are_chats):
        return record
    if not (found := _RENDERED.match(chat.messages[0]["content"])):
        return record
    problem = (
        f"its prompt is in a chat template already ({excerpt(found[1])}), and would get one twice. Give the "
        'plain text, by data.transform. Or train it as it is, with model.chat_template = "none" and '
        'data.separator = ""'
    )
    if not isinstance(chat, PairRecord):
        problem += ', and name the text itself, as in data.columns = { prompt = "prompt.0.content" }'
    return ErrorRecord(problem, number=record.number, place=record.place)
