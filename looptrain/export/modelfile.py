"""Write a Modelfile that makes Ollama build the prompt that was trained.

Ollama's templates are Go's and the model's is Jinja. Rather than translate one, we render a few
conversations with markers for their texts, and read off what the template puts between the markers.
"""

import re

from looptrain.errors import InputError
from looptrain.export.gguf.tokenizer import Spelling
from looptrain.inference.prompter import Prompter
from looptrain.inference.result import Result

SIGNATURE = "{{- /* written by looptrain */ -}}"
_SYSTEM, _TEXT = "SYSTEMMARKER", "TEXTMARKER"


class SpelledPrompter(Prompter):
    """Gives each prompt as the text that Ollama must build."""

    def __init__(self, result: Result, spelling: Spelling, trained: list[list[int]]) -> None:
        super().__init__(result, trained)
        self.spelling = spelling

    def text(self, turns: list[str], system: str | None = None) -> str:
        return self.spelling.text(self.tokens(turns, system))

    def question_in(self, prompt: str) -> str | None:
        """The user's text that leads to this prompt, where nothing else is needed for it."""
        before, _, after = self.text([_TEXT]).partition(_TEXT)
        fits = prompt.startswith(before) and prompt.endswith(after)
        return prompt.removeprefix(before).removesuffix(after) if fits else None


def modelfile(prompter: SpelledPrompter, weights: str) -> str:
    lines = [f"FROM ./{weights}", f'TEMPLATE """{go_template(prompter)}"""']
    # The format has no escapes. A system prompt that it cannot hold is in the template all the same.
    if (system := prompter.system) and _fits_quotes(system):
        lines.append(f'SYSTEM """{system}"""')
    stops = prompter.spelling.tokenizer.convert_ids_to_tokens(prompter.prompting.stop_token_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own default changes answers that repeat a word
    return "\n".join(lines) + "\n"


def _fits_quotes(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()


def go_template(prompter: SpelledPrompter) -> str:
    plain = _between_texts(prompter, None)
    instructed = _between_texts(prompter, _SYSTEM)
    gap = {name: _either("$.System", instructed[name], plain[name]) for name in plain}
    is_last = "eq (len (slice $.Messages $i)) 1"
    before_user = _either(
        "$begun", _either(is_last, gap["last"], gap["middle"]), _either(is_last, gap["only"], gap["first"])
    )
    user = before_user + "{{ .Content }}" + _either(is_last, gap["end"], "")
    if not prompter.is_chat:  # such a model knows one prompt at a time
        return f"{SIGNATURE}\n{{{{- range $i, $_ := .Messages }}}}{_either(is_last, user, '')}{{{{ end }}}}"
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


def _between_texts(prompter: SpelledPrompter, system: str | None) -> dict[str, str]:
    """Go for what stands before each kind of turn, and after the last."""
    one = prompter.text([_TEXT], system).split(_TEXT)
    five = prompter.text([_TEXT] * 5, system).split(_TEXT) if prompter.is_chat else [one[0]] * 6
    if (len(one), len(five)) != (2, 6):
        raise InputError(
            "The chat template does not print each message once, so Ollama cannot follow it. "
            "Export as gguf, or train with another model.chat_template."
        )
    gaps = {
        "only": one[0],
        "first": five[0],
        "answer": five[1],
        "middle": five[2],
        "last": five[4],
        "end": one[1],
    }
    return {name: "{{ $.System }}".join(map(_literal, text.split(_SYSTEM))) for name, text in gaps.items()}


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return (
        f"{{{{ if {condition} }}}}{then}" + (f"{{{{ else }}}}{otherwise}" if otherwise else "") + "{{ end }}"
    )


def _literal(text: str) -> str:
    """A Go string, so that nothing in the text is read as template or as Modelfile."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n")
    escaped = "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}" for character in escaped
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""
