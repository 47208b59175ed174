"""An episode: the model answers, its calls are run, their results are added, and it answers again."""

import json
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from looptrain.data.example import Example, PlacedImages
from looptrain.data.formats.images import with_marks_replaced
from looptrain.data.formats.records import ChatRecord, Message
from looptrain.data.read.row import RowError
from looptrain.data.render.chat import IS_RESULT
from looptrain.errors import InputError
from looptrain.rollouts.sampled import TokenSampler
from looptrain.rollouts.sampling import Request, Rollout, Seed, noise_key
from looptrain.rollouts.tools import Environment, Toolbox, ToolResult, Worker
from looptrain.rollouts.turns import Reading, TurnFormat

_SHORT_RESULT = 128  # in tokens; such a result is not cut to leave space for an answer
_MAX_TOKEN_CHARACTERS = 16  # a text is cut to this many for each token before it is tokenized
_CUT = " [cut]"
_BROKEN_CALL = "The tool call could not be read. Write it again, with a name and valid arguments."


def with_task(messages: list[Message], task: str) -> list[Message]:
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + task}]


class Episode:
    """A Dialogue for the sampler. A fault in an environment's own hook ends it, and is kept as `error`."""

    def __init__(
        self,
        toolbox: Toolbox,
        turns: TurnFormat,
        chat: ChatRecord,
        environment: Environment | None,
        task: str,
    ) -> None:
        """`task` is added to the chat's last message."""
        self._toolbox, self._turns, self._settings = toolbox, turns, toolbox.settings
        self.environment, self.task = environment, _plain(task)
        self.chat = replace(chat, messages=with_task(chat.messages, self.task), tools=toolbox.schemas)
        self.takes_replies = bool(environment and "get_reply" in environment.hooks)
        self.on_result: Callable[[Message], None] = lambda _: None
        self.messages: list[Message] = []  # those after the prompt
        self.requests: list[Request] = []
        self.answers: list[Rollout] = []
        self.tokens: list[int] = []  # the answers and what came between them
        self.is_sampled: list[bool] = []
        self.is_cut = False  # it ended at a limit
        self.calls = self.failures = 0
        self.tool_seconds = 0.0
        self.error: InputError | None = None
        self._work: Future[list[Message]] | None = None

    def begin(self, sampler: TokenSampler, max_tokens: int, seed: Seed) -> None:
        """Make the first request. `max_tokens` is for all answers and results together."""
        self._stop_ids, self._seed = set(sampler.stop_ids), seed
        try:
            prompt = self._turns.prompt(self.chat)
        except RowError as error:
            raise InputError(f"{error}.") from None
        self._max_tokens = sampler.token_budget(prompt.input_ids.tolist(), max_tokens)
        self._max_length = len(prompt) + self._max_tokens
        self._ask(prompt.input_ids.tolist(), prompt.images, [])

    def next_request(self) -> Request | None:
        if self._work:
            work, self._work = self._work, None
            try:
                self._go_on(work.result())
            except InputError as error:
                self.error = error
        return self.requests[-1] if len(self.requests) > len(self.answers) else None

    def add(self, answer: Rollout) -> Future[list[Message]] | None:
        turns, self.is_cut = self._turns, answer.tokens[-1] not in self._stop_ids
        text = turns.decode(answer.tokens[: len(answer.tokens) - (not self.is_cut)])
        text = text if self.answers else self.chat.prefill + text
        reading = turns.read(self.requests[-1].prompt, text, self.chat.tools, not self.is_cut)
        self.answers.append(answer)
        self.messages.append(reading.message)
        self._extend(answer.tokens, True)
        wants_tools = bool(reading.calls or reading.has_broken_call)
        self.is_cut |= wants_tools and len(self.answers) == self._settings.max_turns
        if not self.is_cut and not math.isnan(answer.log_probs[-1]) and (wants_tools or self.takes_replies):
            self._work = Worker().submit(partial(self._respond, reading))
        return self._work

    def examples(self, row: Example) -> list[Example]:
        """The sequences to train on: one, and another wherever the template has rewritten an earlier turn."""
        branches: list[tuple[Request, list[bool], list[float]]] = []
        sequence: list[int] = []
        for request, answer in zip(self.requests, self.answers, strict=True):
            continues = bool(branches) and request.prompt[: len(sequence)] == sequence
            _, is_target, log_probs = branches.pop() if continues else (request, [], [])
            is_target += [False] * (len(request.prompt) - len(is_target)) + [True] * len(answer.tokens)
            sequence = request.prompt + answer.tokens
            branches.append((request._replace(prompt=sequence), is_target, log_probs + answer.log_probs))
        return [
            replace(_like(row, each.prompt, is_target), images=each.images, extras={"sampler": np.array(own)})
            for each, is_target, own in branches
        ]

    def transcript(self, row: Example) -> Example:
        """The first prompt, and then each answer and result in turn."""
        first = self.requests[0]
        is_target = [False] * len(first.prompt) + self.is_sampled
        return replace(_like(row, first.prompt + self.tokens, is_target), images=first.images)

    def _respond(self, reading: Reading) -> list[Message]:
        """The messages that follow an answer. It runs in a thread, while the sampler goes on."""
        if self.environment and not (reading.calls or reading.has_broken_call):
            reply = self.environment.reply(reading.message["content"])
            return [] if reply is None else [{"role": "user", "content": reply}]
        started = time.perf_counter()
        results = self._toolbox.run(reading.calls, self.environment)
        results = results or [ToolResult.failure("unknown", _BROKEN_CALL)]
        self.tool_seconds += time.perf_counter() - started
        self.calls += len(results)
        self.failures += sum(each.has_failed for each in results)
        if reading.has_broken_call and self._turns.role_for_unreadable_calls == "user":
            return [{"role": "user", "content": results[0].text}]
        return [{"role": "tool", "name": each.name, "content": each.text} for each in results]

    def _go_on(self, results: list[Message]) -> None:
        """Ask for the next answer, if there are results and the limits leave space for them."""
        if not results or len(self.answers) == self._settings.max_turns:
            self.is_cut = bool(results)
            return
        left = self._max_tokens - len(self.tokens)
        results = [
            each | {"content": self._bounded(each["content"], left // 2 // len(results))} for each in results
        ]
        later = [
            each | {IS_RESULT: True} if each["role"] == "user" else each for each in self.messages + results
        ]
        chat = replace(self.chat, messages=self.chat.messages + later, prefill="")
        sampled = self.requests[-1].prompt + self.answers[-1].tokens
        try:
            tokens, images, added = self._turns.after(chat, len(results), sampled, self._stop_ids)
        except RowError:  # no server could go on from what the model wrote
            self.is_cut = True
            return
        self.is_cut = len(added) >= left or len(tokens) >= self._max_length
        if not self.is_cut:
            self.messages += results
            self._ask(tokens, images, added)
            for result in results:
                self.on_result(result)

    def _ask(self, tokens: list[int], images: PlacedImages, added: list[int]) -> None:
        self._extend(added, False)
        limit = min(self._max_tokens - len(self.tokens), self._max_length - len(tokens))
        key = noise_key((*self._seed, len(self.answers)))
        self.requests.append(Request(tokens, limit, key, images, self))

    def _extend(self, tokens: list[int], is_sampled: bool) -> None:
        self.tokens += tokens
        self.is_sampled += [is_sampled] * len(tokens)

    def _bounded(self, text: str, share: int) -> str:
        """A result within `max_result_tokens`. A long one is also cut to its `share` of the tokens left."""
        turns, limit = self._turns, self._settings.max_result_tokens
        start = _plain(text[: (limit + 1) * _MAX_TOKEN_CHARACTERS])
        tokens = turns.tokenizer.encode(
            start, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        limit = limit if len(tokens) <= _SHORT_RESULT else min(limit, share)
        is_whole = len(tokens) <= limit and len(text) <= (limit + 1) * _MAX_TOKEN_CHARACTERS
        return start if is_whole else turns.decode(tokens[: max(limit, 0)]) + _CUT


def as_lines(messages: Sequence[Message]) -> str:
    """An episode for a reader, with a line for each text and each call."""
    lines = []
    for message in messages:
        lines += [f"(reasoning) {thought}"] if (thought := message.get("reasoning_content")) else []
        if message["content"] or "tool_calls" not in message:
            lines.append(f"{message.get('name', message['role'])}: {message['content']}")
        for call in (each["function"] for each in message.get("tool_calls", ())):
            lines.append(
                f"assistant calls {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"
            )
    return "\n".join(lines)


def _plain(text: str) -> str:
    """The text without broken characters, and without any that would pass for an image's mark."""
    [message] = with_marks_replaced([{"content": text.encode(errors="replace").decode()}], lambda _: "")
    return str(message["content"])


def _like(row: Example, tokens: Sequence[int], is_target: Sequence[bool]) -> Example:
    """An example of these tokens, whose targets have the row's weight."""
    weights = None if row.weights is None else np.full(sum(is_target), row.weights[-1])
    return replace(row, input_ids=np.array(tokens, np.int32), is_target=np.array(is_target), weights=weights)
