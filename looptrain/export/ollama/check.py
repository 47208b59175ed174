"""Check that a model in a running Ollama gets the trained prompts, and makes the trained predictions."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from looptrain.data.formats.records import Message
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.export.check import Checks, check_failed
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.ollama.gaps import TOOLS, Tool
from looptrain.export.ollama.modelfile import TextPrompter
from looptrain.export.programs import ServerError, request
from looptrain.inference.prompter import conversation

_TURNS = ["Which one?", "This one.", "Why?", "It fits.", "And then?"]
_REQUESTS = [(count, system) for count in (1, 3, 5) for system in (None, "Be brief.")]
_ONE_TOKEN = {"num_predict": 1, "temperature": 0}
_TOP_TOKENS = 20  # the most that Ollama gives
_Prompts = list[tuple[str | None, str]]  # each as Ollama builds it, and as training does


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


def check_predictions(
    model: OllamaModel, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks
) -> None:
    """Check Ollama's next-token probabilities. It reports no ids, so its tokens are matched by their text."""
    token_texts = tokenizer.decode_keeping_space([[token] for token in range(len(tokenizer.original))])
    uses = Counter(token_texts)
    token_of = {text: token for token, text in enumerate(token_texts) if uses[text] == 1}

    def predict(ids: list[int], images: object) -> dict[int, float]:
        reply = model.next_token(tokenizer.decode(ids))
        if reply.get("prompt_eval_count") != len(ids) or not reply.get("logprobs"):
            return {}  # Ollama tokenized the text differently, or the model stopped here
        tops = reply["logprobs"][0]["top_logprobs"]
        return {token_of[top["token"]]: top["logprob"] for top in tops if top["token"] in token_of}

    checks.compare_server("Ollama", predict, gguf_type)


def check_prompts(model: OllamaModel, prompter: TextPrompter, checks: Checks) -> None:
    """Compare the prompts of test chats and of held-out rows. Raises LooptrainError if one differs."""
    chat = conversation(_TURNS, None)
    if (first := model.prompt(chat[:1], [])) is None:
        checks.skipped("the prompt that Ollama builds, because this version does not show it")
        return
    # Where Ollama uses a template of its own choice, it turns thinking on unless a request says otherwise.
    model.think = None if first == prompter.chat_text(chat[:1]) else False
    _require_equal(_prompts(model, prompter, chat, []))
    exact_tools, held_out = _check_tools(model, prompter, checks), []
    for prompt in map(prompter.server_tokenizer.decode, checks.prompts):
        tools = [tool for tool in prompter.tools_in(prompt) if tool in exact_tools]
        if question := prompter.question_in(prompt, tools):
            held_out.append((model.prompt(conversation([question], None), tools), prompt))
    _require_equal(held_out)
    outcome = (
        f"Ollama builds the trained prompt for {len(_REQUESTS)} test chats and {len(held_out)} held-out rows"
    )
    checks.passed(outcome if model.think is None else f'{outcome}, where a request has "think": false')
    if others := len(checks.prompts) - len(held_out):
        checks.skipped(
            f"Ollama's prompt for {others} held-out rows that are not just one user message and known tools. "
            "Send a row's own system prompt with each request"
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
    question, *later = conversation(_TURNS[:3], None)
    exact = []
    for tool in trained:
        with suppress(InputError, ServerError):  # the template or Ollama refuses the schema
            if model.prompt([question], [tool]) == prompter.chat_text([question], None, [tool]):
                exact.append(tool)
    if len(exact) < len(trained):
        checks.skipped(
            f"the prompt for {len(trained) - len(exact)} of {counted(len(trained), 'trained tool')}, whose "
            "schemas Ollama changes or refuses. llama-server keeps more of a schema"
        )
    tools = exact[:2] or TOOLS
    call = {"name": tools[0]["function"]["name"], "arguments": {"what": "tea & cake, é"}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    chat = [question, calling, {"role": "tool", "content": '{"found": 2}'}, *later]
    try:
        prompts = _prompts(model, prompter, chat, tools)
    except InputError:
        checks.skipped("Ollama's prompt with tools, because the chat template refuses the test chats")
        return exact
    if trained and notation:
        _require_equal(prompts)
    elif any(built != wanted for built, wanted in prompts):
        checks.skipped("requests with tools, for which Ollama builds other prompts than the chat template")
        return exact
    listed = f", and lists {counted(len(exact), 'trained tool')} exactly" if exact else ""
    checks.passed(f"Ollama builds the trained prompt for {len(_REQUESTS)} test chats with tools{listed}")
    if notation and isinstance(notation.listing.other, str):
        checks.skipped("tools that were not trained, whose parameters the Modelfile can list only as JSON")
    return exact


def _prompts(model: OllamaModel, prompter: TextPrompter, chat: list[Message], tools: list[Tool]) -> _Prompts:
    """For the chat up to each of its three requests, with and without a system prompt."""
    prompts = []
    for count, system in _REQUESTS:
        trained = prompter.chat_text(chat[:count], system, tools)
        prompts.append((model.prompt([*conversation([], system), *chat[:count]], tools), trained))
    return prompts


def _require_equal(prompts: _Prompts) -> None:
    for built, trained in prompts:
        if built != trained:
            raise check_failed(
                f"Ollama builds the prompt {built!r}, and training built {trained!r}. Export as gguf, whose "
                "file holds the trained template"
            )
