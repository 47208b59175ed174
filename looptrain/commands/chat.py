"""`looptrain chat RUN`: talk to a run's result, with the prompt format that it was trained on."""

import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from looptrain.errors import InputError
from looptrain.inference.generate import generate
from looptrain.inference.prompter import Prompter
from looptrain.inference.result import Result, load_result
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import read_json
from looptrain.terminal import printable, say, warn

_HELP = (
    "/base and /tuned switch the model, /new forgets the chat, /quit ends it. End a line with \\ to go on."
)


def run(args: Namespace) -> int:
    folder = RunFolder.existing(args.run)
    if args.max_new_tokens < 1:
        raise InputError("--max-new-tokens must be 1 or more.")
    if args.prompt == "":
        raise InputError("--prompt is empty. Give it a text, or leave it out to chat.")
    on_base = args.base
    result = load_result(folder, base_only=on_base)
    if args.system is not None and result.prompting.style == "text":
        raise InputError(f"{folder.path} was trained on plain text, so leave --system out.")
    prompter = Prompter(result, [row["prompt"] for row in read_json(folder.prompts)])
    if args.prompt is not None:
        _reply(result, prompter, [args.prompt], args)
        return 0

    say(_HELP)
    turns: list[str] = []
    while (text := _read_message("base" if on_base else "tuned")) is not None:
        word = text.strip()
        if word == "/quit":
            break
        if word == "/new":
            turns = []
        elif word in ("/base", "/tuned"):
            if on_base != (word == "/base"):
                on_base = not on_base
                del result  # free it first, since both models may not fit in memory
                result = load_result(folder, base_only=on_base)
        elif word[:1] == "/" and word[1:].isalpha():
            say(_HELP)
        elif word:
            try:
                turns = _reply(result, prompter, [*turns, text], args)
            except InputError as error:
                warn(str(error))
            except KeyboardInterrupt:
                say("\n(interrupted, and left out of the chat)")
    return 0


def _read_message(label: str) -> str | None:
    """Read one message, which a final backslash continues on the next line. None at the end of input."""
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and a history
    labels = (f"{label}> ", "... ") if sys.stdin.isatty() else ("", "")
    try:
        text = input(labels[0])
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{input(labels[1])}"
    except EOFError:
        return None
    return text


def _reply(result: Result, prompter: Prompter, turns: list[str], args: Namespace) -> list[str]:
    """Print the answer while it is generated, and return the conversation with it added."""
    prompt = prompter.tokens(turns, args.system)
    limit = result.base.max_positions
    while limit and len(turns) > 1 and len(prompt) + min(args.max_new_tokens, limit // 4) > limit:
        say("(the oldest question and its answer are dropped, to fit the model's context)")
        turns = turns[2:]
        prompt = prompter.tokens(turns, args.system)
    stops = result.prompting.stop_token_ids
    [tokens] = generate(
        result.model, [prompt], stops, args.max_new_tokens, _AnswerStreamer(result.tokenizer, stops)
    )
    if tokens[-1] in stops:
        tokens.pop()
    elif args.prompt is None:
        say("(cut at the token limit)")
    if result.prompting.style != "chat":
        return []  # it was not trained on conversations, so no history is kept
    return [*turns, result.tokenizer.decode(tokens)]


class _AnswerStreamer(TextStreamer):
    """Prints an answer without its stop token. Other special tokens stay: they may mark a tool call."""

    def __init__(self, tokenizer: Any, stop_token_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stop_token_ids = stop_token_ids

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._stop_token_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)
