"""Check that a model in a running Ollama gets the trained prompts, and makes the trained predictions."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from looptrain.data.formats.records import Message
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.export.check import Checks, check_failed
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.ollama.modelfile import TextPrompter
from looptrain.export.ollama.tool_notation import TOOLS, Tool
from looptrain.export.programs import ServerError, request
from looptrain.inference.prompter import conversation

_TURNS = ["Which one?", "This one.", "Why?", "It fits.", "And then?"]
_SYSTEMS = [None, "Be brief."]
_ONE_TOKEN = {"num_predict": 1, "temperature": 0}
_TOP_TOKENS = 20  # the most that Ollama gives


class _Case(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    trained: str  # the prompt that training builds for them


@dataclass
class OllamaModel:
    """A model in a running Ollama."""

    url: str
    name: str
    think: bool | None = None  # Ollama's `think` option, sent with each chat

    def post(self, endpoint: str, **body: Any) -> Any:
        return request(f"{self.url}/api/{endpoint}", {"model": self.name, "stream": False} | body)

    def next_token(self, text: str) -> Any:
        """Ollama's reply to a text that gets no template."""
        logprobs = {"logprobs": True, "top_logprobs": _TOP_TOKENS}
        return self.post("generate", prompt=text, raw=True, options=_ONE_TOKEN, **logprobs)

    def prompt(self, messages: list[Message], tools: list[Tool]) -> str | None:
        """The prompt that Ollama builds. None if it does not show it, since the option is undocumented."""
        options = {"think": self.think, "truncate": False, "options": _ONE_TOKEN, "_debug_render_only": True}
        reply = self.post("chat", messages=messages, tools=tools, **options)
        return str(reply["_debug_info"]["rendered_template"]) if "_debug_info" in reply else None

    def difference(self, cases: list[_Case]) -> str | None:
        """Describe the first case whose prompt differs from training's."""
        for messages, tools, trained in cases:
            if (built := self.prompt(messages, tools)) != trained:
                return f"Ollama builds the prompt {built!r}, and training built {trained!r}"
        return None

    def require(self, cases: list[_Case]) -> None:
        if difference := self.difference(cases):
            raise check_failed(f"{difference}. Export as gguf, whose file holds the trained template")


def check_predictions(
    model: OllamaModel, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks
) -> None:
    """Check Ollama's next-token probabilities. It reports no ids, so its tokens are matched by their text."""
    token_texts = tokenizer.decode_keeping_space([[token] for token in range(len(tokenizer.original))])
    uses = Counter(token_texts)
    token_of = {text: token for token, text in enumerate(token_texts) if uses[text] == 1}

    def predict(ids: list[int]) -> dict[int, float]:
        reply = model.next_token(tokenizer.decode(ids))
        if reply.get("prompt_eval_count") != len(ids) or not reply.get("logprobs"):
            return {}  # Ollama tokenized the text differently, or the model stopped here
        tops = reply["logprobs"][0]["top_logprobs"]
        return {token_of[top["token"]]: top["logprob"] for top in tops if top["token"] in token_of}

    checks.compare_server("Ollama", predict, gguf_type)


def check_prompts(model: OllamaModel, prompter: TextPrompter, checks: Checks) -> None:
    """Compare the prompts of test chats and of held-out rows. Raises LooptrainError if one differs."""
    test_chats = _cases(prompter, conversation(_TURNS, None), [])
    if (first := model.prompt(test_chats[0].messages, [])) is None:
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
    compared = f"{len(test_chats)} test chats and {len(held_out)} held-out rows"
    outcome = f"Ollama builds the trained prompt for {compared}"
    checks.passed(outcome if model.think is None else f'{outcome}, where a request has "think": false')
    if len(held_out) < len(prompts):
        checks.skipped(
            f"Ollama's prompt for {len(prompts) - len(held_out)} held-out rows that are not just one "
            "user message and known tools. Send a row's own system prompt with each request"
        )


def _check_tools(model: OllamaModel, prompter: TextPrompter, checks: Checks) -> list[Tool]:
    """Compare prompts with tools, calls and results. Returns the trained tools that Ollama lists exactly."""
    trained, notation = prompter.prompting.tools, prompter.gaps.notation
    if "tools" not in model.post("show").get("capabilities", []):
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
    listed = f", and lists {counted(len(exact), 'trained tool')} exactly" if exact else ""
    checks.passed(f"Ollama builds the trained prompt for {len(cases)} test chats with tools{listed}")
    if notation and isinstance(notation.listing.other, str):
        checks.skipped("tools that were not trained, whose parameters the Modelfile can list only as JSON")
    return exact


def _lists_exactly(model: OllamaModel, prompter: TextPrompter, tool: Tool) -> bool:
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
    return _cases(prompter, chat, tools)


def _cases(prompter: TextPrompter, chat: list[Message], tools: list[Tool]) -> list[_Case]:
    """The chat up to each of its three requests, with and without a system prompt."""
    return [_case(prompter, chat[:count], system, tools) for count in (1, 3, 5) for system in _SYSTEMS]


def _case(prompter: TextPrompter, messages: list[Message], system: str | None, tools: list[Tool]) -> _Case:
    return _Case([*conversation([], system), *messages], tools, prompter.chat_text(messages, system, tools))
