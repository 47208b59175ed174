"""The command that serves a model with OpenAI's API, and a client's call to it, for the model card."""

import re
from collections.abc import Sequence
from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

from looptrain.config.schema import Config
from looptrain.data.prompting import PROMPTING_FILE, SCHEMA_FILE
from looptrain.storage.files import read_json
from looptrain.terminal import quoted

# The call reads the text of the training prompts from prompting.json, so that the card need not quote it.
SYSTEM_PROMPT, PROMPT_FORM = 'trained["system"]', 'trained["form"]'


class Server(NamedTuple):
    program: str
    command: str
    url: str
    model: str  # the name that a request gives
    thinks_unasked: bool = False  # Ollama turns reasoning on for some models that were trained without


def served_name(run_name: str) -> str:
    """A name for the run's model that every server accepts."""
    return re.sub(r"[^a-z0-9_.-]+", "-", run_name.lower()).strip("-.")[:80] or "looptrain"


def vllm(folder: Path, name: str, config: Config) -> Server:
    # Without --host, vLLM would answer the whole network.
    command = f"vllm serve {quoted(folder)} --served-model-name {name} --host 127.0.0.1"
    if config.model.trust_remote_code:
        command += " --trust-remote-code"
    return Server("vllm", command, "http://127.0.0.1:8000", name)


def llama_server(file: Path, name: str, options: Sequence[str]) -> Server:
    words = ["llama-server", "--model", str(file), *options, "--alias", name, "--jinja"]
    return Server("llama-server", " ".join(map(quoted, words)), "http://127.0.0.1:8080", name)


def client_call(server: Server, folder: Path, prompting: dict[str, Any], preflight: dict[str, Any]) -> str:
    """Python that prompts the served model as training did. It runs in `folder`."""
    # Ollama's Modelfile adds the system prompt, and is the chat template of a model that has none.
    has_modelfile = server.program == "ollama"
    is_chat = has_modelfile or prompting.get("style", "chat") == "chat"
    arguments = [f"model={server.model!r}", "temperature=0", "max_tokens=512"]
    if is_chat:
        messages = ['{"role": "user", "content": text}']
        if prompting.get("system") and not has_modelfile:
            messages.insert(0, f'{{"role": "system", "content": {SYSTEM_PROMPT}}}')
        arguments.append(f"messages=[{', '.join(messages)}]")
    else:
        prompt = f"text.join({PROMPT_FORM})" if prompting.get("form") else "text"
        separator = _separator(prompting, preflight)
        arguments.append(f"prompt={prompt} + {separator!r}" if separator else f"prompt={prompt}")
    if server.thinks_unasked:
        arguments.append('reasoning_effort="none"')

    values = ['text = "Your message"']
    if any(SYSTEM_PROMPT in each or PROMPT_FORM in each for each in arguments):
        values.append(f'trained = json.loads(Path("{PROMPTING_FILE}").read_bytes())')
    if (folder / SCHEMA_FILE).exists():
        values.append(f"schema = {pformat(read_json(folder / SCHEMA_FILE), width=100, sort_dicts=False)}")
        response_format = '{"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}'
        if is_chat:
            arguments.append(f"response_format={response_format}")
        elif server.program == "vllm":  # OpenAI's completions take no schema, so each server has its own key
            arguments.append(f'extra_body={{"response_format": {response_format}}}')
        else:
            arguments.append('extra_body={"json_schema": schema}')

    lines = [
        *(["import json", "from pathlib import Path", ""] if "json.loads" in "".join(values) else []),
        "from openai import OpenAI\n",
        *values,
        f'client = OpenAI(base_url={f"{server.url}/v1"!r}, api_key="unused")',
        f"reply = client.{'chat.completions' if is_chat else 'completions'}.create(",
        *(f"    {argument}," for argument in arguments),
        ").choices[0]",
        'if reply.finish_reason == "length":',
        '    raise RuntimeError("The answer was cut short. Raise max_tokens.")',
        f"print(reply.{'message.content' if is_chat else 'text'})",
    ]
    return "\n".join(lines)


def _separator(prompting: dict[str, Any], preflight: dict[str, Any]) -> str:
    """What training put after a plain prompt. By default that is a newline, unless white space was there."""
    if prompting["style"] == "text" or prompting.get("separator") is not None:
        return prompting.get("separator") or ""
    pieces = [piece for example in preflight.get("examples", []) for piece in example["pieces"]]
    answer = next((piece["text"] for piece in pieces if piece["target"]), "")
    form_end = "".join(prompting.get("form", [])[-1:])
    return "" if answer[:1].isspace() or form_end[-1:].isspace() else "\n"
