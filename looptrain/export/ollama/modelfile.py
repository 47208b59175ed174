"""Write a Modelfile that makes Ollama build the same prompts as training did, and parse the answers."""

import re
from functools import cached_property, partial
from pathlib import Path

from looptrain.data.formats.records import Message
from looptrain.data.render.template import Tools
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import sampling_settings
from looptrain.export.ollama.gaps import QUESTION, Gaps, JsonCall, Notation, Tool, read_gaps
from looptrain.export.ollama.go_template import chat_template, last_message_template, literal
from looptrain.inference.prompter import Prompter
from looptrain.runs.result import TrainedFormat
from looptrain.storage.files import write_text

MODELFILE = "Modelfile"
SIGNATURE = "{{- /* written by looptrain */ -}}"  # marks a model in Ollama that a later export may replace
_THINK_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]  # those that Ollama looks for in Jinja

# Ollama finds calls in JSON by itself. For other notations, the text before a call's name gives two parsers:
# the usual one, and the one for a prompt that ends inside a reasoning block.
_PARSERS = {
    "<tool_call>\n<function=": ("qwen3-coder", "qwen3.5"),
    "<tool_call>": (None, "glm-4.7"),
    "<|tool_call_start|>[": ("lfm2", "lfm2-thinking"),
    "<|tool_call>call:": ("gemma4", None),
}


class TextPrompter(Prompter):
    """A Prompter that also gives each prompt as text, which is what Ollama must build."""

    def __init__(
        self, result: TrainedFormat, server_tokenizer: LlamaCppTokenizer, trained: list[list[int]]
    ) -> None:
        super().__init__(result, trained)
        self.server_tokenizer = server_tokenizer
        # Ollama 0.30 and later prefer the GGUF file's Jinja to a Go template that lacks its tools or its
        # reasoning. They detect those two features by searching the Jinja for these words.
        jinja = str(result.tokenizer.chat_template)
        self.mentions_tools = "tools" in jinja or "tool_call" in jinja
        self.think_tags = next((tags for tags in _THINK_TAGS if all(tag in jinja for tag in tags)), None)

    def chat_text(self, messages: list[Message], system: str | None = None, tools: Tools = None) -> str:
        asked = self.prompting.messages_in_form(messages)
        return self.server_tokenizer.decode(self.chat_tokens(asked, system, tools))

    def question_in(self, prompt: str, tools: Tools = None) -> str | None:
        """The user's message in a prompt, or None if it and the tools would not give this prompt."""
        first, *others = map(re.escape, self.chat_text([QUESTION], None, tools).split(QUESTION["content"]))
        found = re.fullmatch(f"{first}(.*)" + r"(?:\1)".join(others), prompt, re.DOTALL)
        return found[1] if found else None

    def tools_in(self, prompt: str) -> list[Tool]:
        """The trained tools that a prompt lists, in its order."""
        known = self.gaps.notation.listing.trained if self.gaps.notation else []
        by_position = {prompt.index(text): tool for tool, text in known if text in prompt}
        return [by_position[position] for position in sorted(by_position)]

    @cached_property
    def gaps(self) -> Gaps:
        """What the Go template is made from. It has no notation for tools whose calls Ollama cannot parse."""
        with_thoughts = self.is_chat and bool(self.think_tags or self.template.has_reasoning)
        # A form may repeat the message. From its first mention to its last, it then counts as one part.
        repeated = QUESTION["content"].join(["", *self.prompting.form[1:-1], ""])

        def render(messages: list[Message], system: str | None, tools: Tools) -> str:
            return self.chat_text(messages, system, tools).replace(repeated, QUESTION["content"])

        read = partial(read_gaps, render, is_chat=self.is_chat, with_thoughts=with_thoughts)
        gaps = read(tools=self.prompting.tools if self.is_chat and self.mentions_tools else None)
        needs_parser = gaps.notation and not isinstance(gaps.notation.call, JsonCall)
        return read(tools=None) if needs_parser and not _parser(self, gaps.notation) else gaps


def write_modelfile(
    weights: Path, trained: TrainedFormat, final: Path, prompts: list[list[int]]
) -> TextPrompter:
    """Write the Modelfile beside this GGUF file. Returns what builds the prompts to check it with."""
    prompter = TextPrompter(trained, LlamaCppTokenizer.of_file(weights, trained.tokenizer), prompts)
    lines = [f"FROM ./{weights.name}", f'TEMPLATE """{go_template(prompter)}"""']
    if not prompter.is_chat and (prompter.mentions_tools or prompter.think_tags):
        lines.append("PARSER passthrough")  # any parser keeps Ollama from taking the base's chat template
    elif parser := _parser(prompter, prompter.gaps.notation):
        lines.append(f"PARSER {parser}")
    # A Modelfile cannot escape quotes. A system prompt that is left out here is still part of the template.
    if (system := prompter.system) and _fits_quotes(system):
        lines.append(f'SYSTEM """{system}"""')
    stops = prompter.server_tokenizer.original.convert_ids_to_tokens(prompter.prompting.stop_token_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    # The penalty is off unless the model asks for it: Ollama's default would change the trained answers.
    for name, value in ({"repetition_penalty": 1} | sampling_settings(final)).items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    write_text(weights.with_name(MODELFILE), "\n".join(lines) + "\n")
    return prompter


def _fits_quotes(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()


def go_template(prompter: TextPrompter) -> str:
    """Ollama's template for this model."""
    question = "{{ .Content }}".join(["", *map(literal, prompter.prompting.form[1:-1]), ""])
    if not prompter.is_chat:
        return f"{SIGNATURE}\n{last_message_template(prompter.gaps, question)}"
    return f"{SIGNATURE}\n{chat_template(prompter.gaps, question, prompter.think_tags)}"


def _parser(prompter: TextPrompter, notation: Notation | None) -> str | None:
    """The name of Ollama's parser for this notation, if it needs one and has one."""
    if not notation:
        return None
    if isinstance(notation.call, JsonCall):
        return "harmony" if notation.call_tag == "to=functions." else None  # it also reads gpt-oss's channels
    is_thinking = prompter.chat_text([QUESTION]).rstrip().endswith("<think>")
    return _PARSERS.get(notation.call_tag, (None, None))[is_thinking]
