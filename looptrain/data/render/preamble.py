"""Adapting chats to a template that lacks a feature, such as system messages or tools.

Each adaptation is written once, as a step of preamble.jinja. Training runs the steps that a row needs, and
counts them. The same steps are saved before the model's own template, so a server builds the trained prompts.
"""

import json
import re
from collections.abc import Mapping, Sequence, Set
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from jinja2.utils import Namespace

from looptrain.data.formats.records import Message, weight_of
from looptrain.data.formats.turns import split_thinking
from looptrain.data.render.rows import Adaptation
from looptrain.data.render.sandbox import Sandbox
from looptrain.data.render.template import PREAMBLE, PREAMBLE_END, Template, Tools, UnsupportedChat

_STEP_NAME = re.compile(r"^\{#- step: (\w+) -#\}", re.MULTILINE)
_HEAD, *_SECTIONS = re.split(
    r"(?=\{#- step: )", Path(__file__).with_name("preamble.jinja").read_text(encoding="utf-8")
)
_STEPS = {_STEP_NAME.findall(section)[0]: section for section in _SECTIONS}
_STEP_OF = {
    Adaptation.REASONING_TAGGED: "reasoning",
    Adaptation.TOOLS_LISTED: "tool_list",
    Adaptation.CALLS_TAGGED: "tool_calls",
    Adaptation.CALLS_SPLIT: "single_calls",
    Adaptation.SYSTEM_MERGED: "system",
    Adaptation.FIRST_SYSTEM_MERGED: "first_system",
    Adaptation.DOCUMENTS_LISTED: "documents",
    Adaptation.REPEATS_JOINED: "same_role",
}
_WITH_VALUES = {"variables", "form", "returns"}  # the steps that hold something of one run's own
# llama.cpp recognizes LFM2 and DeepSeek by these texts, and then parses only those models' own tool calls.
_FAMILY_MARKS = re.compile(r"(?<=tool)(?=_list_|▁call|s: \[)")


class AdaptedChat:
    """One chat on its way to a template. Each adaptation that it gets is added to `changes`."""

    def __init__(
        self,
        messages: list[Message],
        weights: list[float],
        tools: Tools,
        template: Template,
        changes: set[str],
    ) -> None:
        self.messages, self.tools, self.template, self.changes = messages, tools, template, changes
        self.weights = weights  # one for each answer; 0 if it is not trained
        self.think = False  # whether the template must be given `enable_thinking`

    def adapt_reasoning(self) -> None:
        """Move reasoning to where the template reads it."""
        for message in self.messages:
            if message["role"] != "assistant":
                continue
            inline, rest = split_thinking(message["content"])
            reasoning = message.pop("reasoning", "").strip("\n")
            if (reasoning or inline) and self.template.needs_thinking_flag:
                self.think = True
                self.changes.add(Adaptation.THINKING_FLAG)
            if self.template.has_reasoning:
                message["content"] = rest
                reasoning = "\n".join(dict.fromkeys(filter(None, (reasoning, inline))))
            if reasoning:
                message["reasoning"] = reasoning
        if not self.template.has_reasoning and any("reasoning" in message for message in self.messages):
            self._apply(Adaptation.REASONING_TAGGED)

    def add_documents(self, documents: list[dict[str, Any]]) -> None:
        if with_documents := self.template.with_documents(documents, self.messages, self.tools):
            self.template = with_documents
        else:
            self._apply(Adaptation.DOCUMENTS_LISTED, documents=documents)

    def adapt_tools(self) -> None:
        """Write tools, calls and results into the text of messages, if the template would leave them out."""
        if self.tools and not self.template.lists_tools:
            self._apply(Adaptation.TOOLS_LISTED, tools=self.tools)
            self.tools = None
        if not any(message["role"] == "tool" or "tool_calls" in message for message in self.messages):
            return
        if not self.template.has_calls:
            self._apply(Adaptation.CALLS_TAGGED)
        elif not self.template.has_parallel_calls and max(calls := self._calls_by_answer(), default=0) > 1:
            self._apply(Adaptation.CALLS_SPLIT)
            if (count := max(self._calls_by_answer())) > 1:
                raise UnsupportedChat(
                    f"an answer makes {count} tool calls at once, and the template takes one at a time. "
                    "They cannot become turns of their own, since a result of each does not follow"
                )
            self.weights = [each for each, n in zip(self.weights, calls, strict=True) for _ in range(n or 1)]

    def merge_system_into_user(self, keep_first: bool) -> None:
        """Move each system message to the start of the next user message."""
        self.changes.add(Adaptation.SYSTEM_MERGED)
        while self.messages and self.messages[-1]["role"] == "system":
            self.messages.pop()  # no answer follows it, so it is not needed
        self.messages = _run(("system",) if keep_first else ("first_system", "system"), self.messages)

    def _calls_by_answer(self) -> list[int]:
        return [len(each.get("tool_calls", ())) for each in self.messages if each["role"] == "assistant"]

    def _apply(self, adaptation: Adaptation, **variables: Any) -> None:
        self.changes.add(adaptation)
        self.messages = _run((_STEP_OF[adaptation],), self.messages, **variables)


class SavedTemplate(Template):
    """A template as a server runs it, with its preamble. Only the prompt's form is left to the caller."""

    def _source_to_use(self, source: str, variables: Mapping[str, Any]) -> str:
        return without_form(source, variables)

    def _probe_reasoning(self) -> None:
        super()._probe_reasoning()
        # A server keeps to the saved default, whatever the model has written.
        self.needs_thinking_flag = False

    @property
    def result_markers(self) -> set[str]:
        return {token for token in self._tokens if any(token in source for source in self._sources)}


