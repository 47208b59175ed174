"""Add an export to the running Ollama, after checking it there under a temporary name."""

import os
import re
import secrets
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.modelfile import SIGNATURE, TextPrompter
from looptrain.export.programs import ServerError, is_up, request, run_program
from looptrain.inference.prompter import conversation
from looptrain.model import ollama_store

_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_TOP_TOKENS = 20  # the most that Ollama gives


def server_url() -> str:
    """The Ollama server's address, from OLLAMA_HOST with the defaults of Ollama's own client."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    parts = urlsplit(host if "://" in host else f"//{host}")
    name = "127.0.0.1" if parts.hostname in (None, "0.0.0.0") else parts.hostname
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, 11434)
    return f"{parts.scheme or 'http'}://{f'[{name}]' if ':' in name else name}:{port}{parts.path.rstrip('/')}"


def model_name(wanted: str | None, run: Path, base_name: str) -> str:
    """The export's name in Ollama: `wanted`, or else one made from the run folder's name.

    Refuses the name of the run's base model, and of any other model that is not an earlier export.
    """
    name = wanted or re.sub(r"[^a-z0-9_.-]+", "-", run.resolve().name.lower()).strip("-.")[:80] or "looptrain"
    remedy = "Choose another with --name or export.ollama_name."
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is not a valid Ollama name: use letters, digits and _.- in NAME:TAG. {remedy}"
        )
    before, prefix, base = base_name.partition(ollama_store.PREFIX)
    if prefix and not before and ollama_store.full_name(name) == ollama_store.full_name(base):
        raise InputError(f"The Ollama name {name} is this run's base model. {remedy}")
    if is_up(f"{server_url()}/api/version"):
        try:
            template = request(f"{server_url()}/api/show", {"model": name}).get("template", "")
        except ServerError as error:
            if error.status != 404:
                raise
        else:
            if SIGNATURE not in template:
                raise InputError(
                    f"Ollama already has a model {name}, which is not an earlier export. {remedy}"
                )
    return name


def install(modelfile: Path, name: str, prompter: TextPrompter, gguf_type: str, checks: Checks) -> bool:
    """Check the model in Ollama, then give it `name`. Returns False if there is no Ollama to use."""
    url = server_url()
    if not shutil.which("ollama"):
        checks.skipped("the model in Ollama, because ollama is not on PATH")
        return False
    if not is_up(f"{url}/api/version"):
        checks.skipped(f"the model in Ollama, because no server answers at {url} (`ollama serve` starts one)")
        return False
    temporary_name = f"looptrain-check-{secrets.token_hex(4)}"
    run_program(["ollama", "create", temporary_name, "--file", modelfile])
    try:
        _check_prompts(url, temporary_name, prompter, checks)
        _check_predictions(url, temporary_name, prompter.server_tokenizer, gguf_type, checks)
        request(f"{url}/api/copy", {"source": temporary_name, "destination": name})
    finally:
        request(f"{url}/api/generate", {"model": temporary_name, "keep_alive": 0})  # unloads it
        request(f"{url}/api/delete", {"model": temporary_name}, method="DELETE")
    return True


def _check_prompts(url: str, model: str, prompter: TextPrompter, checks: Checks) -> None:
    """Check that Ollama's template builds the same prompts as training, for test chats and held-out rows."""
    turns = ["Which one?", "This one.", "Why?", "It fits.", "And then?"]
    systems = [None, "Be brief."]
    test_chats = [
        (turns[:n], system, prompter.text(turns[:n], system)) for n in (1, 3, 5) for system in systems
    ]
    prompts = [prompter.server_tokenizer.decode(ids) for ids in checks.prompts]
    held_out = [
        ([question], None, prompt) for prompt in prompts if (question := prompter.question_in(prompt))
    ]
    for texts, system, trained in test_chats + held_out:
        body = {"model": model, "messages": conversation(texts, system), "stream": False}
        reply = request(f"{url}/api/chat", body | {"_debug_render_only": True, "options": {"num_predict": 1}})
        if "_debug_info" not in reply:
            checks.skipped("the prompt that Ollama builds, because this version does not show it")
            return
        built = reply["_debug_info"]["rendered_template"]
        if built != trained:
            raise LooptrainError(
                f"The export failed its check and was not kept: Ollama builds the prompt {built!r}, "
                f"and training built {trained!r}. Export as gguf, whose file holds the trained template."
            )
    checks.passed(
        f"Ollama builds the trained prompt for {len(test_chats)} test chats and {len(held_out)} held-out rows"
    )
    if len(held_out) < len(prompts):
        checks.skipped(
            f"Ollama's prompt for {len(prompts) - len(held_out)} held-out rows that are not just one "
            "user message. Send a row's own system prompt with each request. Tools are not carried over"
        )


def _check_predictions(
    url: str, model: str, server_tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks
) -> None:
    """Check Ollama's next-token probabilities. It reports no ids, so its tokens are matched by their text."""
    token_texts = server_tokenizer.decode_keeping_space(
        [[token] for token in range(len(server_tokenizer.original))]
    )
    uses = Counter(token_texts)
    token_of = {text: token for token, text in enumerate(token_texts) if uses[text] == 1}
    options = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": _TOP_TOKENS}

    def predict(ids: list[int]) -> dict[int, float]:
        body = {
            "model": model,
            "prompt": server_tokenizer.decode(ids),
            "options": {"num_predict": 1, "temperature": 0},
        }
        reply = request(f"{url}/api/generate", body | options)
        if reply.get("prompt_eval_count") != len(ids) or not reply.get("logprobs"):
            return {}  # Ollama tokenized the text differently, or the model stopped here
        tops = reply["logprobs"][0]["top_logprobs"]
        return {token_of[top["token"]]: top["logprob"] for top in tops if top["token"] in token_of}

    checks.compare_server("Ollama", predict, gguf_type)
