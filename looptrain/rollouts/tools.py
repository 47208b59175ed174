"""The user's tools and environments, in the shape that TRL takes them: loading them, and running calls.

Their code runs in threads, so that the sampler goes on meanwhile and a call that hangs can be left behind.
"""

import inspect
import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import field_validator
from transformers.utils import get_json_schema

from looptrain.config.fields import Count, Duration, Free, FunctionName, MayBeCode, SameTokens, seconds
from looptrain.config.schema import MethodConfig
from looptrain.errors import InputError, cause_of
from looptrain.scoring.tool_calls import Call
from looptrain.terminal import say
from looptrain.user_code import UserFunction, accepted, awaited, load_for_use, shown_name

_HOOKS = "reset", "get_reward", "get_reply"  # an environment's other public methods are its tools
_TIMEOUTS_FOR_A_HOOK = 10  # starting a container, for one, takes longer than a call should
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_URL_WITH_SECRETS = re.compile(r"(?<=://)[^\s/@]*@|\?\w+=\S*")


class AgentSettings(MethodConfig):
    """The keys of `[method]` that make an answer an episode of several turns."""

    tools: SameTokens[MayBeCode[list[FunctionName]]] = []
    """Your functions that the model may call, as `file.py:function`."""
    environment: SameTokens[MayBeCode[FunctionName | None]] = None
    """Your class with `reset`, as `file.py:Class`. Its other public methods are tools."""
    max_turns: Count = 8
    """The most answers in an episode."""
    tool_timeout: Free[Duration] = "30s"
    """After this, a call counts as failed. An environment's own hooks may take ten times as long."""
    max_result_tokens: Count = 2048
    """A longer result is cut."""

    @field_validator("environment", mode="before")
    @classmethod
    def _is_one(cls, environment: Any) -> Any:
        if isinstance(environment, dict):
            raise ValueError("method.environment takes one class. Let its `reset` choose a task by the row")
        return environment

    @property
    def is_agent(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def has_environment(self) -> bool:
        return bool(self.environment)


class ToolResult(NamedTuple):
    """What the model is told of one call."""

    name: str
    text: str
    has_failed: bool = False

    @classmethod
    def failure(cls, name: str, problem: str) -> "ToolResult":
        return cls(name, str({"error": problem}), True)  # as TRL words it, since rewards may look for that


class Worker:
    """A thread that runs functions in turn. Unlike an executor's, it does not keep the process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="looptrain-tool", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[[], Any], timeout: float | None = None) -> Future[Any]:
        """Call it, and await its result if it is `async`. Only then can `timeout` cancel it."""
        future = Future[Any]()
        self._jobs.put((future, lambda: awaited(function(), timeout)))
        return future


def _work(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        try:
            job[0].set_result(job[1]())
        except BaseException as error:  # a tool may call sys.exit
            job[0].set_exception(error)
        del job  # it may be all that keeps its Worker alive


class Environment:
    """One of the user's objects. It has a thread of its own, as SQLite and browser drivers require."""

    def __init__(self, factory: UserFunction, timeout: float) -> None:
        self._factory, self._timeout = factory, _TIMEOUTS_FOR_A_HOOK * timeout
        self.worker, self.has_hung = Worker(), False
        self.object = self._finished("starting it", factory.function)
        methods = [name for name, _ in inspect.getmembers(type(self.object), inspect.isfunction)]
        self.hooks = {name: getattr(self.object, name) for name in methods if name in _HOOKS}
        self.tools = {n: getattr(self.object, n) for n in methods if n not in _HOOKS and n[0] != "_"}
        if "reset" not in self.hooks:
            raise self._refusal("it has no method reset(self, **row)")

    def reset(self, columns: Mapping[str, Any]) -> str:
        """Begin an episode. Returns the text to add to the prompt."""
        reset = self.hooks["reset"]
        return self._text_of("reset", partial(reset, **accepted(reset, columns))) or ""

    def reply(self, answer: str) -> str | None:
        """The user's next message after an answer without a call, or None to end the episode."""
        return self._text_of("get_reply", partial(self.hooks["get_reply"], answer))

    def reward(self) -> Any:
        return self._finished("get_reward", self.hooks["get_reward"])

    def _text_of(self, what: str, function: Callable[[], Any]) -> str | None:
        value = self._finished(what, function)
        return None if value is None else _as_text(value, what)

    def _finished(self, what: str, function: Callable[[], Any]) -> Any:
        """The function's result. Once a call has hung, a failure may be the model's doing, and gives None."""
        work = self.worker.submit(function)
        is_done = bool(wait([work], self._timeout).done)
        if is_done and not work.exception():
            return work.result()
        if self.has_hung:
            return None
        if not (error := is_done and work.exception()):
            raise self._refusal(f"{what} took over {self._timeout:g} s", "Raise method.tool_timeout")
        raise self._refusal(f"{what} raised {_without_secrets(self._factory.explain(error), True)}")

    def _refusal(self, problem: str, remedy: str = "Correct it") -> InputError:
        name = shown_name(self._factory.name)
        return InputError(
            f"method.environment: in {name}, {problem}. {remedy}, and run the same command again."
        )


class Toolbox:
    """A run's tools, and its environments. Those are made as needed, and reset for later episodes."""

    def __init__(self, settings: AgentSettings) -> None:
        modules = self.modules = dict[str, ModuleType]()  # the files that have been loaded
        self.settings = settings
        self._timeout, self._reported = seconds(settings.tool_timeout), set[str]()
        loaded = [load_for_use(name, "method.tools", modules) for name in settings.tools]
        self.factory = (
            load_for_use(name, "method.environment", modules) if (name := settings.environment) else None
        )
        self._idle = [Environment(self.factory, self._timeout)] if self.factory else []
        self.environment_class: type = type(self._idle[0].object if self._idle else None)
        self.schemas = [_schema(each.function, "method.tools") for each in loaded]
        self.schemas += [
            _schema(tool, "method.environment") for own in self._idle for tool in own.tools.values()
        ]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"method.tools: two tools are named {repeated[0]}. Rename one.")
        self._functions = dict(zip(self._names, loaded, strict=False))
        self.digests = {name: each.digest for name, each in self._functions.items()}
        self.digests |= {"the environment": self.factory.digest} if self.factory else {}

    def take_environment(self) -> Environment | None:
        if self._idle:
            return self._idle.pop()
        return Environment(self.factory, self._timeout) if self.factory else None

    def give_back(self, environment: Environment | None) -> None:
        if environment and not environment.has_hung:
            self._idle.append(environment)

    def run(self, calls: Sequence[Call], environment: Environment | None) -> list[ToolResult]:
        """Run one turn's calls. Functions run side by side. An environment's methods run in their order."""
        started = {
            at: Worker().submit(partial(self._result, call, None))
            for at, call in enumerate(calls)
            if call[0] in self._functions
        }
        own = {at: self._result(call, environment) for at, call in enumerate(calls) if at not in started}
        return [own[at] if at in own else started[at].result() for at in range(len(calls))]

    def _result(self, call: Call, environment: Environment | None) -> ToolResult:
        name, arguments = call
        if name not in self._names:
            return ToolResult.failure(
                name, f"There is no tool {name}. The tools are: {', '.join(self._names)}."
            )
        function = environment.tools[name] if environment else self._functions[name].function
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            return ToolResult.failure(name, str(error))
        copied = json.loads(json.dumps(arguments))  # the tool may edit them, and they are part of the chat
        worker = environment.worker if environment else Worker()
        work = worker.submit(partial(function, **copied), self._timeout + 1)
        if not wait([work], self._timeout).done:
            if environment:  # its thread may never come back
                environment.worker, environment.has_hung = Worker(), True
            self._report(name, "took longer than method.tool_timeout")
            return ToolResult.failure(name, f"The call timed out after {self._timeout:g} seconds.")
        if (raised := work.exception()) is None:
            try:
                return ToolResult(name, _as_text(work.result(), name))
            except InputError:
                raise
            except Exception as error:  # a number of thousands of digits has no `str`, for one
                raised = error
        code = self._functions.get(name) or self.factory
        self._report(name, f"raised {_without_secrets(code.explain(raised), True) if code else ''}")
        return ToolResult.failure(name, _without_secrets(str(raised) or type(raised).__name__, True))

    def _report(self, name: str, problem: str) -> None:
        """Show each tool's first failure, since the fault may be in the tool and not in the call."""
        if name not in self._reported:
            self._reported.add(name)
            say(f"The tool {name} {problem}. The model is told of each such failure.")


