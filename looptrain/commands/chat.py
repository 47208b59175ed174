"""`looptrain chat RUN`: talk to a run's result, with the prompt format that it was trained on."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from transformers import TextStreamer

from looptrain.data.formats.images import TAG, mark, with_images_placed
from looptrain.data.formats.records import ChatRecord, Message
from looptrain.data.formats.tools import read_tool_file
from looptrain.data.render.template import REMEDY, Tools
from looptrain.errors import InputError, NotFiniteError
from looptrain.inference.predictor import Decoding, Predictor, token_limit
from looptrain.inference.prompter import (
    Prompt,
    Prompter,
    conversation,
    fixed_question,
    refuse_unfillable_form,
)
from looptrain.rollouts.sampling import Sampling, Seed
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.stored import StoredRun
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes, inference_job
from looptrain.scoring.tool_calls import calls_as_written
from looptrain.storage.images import ImageError, decode, read_content
from looptrain.terminal import printable, say, warn

_HELP = (
    "/base and /tuned switch the model, /new forgets the chat, /quit ends it. End a line with \\ to go on."
)
_IMAGE_HELP = " /image FILE shows an image with the next message."
_TOOLS_HELP = " /result TEXT answers a tool call."


def run(args: Namespace) -> int:
    stored = open_result(args.run, args.trust_code)
    stored.require_final()
    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    decoding = Decoding(token_limit(stored, args.max_new_tokens), sampling, args.seed)
    if args.prompt == "" and not args.image:
        raise InputError("--prompt is empty. Give it a text, or leave it out to chat.")
    with inference_job() as processes:
        return _chat(stored, processes, decoding, args)


def _chat(stored: StoredRun, processes: Processes, decoding: Decoding, args: Namespace) -> int:
    tools = None if args.tools is None else read_tool_file(Path(args.tools).expanduser())
    on_base, seeds = args.base, ((decoding.seed, number) for number in count())
    in_form = _message_form(stored, args.whole_prompt)
    files = [_image_file(name) for name in args.image or ()]  # for the next message
    predictor = Predictor.load(stored, processes, on_base)
    prompter = predictor.prompter
    if args.system is not None and prompter.prompting.style == "text":
        raise InputError(f"{stored.path} was trained on plain text, so leave --system out.")
    if tools and not prompter.is_chat:
        raise InputError(f"{stored.path} was not trained on chats, so leave --tools out.")
    if tools:
        _refuse_unusable_tools(prompter, tools, args.tools)
    if prompter.prompting.needs_images and not files:
        if args.prompt is not None:
            raise InputError("Every trained prompt had an image. Show one with --image FILE.")
        warn("every trained prompt had an image. Show one with /image FILE.")
    if args.prompt is not None:
        question = in_form(args.prompt) if args.prompt else fixed_question(stored.config.data)
        _reply(predictor, [_user_message(question, files)], tools, decoding, next(seeds), args)
        return 0

    help_text = _HELP + _TOOLS_HELP if tools else _HELP
    if files or prompter.prompting.image_settings is not None:
        help_text += _IMAGE_HELP
    say(help_text)
    turns: list[Message] = []
    while (text := _read_message("base" if on_base else "tuned")) is not None:
        word = text.strip()
        if word == "/quit":
            break
        if word == "/new":
            turns = []
        elif word in ("/base", "/tuned"):
            if on_base != (word == "/base"):
                on_base = not on_base
                del predictor  # free it first, since both models may not fit in memory
                reclaim_memory(processes.device)
                predictor = Predictor.load(stored, processes, on_base)
        elif word.startswith("/image "):
            try:
                files.append(_image_file(word.removeprefix("/image ").strip(" '\"")))
            except InputError as error:
                warn(str(error))
        elif word[:1] == "/" and word[1:].isalpha():
            say(help_text)
        elif word or files:
            text = in_form(text) if word else fixed_question(stored.config.data)
            if tools and word.startswith("/result "):
                message = {"role": "tool", "content": word.removeprefix("/result ")}
                turns = _ready_for(message, turns, prompter, tools)
            else:
                message, files = _user_message(text, files), []
            try:
                turns = _reply(predictor, [*turns, message], tools, decoding, next(seeds), args)
            except InputError as error:
                warn(str(error))
            except KeyboardInterrupt:
                say("\n(interrupted, and left out of the chat)")
    return 0


def _image_file(name: str) -> str:
    """The full path of an image, which is checked at once."""
    path = Path(name).expanduser().absolute()
    try:
        decode(read_content(path))
    except ImageError as error:
        raise InputError(f"{name} {error}.") from None
    return str(path)


def _user_message(text: str, files: list[str]) -> Message:
    """The message with its images at its <image> tags if it has one for each, or else before its text."""
    if text.count(TAG) != len(files):
        return {"role": "user", "content": "".join(map(mark, files)) + text}
    return with_images_placed([{"role": "user", "content": text}], files, Path())[0]


def _message_form(stored: StoredRun, whole_prompt: bool) -> Callable[[str], str]:
    """A function that applies the run's `data.prompt` template to a typed message."""
    if whole_prompt:
        return str
    prompting = stored.prompting
    remedy = "Add --whole-prompt, and write each message in that form yourself."
    refuse_unfillable_form(stored.config.data, prompting, remedy)
    return prompting.in_form