def join_repeated_roles(messages: list[Message]) -> list[Message]:
    """Join consecutive messages of one role, unless they have different weights."""
    joined = []
    for weight, run in groupby(messages, weight_of):
        joined += [each | {"weight": weight} for each in _run(("same_role",), list(run))]
    return joined if len(joined) < len(messages) else messages


def _run(steps: tuple[str, ...], messages: list[Message], **variables: Any) -> list[Message]:
    """The messages as these steps of the preamble leave them."""
    given = {"messages": messages, "namespace": Namespace, **variables}
    return list(vars(_compiled(steps).make_module(given, shared=True))["messages"])


@cache
def _compiled(steps: tuple[str, ...]) -> jinja2.Template:
    sandbox = Sandbox()
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False, default=str)  # Parquet has dates too
    return sandbox.from_string(_HEAD + "".join(_STEPS[name] for name in steps))


def saved_template(
    tokenizer: Any,
    changed: Mapping[str, int],
    rows: int,
    variables: Mapping[str, Any] | None = None,
    form: Sequence[str] = (),
    tools: Tools = None,
) -> str | dict[str, str] | None:
    """The tokenizer's template after the preamble that builds the prompts of a run of `rows` rows.

    `changed` counts the rows for each change, as the run's report does. `variables` become the template's
    defaults, and each user message is put into `form`. Adaptations from an earlier run's preamble stay,
    since the model was trained with those too. Its form does not, since this run's rows did not get it.
    `tools` are an agent's. Its rows are only prompts, so it gets the steps for any calls that it may make.
    """
    own: str | dict[str, str] | None = tokenizer.chat_template
    if not own:
        return own
    template = Template(tokenizer, variables)
    steps = _steps_for(template, changed, rows, is_agent=bool(tools))
    functions = (tool["function"] for tool in tools or ())
    returns = {each["name"]: each["return"] for each in functions if "return" in each}

    def adapted(source: str) -> str:
        earlier = preamble_steps(source) - {"thinking_on", "thinking_off", *_WITH_VALUES}
        return _after(_preamble(steps | earlier, template.variables, form, returns), source)

    return adapted(own) if isinstance(own, str) else {name: adapted(source) for name, source in own.items()}


def with_preamble_of(source: str, adapted: str) -> str:
    """The template after the preamble that another one has, if it has one."""
    return _after(found[0], source) if (found := PREAMBLE.search(adapted)) else source


def without_form(source: str, variables: Mapping[str, Any]) -> str:
    """The template with a preamble that has no text of the prompts, but these variables as defaults."""
    return _after(_preamble(preamble_steps(source) - _WITH_VALUES, variables, (), {}), source)


def preamble_steps(source: str) -> set[str]:
    """The names of the steps in a template's preamble."""
    found = PREAMBLE.search(source)
    return set(_STEP_NAME.findall(found[0])) if found else set()


def _steps_for(template: Template, changed: Mapping[str, int], rows: int, is_agent: bool) -> set[str]:
    """The steps that the rows needed, and those that a request like them can need."""
    steps = {step for adaptation, step in _STEP_OF.items() if adaptation in changed}
    if is_agent and template.has_calls and not template.has_parallel_calls:
        steps.add("single_calls")
    if is_agent or steps & {"tool_list", "tool_calls"}:
        if not template.lists_tools:
            steps.add("tool_list")
        if not template.has_calls:
            steps.add("tool_calls")
    if template.needs_content_parts:
        steps.add("content_parts")
    if steps and not template.has_system:
        steps |= {"first_system", "system"}
    if (steps or is_agent) and template.has_calls and template.needs_arguments_as_json:
        steps.add("json_arguments")
    # One default must serve all requests, so it is the one that most of the rows had.
    thinking_rows = changed.get(Adaptation.THINKING_FLAG, 0)
    if thinking_rows > rows / 2:
        steps.add("thinking_on")
    elif template.has_thinking_prompt and not thinking_rows:
        steps.add("thinking_off")
    return steps


def _preamble(
    steps: Set[str], variables: Mapping[str, Any], form: Sequence[str], returns: dict[str, Any]
) -> str:
    sections = {name: section for name, section in _STEPS.items() if name in steps}
    if variables:
        sections["variables"] = _STEPS["variables"] + "".join(
            f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}\n"
            for name, value in variables.items()
        )
    if any(form):
        sections["form"] = _STEPS["form"].replace("FORM", " + text + ".join(map(_literal, form)))
    if returns:
        sections["returns"] = _STEPS["returns"].replace("RETURNS", _literal(returns))
    return _HEAD + "".join(sections.get(name, "") for name in _STEPS) + PREAMBLE_END if sections else ""


def _after(preamble: str, source: str) -> str:
    """The template after this preamble, which replaces any that it has."""
    own = PREAMBLE.sub("", source, count=1)
    return preamble + (_without_family_marks(own) if "tool_calls" in preamble_steps(preamble) else own)


def _literal(value: Any) -> str:
    """A JSON value as Jinja writes it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):  # the other escapes of JSON are not known to every server's Jinja
        return '"' + re.sub(r'["\\\n\r]', lambda found: json.dumps(found[0])[1:-1], value) + '"'
    return "none" if value is None else json.dumps(value)


def _without_family_marks(source: str) -> str:
    """Split each string that has a mark into two adjacent ones, which Jinja joins again."""
    for _, kind, text in jinja2.Environment().lex(source):
        if kind == "string":
            source = source.replace(text, _FAMILY_MARKS.sub(f"{text[0]} {text[0]}", text))
    return source