def _schema(function: Callable[..., Any], setting: str) -> dict[str, Any]:
    try:
        return dict(get_json_schema(function))
    except Exception as error:
        private = ", or begin its name with _ if it is no tool" if inspect.ismethod(function) else ""
        raise InputError(
            f"{setting}: {getattr(function, '__name__', function)} cannot be described to the model "
            f"({cause_of(error)}). Give it type hints and a docstring with an Args section{private}."
        ) from None


def _as_text(value: Any, origin: str) -> str:
    """A result as the model reads it. As in TRL, a list of content parts stands for their text."""
    parts = value if isinstance(value, list) else []
    # A part has its content under the name of its type, as in {"type": "text", "text": ...}.
    kinds = {
        str(part["type"]) if isinstance(part, dict) and str(part.get("type")) in part else ""
        for part in parts
    }
    if kinds & {"image", "image_url"}:
        raise InputError(f"{origin} returned an image, and only a row's prompt may have one. Return text.")
    return _without_secrets("".join(str(part["text"]) for part in parts) if kinds == {"text"} else str(value))


def _without_secrets(text: str, is_error: bool = False) -> str:
    """Hide this process's keys, since episodes are stored. An error may also quote a URL with one."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _URL_WITH_SECRETS.sub("", text) if is_error else text
