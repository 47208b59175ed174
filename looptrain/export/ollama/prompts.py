"""Check that a model in Ollama gets the prompts that training built, with and without tools."""

from dataclasses import dataclass
from typing import NamedTuple

from looptrain.data.formats.records import Message
from looptrain.data.report import counted
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.ollama.go_template.notation import TOOLS, Tool
from looptrain.export.ollama.modelfile import TextPrompter
from looptrain.export.programs import ServerError, request
from looptrain.inference.prompter import conversation

_TURNS = ["Which one?", "This one.", "Why?", "It fits.", "And then?"]
_SYSTEMS = [None, "Be brief."]


class _Case(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    trained: str  # the prompt that training builds for them


@dataclass
class _Model:
    """A model in a running Ollama."""

    url: str
    name: str
    think: bool | None = None  # sent with each request

    def prompt(self, case: _Case) -> str | None:
        """The prompt that Ollama builds, or None if this version does not show it."""
        body = {"model": self.name, "messages": case.messages, "tools": case.tools, "think": self.think}
        options = {"stream": False, "truncate": False, "options": {"num_predict": 1}}
        reply = request(f"{self.url}/api/chat", body | options | {"_debug_render_only": True})
        return str(reply["_debug_info"]["rendered_template"]) if "_debug_info" in reply else None

    def difference(self, cases: list[_Case]) -> str | None:
        """Describe the first case whose prompt differs from training's."""
        for case in cases:
            if (built := self.prompt(case)) != case.trained:
                return f"Ollama builds the prompt {built!r}, and training built {case.trained!r}"
        return None

    def require(self, cases: list[_Case]) -> None:
        if difference := self.difference(cases):
            raise LooptrainError(
                f"The export failed its check and was not kept: {difference}. "
                "Export as gguf, whose file holds the trained template."
            )


def check_prompts(url: str, name: str, prompter: TextPrompter, checks: Checks) -> None:
    """Compare the prompts of test chats and of held-out rows. Raises LooptrainError if one differs."""
    model = _Model(url, name)
    test_chats = [
        _case(prompter, conversation(_TURNS[:count], None), system, [])
        for count in (1, 3, 5)
        for system in _SYSTEMS
    ]
    if (first := model.prompt(test_chats[0])) is None:
        checks.skipped("the prompt that Ollama builds, because this version does not show it")
        return
    # Where Ollama uses a template of its own choice, it turns thinking on unless a request says otherwise.
    model.think = None if first == test_chats[0].trained else False
    model.require(test_chats)
    exact_tools = _check_tools(model, prompter, checks)
    prompts = [prompter.server_tokenizer.decode(ids) for ids in checks.prompts]
    held_out = []
    for prompt in prompts:
        tools = [tool for tool in prompter.tools_in(prompt) if tool in exact_tools]
        if question := prompter.question_in(prompt, tools):
            held_out.append(_Case(conversation([question], None), tools, prompt))
    model.require(held_out)
    checks.passed(
        f"Ollama builds the trained prompt for {len(test_chats)} test chats and {len(held_out)} held-out rows"
        + ', where a request has "think": false' * (model.think is False)
    )
    if len(held_out) < len(prompts):
        checks.skipped(
            f"Ollama's prompt for {len(prompts) - len(held_out)} held-out rows that are not just one "
            "user message and known tools. Send a row's own system prompt with each request"
        )


def _check_tools(model: _Model, prompter: TextPrompter, checks: Checks) -> list[Tool]:
    """Compare prompts with tools, calls and results. Returns the trained tools that Ollama lists exactly."""
    trained, notation = prompter.prompting.tools, prompter.gaps.notation
    if "tools" not in request(f"{model.url}/api/show", {"model": model.name}).get("capabilities", []):
        if trained:
            checks.skipped(
                "requests with tools, which Ollama refuses, because a Modelfile cannot express this chat "
                "template's calls. Export as gguf, and serve it with llama-server"
            )
        return []
    exact = [tool for tool in trained if _lists_exactly(model, prompter, tool)]
    if len(exact) < len(trained):
        checks.skipped(
            f"the prompt for {len(trained) - len(exact)} of {counted(len(trained), 'trained tool')}, whose "
            "schemas Ollama changes or refuses. llama-server keeps more of a schema"
        )
    try:
        cases = _tool_chats(prompter, exact[:2] or TOOLS)
    except InputError:
        checks.skipped("Ollama's prompt with tools, because the chat template refuses the test chats")
        return exact
    if trained and notation:
        model.require(cases)
    elif model.difference(cases):
        checks.skipped("requests with tools, for which Ollama builds other prompts than the chat template")
        return exact
    checks.passed(
        f"Ollama builds the trained prompt for {len(cases)} test chats with tools"
        + f", and lists {counted(len(exact), 'trained tool')} exactly" * bool(exact)
    )
    if notation and isinstance(notation.listing.other, str):
        checks.skipped("tools that were not trained, whose parameters the Modelfile can list only as JSON")
    return exact


def _lists_exactly(model: _Model, prompter: TextPrompter, tool: Tool) -> bool:
    try:
        return not model.difference([_case(prompter, conversation(_TURNS[:1], None), None, [tool])])
    except (InputError, ServerError):  # the template or Ollama refuses the schema
        return False


def _tool_chats(prompter: TextPrompter, tools: list[Tool]) -> list[_Case]:
    name = tools[0]["function"]["name"]
    call = {"type": "function", "function": {"name": name, "arguments": {"what": "tea & cake, é"}}}
    question, *later = conversation(_TURNS[:3], None)
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [question, calling, {"role": "tool", "content": '{"found": 2}'}, *later]
    return [_case(prompter, chat[:count], system, tools) for count in (1, 3, 5) for system in _SYSTEMS]


def _case(prompter: TextPrompter, messages: list[Message], system: str | None, tools: list[Tool]) -> _Case:
    return _Case([*conversation([], system), *messages], tools, prompter.chat_text(messages, system, tools))
