"""Write a Modelfile that makes Ollama build the same prompts as training did.

Ollama's templates are in Go's template language, and the model's is in Jinja. Instead of translating it, we
render a few conversations with placeholders as their messages, and copy what stands between the placeholders.
"""

import re

from looptrain.errors import InputError
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.inference.prompter import Prompter
from looptrain.inference.result import Result

SIGNATURE = "{{- /* written by looptrain */ -}}"  # marks a model in Ollama that a later export may replace
_SYSTEM_PLACEHOLDER, _MESSAGE_PLACEHOLDER = "SYSTEMMARKER", "TEXTMARKER"


class TextPrompter(Prompter):
    """A Prompter that also gives each prompt as text, which is what Ollama must build."""

    def __init__(self, result: Result, server_tokenizer: LlamaCppTokenizer, trained: list[list[int]]) -> None:
        super().__init__(result, trained)
        self.server_tokenizer = server_tokenizer

    def text(self, turns: list[str], system: str | None = None) -> str:
        return self.server_tokenizer.decode(self.tokens(turns, system))

    def question_in(self, prompt: str) -> str | None:
        """The user's message in a prompt, or None if that message alone would not give this prompt."""
        before, _, after = self.text([_MESSAGE_PLACEHOLDER]).partition(_MESSAGE_PLACEHOLDER)
        fits = prompt.startswith(before) and prompt.endswith(after)
        return prompt.removeprefix(before).removesuffix(after) if fits else None


def modelfile(prompter: TextPrompter, weights: str) -> str:
    """The text of the Modelfile for the GGUF file named `weights`."""
    lines = [f"FROM ./{weights}", f'TEMPLATE """{go_template(prompter)}"""']
    # A Modelfile cannot escape quotes. A system prompt that is left out here is still part of the template.
    if (system := prompter.system) and _fits_quotes(system):
        lines.append(f'SYSTEM """{system}"""')
    stops = prompter.server_tokenizer.original.convert_ids_to_tokens(prompter.prompting.stop_token_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # off: Ollama's default would change the trained answers
    return "\n".join(lines) + "\n"


def _fits_quotes(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()


def go_template(prompter: TextPrompter) -> str:
    """Ollama's template for this model, with and without a system prompt in the request."""
    without_system = _text_between_messages(prompter, None)
    with_system = _text_between_messages(prompter, _SYSTEM_PLACEHOLDER)
    gap = {name: _if_else("$.System", with_system[name], without_system[name]) for name in without_system}
    is_last = "eq (len (slice $.Messages $i)) 1"
    before_user = _if_else(
        "$begun", _if_else(is_last, gap["last"], gap["middle"]), _if_else(is_last, gap["only"], gap["first"])
    )
    user = before_user + "{{ .Content }}" + _if_else(is_last, gap["end"], "")
    if not prompter.is_chat:  # it was not trained on conversations, so it gets only the last message
        return f"{SIGNATURE}\n{{{{- range $i, $_ := .Messages }}}}{_if_else(is_last, user, '')}{{{{ end }}}}"
    lines = [
        SIGNATURE,
        "{{- $begun := false }}",
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "assistant" }}' + gap["answer"] + "{{ .Content }}",
        '{{- else if ne .Role "system" }}' + user + "{{ $begun = true }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def _text_between_messages(prompter: TextPrompter, system: str | None) -> dict[str, str]:
    """What the chat template prints around the messages, as pieces of a Go template.

    "only", "first", "middle" and "last" precede a user's message in that position. "answer" precedes an
    assistant's message, and "end" follows the last message.
    """
    one_turn = prompter.text([_MESSAGE_PLACEHOLDER], system).split(_MESSAGE_PLACEHOLDER)
    five_turns = (
        prompter.text([_MESSAGE_PLACEHOLDER] * 5, system).split(_MESSAGE_PLACEHOLDER)
        if prompter.is_chat
        else [one_turn[0]] * 6
    )
    if (len(one_turn), len(five_turns)) != (2, 6):
        raise InputError(
            "The chat template does not print each message once, so Ollama cannot follow it. "
            "Export as gguf, or train with another model.chat_template."
        )
    gaps = {
        "only": one_turn[0],
        "first": five_turns[0],
        "answer": five_turns[1],
        "middle": five_turns[2],
        "last": five_turns[4],
        "end": one_turn[1],
    }
    return {
        name: "{{ $.System }}".join(map(_literal, text.split(_SYSTEM_PLACEHOLDER)))
        for name, text in gaps.items()
    }


def _if_else(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return (
        f"{{{{ if {condition} }}}}{then}" + (f"{{{{ else }}}}{otherwise}" if otherwise else "") + "{{ end }}"
    )


def _literal(text: str) -> str:
    """Quote text as a Go string, so that none of it is read as template or Modelfile syntax."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n")
    escaped = "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}" for character in escaped
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""
