"""`looptrain chat RUN`: talk to a run's result, with the prompt format that it was trained on."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

import torch
from transformers import TextStreamer

from looptrain.data.formats.images import TAG, mark, with_images_placed
from looptrain.data.formats.records import ChatRecord, Message, Record
from looptrain.data.formats.tools import read_tool_file
from looptrain.data.render.template import REMEDY, Tools
from looptrain.errors import InputError, LooptrainError
from looptrain.inference.predictor import Decoding, Predictor, decoding_for, toolbox_of
from looptrain.inference.prompter import (
    Prompt,
    Prompter,
    conversation,
    fixed_question,
    refuse_unfillable_form,
)
from looptrain.rollouts.agent import new_task
from looptrain.rollouts.episodes import Episode, as_lines, with_task
from looptrain.rollouts.sampler import Sampler
from looptrain.rollouts.sampling import Sampling, Seed
from looptrain.rollouts.tools import Environment
from looptrain.rollouts.turns import calling, with_reasoning_field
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
    decoding = decoding_for(stored, args.max_new_tokens, sampling, args.seed, args.schema)
    if args.prompt == "" and not (args.image or stored.config.method.has_environment):
        raise InputError("--prompt is empty. Give it a text, or leave it out to chat.")
    with inference_job() as processes:
        return _chat(stored, processes, decoding, args)


def _chat(stored: StoredRun, processes: Processes, decoding: Decoding, args: Namespace) -> int:
    tools = None if args.tools is None else read_tool_file(Path(args.tools).expanduser())
    on_base, seeds = args.base, ((decoding.seed, number) for number in count())
    in_form = _message_form(stored, args.whole_prompt)
    files = [_image_file(name) for name in args.image or ()]  # for the next message
    toolbox = None if tools else toolbox_of(stored)  # with --tools, the user answers the calls
    environment = toolbox.take_environment() if toolbox else None
    predictor = Predictor.load(stored, processes, on_base, toolbox)
    prompter = predictor.prompter
    if args.system is not None and prompter.prompting.style == "text":
        raise InputError(f"{stored.path} was trained on plain text, so leave --system out.")
    if tools and not prompter.is_chat:
        raise InputError(f"{stored.path} was not trained on chats, so leave --tools out.")
    if tools:
        _refuse_unusable_tools(prompter, tools, args.tools)
    if args.prompt is not None:
        question = in_form(args.prompt) if args.prompt else fixed_question(stored.config.data)
        _reply(predictor, [_user_message(question, files)], tools, environment, decoding, next(seeds), args)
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
                predictor = Predictor.load(stored, processes, on_base, toolbox)
        elif word.startswith("/image "):
            try:
                files.append(_image_file(word.removeprefix("/image ").strip(" '\"")))
            except InputError as error:
                warn(str(error))
        elif word[:1] == "/" and word[1:].isalpha():
            say(help_text)
        elif word or files or (environment and not turns):
            text = in_form(text) if word else fixed_question(stored.config.data)
            if tools and word.startswith("/result "):
                message = {"role": "tool", "content": word.removeprefix("/result ")}
                turns = _ready_for(message, turns, prompter, tools)
            else:
                message, files = _user_message(text, files), []
            try:
                turns = _reply(predictor, [*turns, message], tools, environment, decoding, next(seeds), args)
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
            return [*turns[:-1], calling(calls)]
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
    predictor: Predictor,
    turns: list[Message],
    tools: Tools,
    environment: Environment | None,
    decoding: Decoding,
    seed: Seed,
    args: Namespace,
) -> list[Message]:
    """Print the answer while it is generated, and return the conversation with it added."""
    prompter, limit = predictor.prompter, predictor.sampler.positions
    if environment and len(turns) == 1:  # it sets the task once, and keeps its state through the chat
        turns = with_task(turns, _task_of(environment, turns, seed))
    tools = predictor.toolbox.schemas if predictor.toolbox else tools

    def record_of(turns: list[Message]) -> Record:
        return predictor.opened([ChatRecord(turns, tools or [], args.system, is_prompt=True)])[0]

    def prompt_for(turns: list[Message]) -> Prompt:
        record = record_of(turns)
        return predictor.prompter.prompt(record)

    prompt = prompt_for(turns)
    while len(prompt.tokens) + min(decoding.max_new_tokens, limit // 4) > limit:
        questions = [index for index, message in enumerate(turns) if message["role"] == "user"]
        if len(questions) < 2:
            break
        say("(the oldest question and its answer are dropped, to fit the model's context)")
        turns = turns[questions[1] :]
        prompt = prompt_for(turns)
    if prompter.prompting.needs_images and not prompt.images:
        how = "/image FILE" if args.prompt is None else "--image FILE"
        raise InputError(f"Every trained prompt had an image. Show one with {how}.")
    streamer = _AnswerStreamer(prompter, predictor.sampler.stop_ids)
    if toolbox := predictor.toolbox:
        chat = prompter.as_chat(record_of(turns))

        def play() -> list[Message]:
            predictor.prepare_to_see([prompt])
            episode = Episode(toolbox, predictor.turns, chat, environment, "")
            return _play(episode, predictor.sampler, streamer, decoding, seed)

        return [*turns, *predictor.with_fp32_fallback(play)]

    def stream() -> list[list[int]]:
        with streamer.streaming():
            return predictor.answer([prompt], decoding, [seed], on_token=streamer.show)

    [tokens] = predictor.with_fp32_fallback(stream)
    answer = predictor.as_prediction(tokens)
    if answer.is_cut and decoding.schema and args.prompt is not None:  # a script must not take it for JSON
        raise LooptrainError("The answer was cut at the token limit. Raise --max-new-tokens.")
    if answer.is_cut:
        say("(cut at the token limit)")
    if not prompter.is_chat:
        return []  # it was not trained on conversations, so no history is kept
    return [*turns, {"role": "assistant", "content": answer.text}]


def _task_of(environment: Environment, turns: list[Message], seed: Seed) -> str:
    """Reset the environment, and show what it adds to the prompt."""
    try:
        with redirect_stdout(sys.stderr):
            task = new_task(environment, {"prompt": deepcopy(turns)}, seed)
    except InputError as error:
        raise InputError(
            f"{error} `chat` gives it only a prompt. If it needs a row's columns, use `predict`."
        ) from None
    if task:
        say(task)
    return task


def _play(
    episode: Episode, sampler: Sampler, streamer: "_AnswerStreamer", decoding: Decoding, seed: Seed
) -> list[Message]:
    """Print an agent's answers and its tools' results as they come, and return them."""
    episode.takes_replies = False  # here the user answers
    episode.on_result = lambda result: say(as_lines([result]))
    episode.begin(sampler, decoding.max_new_tokens, seed)
    with streamer.streaming(), redirect_stdout(sys.stderr):
        sampler.converse(
            [episode], decoding.sampling, remedy="Lower --max-new-tokens.", on_token=streamer.show
        )
    if episode.error:
        raise episode.error
    if episode.is_cut:
        say("(cut at the limit on tokens or turns)")
    return with_reasoning_field(episode.messages)


class _AnswerStreamer(TextStreamer):
    """Prints each answer on a line of its own, to the stdout that it was made with."""

    def __init__(self, prompter: Prompter, stop_ids: list[int]) -> None:
        super().__init__(prompter.tokenizer, clean_up_tokenization_spaces=False)
        self._prompter, self._stop_ids, self._out = prompter, stop_ids, sys.stdout
        self._lead, self._is_open = prompter.answer_lead, False  # the lead is left out at an answer's start

    def show(self, token: int) -> None:
        self._is_open = token not in self._stop_ids
        if self._is_open:
            self.put(torch.tensor([token]))
        else:
            self.end()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """End the line of an answer that was cut, or that failed and may begin again."""
        try:
            yield
        finally:
            if self._is_open:
                self.show(self._stop_ids[0])

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            text, self._lead = text.removeprefix(self._lead), ""
        print(printable(text), end="\n" if stream_end else "", file=self._out, flush=True)
        if stream_end:
            self._lead = self._prompter.answer_lead
