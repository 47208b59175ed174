"""Check the masks on every chat template that the trl package ships.

    python benchmarks/templates.py [--show NAME]

Each template gets a byte-level tokenizer that has its markers as special tokens, and three synthetic chats.
The judge compares contexts with `apply_chat_template`, and reads the decoded targets.
"""

import argparse
import importlib.util
import re
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock, patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from looptrain.config.schema import SourceSettings
from looptrain.data.formats.converter import RowConverter
from looptrain.data.formats.mappings import Sample, fitting_mappings
from looptrain.data.read.row import Row
from looptrain.data.render.renderer import Renderer
from looptrain.data.render.rows import Adaptation
from looptrain.data.render.sandbox import FIXED_DATE
from looptrain.data.render.template import THINKING, Template
from looptrain.data.render.tokenizer import RenderSettings
from looptrain.errors import InputError

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKER = re.compile(r"<[^<>\s'\"{}%]+>|\[/?[A-Z_]+\]")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOL = {
    "type": "function",
    "function": {"name": "tides", "description": "TOOL-TEXT", "parameters": PARAMETERS},
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "tides", "arguments": {"city": "ANSWER-1"}},
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CHATS = {
    "plain": [
        say("system", "SYSTEM-TEXT"),
        say("user", "QUESTION-1"),
        say("assistant", "ANSWER-1"),
        say("user", "QUESTION-2"),
        say("assistant", "ANSWER-2"),
    ],
    "tools": [
        say("system", "SYSTEM-TEXT"),
        say("user", "QUESTION-1"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "REPLY-1", name="tides", tool_call_id="abcdefghi"),
        say("assistant", "ANSWER-2"),
        say("user", "QUESTION-2"),
        say("assistant", "ANSWER-3"),
    ],
    "reasoning": [
        say("user", "QUESTION-1"),
        say("assistant", "ANSWER-1", reasoning_content="THOUGHT-1"),
        say("user", "QUESTION-2"),
        say("assistant", "ANSWER-2", reasoning_content="THOUGHT-2"),
    ],
}


def tokenizer_for(template):
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    return tokenizer


def trained_turns(tokenizer, chat, tools):
    """For each run of targets, the ids before it and its text; what was adapted; and the stop tokens."""
    source, template = SourceSettings(), Template(tokenizer)
    sample = Sample([Row("sweep", {"messages": chat, "tools": tools})])
    record = RowConverter(fitting_mappings(sample, source)[0], source, sample, "answers").record(
        1, sample.usual
    )
    row = Renderer(RenderSettings(tokenizer, template, [], max_length=100_000), source).render(record)
    turns = []
    for example in row.examples:
        ids, start = example.input_ids.tolist(), 0
        for is_target, run in groupby(example.is_target):
            end = start + len(list(run))
            if is_target:
                turns.append((ids[:start], tokenizer.decode(ids[start:end])))
            start = end
    return turns, set(row.changes), [*template.stops, tokenizer.eos_token]


@patch("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: FIXED_DATE))
def inference_prompts(tokenizer, chat, tools, switches):
    """What Transformers makes of the chat so far, for each way in which a client may write it."""

    def as_parts(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def as_text(message):
        call = CALL | {"function": {"name": "tides", "arguments": '{"city": "ANSWER-1"}'}}
        return message | {"tool_calls": [call]} if "tool_calls" in message else message

    prompts = []
    for rewrite in (dict, as_parts, as_text):
        with suppress(Exception):
            rewritten = [rewrite(message) for message in chat]
            prompts.append(
                tokenizer.apply_chat_template(
                    rewritten, tools, add_generation_prompt=True, return_dict=False, **switches
                )
            )
    return prompts


def judge(tokenizer, kind):
    """The verdict (right, adapted, refused or wrong), and why."""
    chat, tools = CHATS[kind], [TOOL] if kind == "tools" else None
    try:
        turns, changes, stops = trained_turns(tokenizer, chat, tools)
    except InputError as error:
        return "refused", str(error)
    answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    if len(turns) != len(answers):
        return "wrong", f"{len(turns)} runs of targets for {len(answers)} answers"
    switches = THINKING if Adaptation.THINKING_FLAG in changes else {}
    adapted = changes - {Adaptation.THINKING_FLAG}
    for number, (index, (ids, target)) in enumerate(zip(answers, turns, strict=True), 1):
        context = tokenizer.decode(ids)
        wanted = [f"THOUGHT-{number}"] * (kind == "reasoning") + [f"ANSWER-{number}"]
        if re.findall(r"[A-Z]+-(?:\d|TEXT)", target) != wanted or "None" in target:
            return "wrong", f"answer {number} trains {target!r}"
        if not target.endswith(tuple(stops)) or any(
            stop in target[: target.find(wanted[-1])] for stop in stops
        ):
            return "wrong", f"answer {number} does not end at its stop token: {target!r}"
        opened = target.count("<think>") + context.rstrip().endswith("<think>")
        if opened > 1 or target.count("</think>") != opened:
            return "wrong", f"answer {number} has an unpaired reasoning tag: {target!r}"
        given = [message["content"] for message in chat[:index]] + ["TOOL-TEXT"] * bool(tools)
        if not all(text in context for text in given):
            return "wrong", f"the context of answer {number} lacks some text: {context!r}"
        if not adapted and ids not in inference_prompts(tokenizer, chat[:index], tools, switches):
            return "wrong", f"answer {number} does not follow its inference prompt: {context!r}"
    return ("adapted", "; ".join(sorted(adapted))) if adapted else ("right", "")


def sweep():
    verdicts = {}
    for path in sorted(FOLDER.glob("*.jinja")):
        tokenizer = tokenizer_for(path.read_text(encoding="utf-8"))
        verdicts |= {(path.stem, kind): judge(tokenizer, kind) for kind in CHATS}
    return verdicts


def show(name):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))
    for kind, chat in CHATS.items():
        print(kind, judge(tokenizer, kind))
        for ids, target in trained_turns(tokenizer, chat, [TOOL] if kind == "tools" else None)[0]:
            print(f"  {tokenizer.decode(ids)[-50:]!r} -> {target!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--show", metavar="NAME", help="print one template's targets")
    if name := parser.parse_args().show:
        return show(name)
    verdicts = sweep()
    for (name, kind), (verdict, why) in verdicts.items():
        if verdict in ("refused", "wrong"):
            print(f"{verdict}: {name}, {kind}: {why}")
    counts = Counter((kind, verdict) for (_, kind), (verdict, _) in verdicts.items())
    print(f"\n{len(verdicts) // len(CHATS)} templates\n")
    print("| Chat | Right | Adapted | Refused | Wrong |\n" + "| --- " * 5 + "|")
    for kind in CHATS:
        print(
            f"| {kind} |",
            *(f"{counts[kind, verdict]} |" for verdict in ("right", "adapted", "refused", "wrong")),
        )


if __name__ == "__main__":
    main()