def _ready_for(result: Message, turns: list[Message], prompter: Prompter, tools: Tools) -> list[Message]:
    """The turns, ready for a tool result: some templates need the last answer's tool calls parsed first."""
    try:
        prompter.chat_tokens([*turns, result], None, tools)
    except InputError:
        if calls := calls_as_written(turns[-1]["content"]) if turns else []:
            functions = [
                {"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls
            ]
            return [*turns[:-1], {"role": "assistant", "content": "", "tool_calls": functions}]
    return turns


def _refuse_unusable_tools(prompter: Prompter, tools: Tools, file: str) -> None:
    """If the chat template fails on the tools, raise an error that names their file."""
    try:
        prompter.chat_tokens(conversation(["a"], None), None, tools)
    except InputError as error:
        why = str(error).partition(": ")[2].partition(REMEDY)[0].rstrip(". ")
        raise InputError(
            f"{file}: {why}. Give each tool a description and a JSON schema of parameters."
        ) from None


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


def _reply(
    predictor: Predictor, turns: list[Message], tools: Tools, decoding: Decoding, seed: Seed, args: Namespace
) -> list[Message]:
    """Print the answer while it is generated, and return the conversation with it added."""
    prompter, limit = predictor.prompter, predictor.sampler.positions

    def prompt_for(turns: list[Message]) -> Prompt:
        [record] = predictor.opened([ChatRecord(turns, tools or [], args.system, is_prompt=True)])
        return predictor.prompter.prompt(record)

    prompt = prompt_for(turns)
    while len(prompt.tokens) + min(decoding.max_new_tokens, limit // 4) > limit:
        questions = [index for index, message in enumerate(turns) if message["role"] == "user"]
        if len(questions) < 2:
            break
        say("(the oldest question and its answer are dropped, to fit the model's context)")
        turns = turns[questions[1] :]
        prompt = prompt_for(turns)
    streamer = _AnswerStreamer(prompter.tokenizer, clean_up_tokenization_spaces=False)
    streamer.lead = prompter.answer_lead

    def stream() -> list[list[int]]:
        def show(token: int) -> None:
            if token not in predictor.sampler.stop_ids:
                streamer.put(torch.tensor([token]))

        try:
            return predictor.answer([prompt], decoding, [seed], on_token=show)
        except NotFiniteError:
            streamer.end()  # the answer may begin again, on a new line
            raise

    [tokens] = predictor.with_fp32_fallback(stream)
    streamer.end()
    answer = predictor.as_prediction(tokens)
    if answer.is_cut and args.prompt is None:
        say("(cut at the token limit)")
    if not prompter.is_chat:
        return []  # it was not trained on conversations, so no history is kept
    return [*turns, {"role": "assistant", "content": answer.text}]


class _AnswerStreamer(TextStreamer):
    lead = ""  # what is left out at the start

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            text, self.lead = text.removeprefix(self.lead), ""
        super().on_finalized_text(printable(text), stream_end)
