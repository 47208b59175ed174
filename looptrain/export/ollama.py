"""Put an export into the running Ollama, once it has passed its checks there under a temporary name."""

import os
import re
import secrets
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

from looptrain.config.schema import Config
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf.tokenizer import Spelling
from looptrain.export.modelfile import SIGNATURE, SpelledPrompter
from looptrain.export.programs import ServerError, answers, request, run_program
from looptrain.inference.prompter import conversation
from looptrain.model import ollama_store

_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_TOP_TOKENS = 20  # the most that Ollama gives


def server_url() -> str:
    """OLLAMA_HOST, read as Ollama's own client reads it."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    parts = urlsplit(host if "://" in host else f"//{host}")
    name = "127.0.0.1" if parts.hostname in (None, "0.0.0.0") else parts.hostname
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, 11434)
    return f"{parts.scheme or 'http'}://{f'[{name}]' if ':' in name else name}:{port}{parts.path.rstrip('/')}"


def model_name(config: Config, run: Path, wanted: str | None = None) -> str:
    """The name to give the model. It never replaces the run's base, or a model that is not an export."""
    name = wanted or config.export.ollama_name
    name = name or re.sub(r"[^a-z0-9_.-]+", "-", run.resolve().name.lower()).strip("-.")[:80] or "looptrain"
    remedy = "Choose another with --name or export.ollama_name."
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is no name for Ollama, which takes letters, digits and _.- in NAME:TAG. {remedy}"
        )
    before, prefix, base = config.model.name.partition(ollama_store.PREFIX)
    if prefix and not before and ollama_store.full_name(name) == ollama_store.full_name(base):
        raise InputError(f"The Ollama name {name} is this run's base model. {remedy}")
    if answers(f"{server_url()}/api/version"):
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


def install(modelfile: Path, name: str, prompter: SpelledPrompter, gguf_type: str, checks: Checks) -> bool:
    """Whether the model is now in Ollama."""
    url = server_url()
    if not shutil.which("ollama"):
        checks.skipped("the model in Ollama, because ollama is not on PATH")
        return False
    if not answers(f"{url}/api/version"):
        checks.skipped(f"the model in Ollama, because no server answers at {url} (`ollama serve` starts one)")
        return False
    draft = f"looptrain-check-{secrets.token_hex(4)}"
    run_program(["ollama", "create", draft, "--file", modelfile])
    try:
        _check_prompts(url, draft, prompter, checks)
        _check_predictions(url, draft, prompter.spelling, gguf_type, checks)
        request(f"{url}/api/copy", {"source": draft, "destination": name})
    finally:
        request(f"{url}/api/generate", {"model": draft, "keep_alive": 0})
        request(f"{url}/api/delete", {"model": draft}, method="DELETE")
    return True


def _check_prompts(url: str, model: str, prompter: SpelledPrompter, checks: Checks) -> None:
    turns = ["Which one?", "This one.", "Why?", "It fits.", "And then?"]
    systems = [None, "Be brief."]
    cases = [(turns[:n], system, prompter.text(turns[:n], system)) for n in (1, 3, 5) for system in systems]
    prompts = [prompter.spelling.text(probe.prompt) for probe in checks.probes]
    held_out = [
        ([question], None, prompt) for prompt in prompts if (question := prompter.question_in(prompt))
    ]
    for texts, system, trained in cases + held_out:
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
        f"Ollama builds the trained prompt for {len(cases)} test chats and {len(held_out)} held-out rows"
    )
    if len(held_out) < len(prompts):
        checks.skipped(
            f"Ollama's prompt for {len(prompts) - len(held_out)} held-out rows that are no plain "
            "question. Send a row's own system prompt with each request. Tools are not carried over"
        )


def _check_predictions(url: str, model: str, spelling: Spelling, gguf_type: str, checks: Checks) -> None:
    """Ollama takes and gives text alone, so tokens are matched by their spelling."""
    pieces = spelling.pieces([[token] for token in range(len(spelling.tokenizer))])
    uses = Counter(pieces)
    token_of = {piece: token for token, piece in enumerate(pieces) if uses[piece] == 1}
    options = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": _TOP_TOKENS}

    def predict(ids: list[int]) -> dict[int, float]:
        body = {"model": model, "prompt": spelling.text(ids), "options": {"num_predict": 1, "temperature": 0}}
        reply = request(f"{url}/api/generate", body | options)
        if reply.get("prompt_eval_count") != len(ids) or not reply.get("logprobs"):
            return {}  # the text was split in another way, or the model stopped here
        tops = reply["logprobs"][0]["top_logprobs"]
        return {token_of[top["token"]]: top["logprob"] for top in tops if top["token"] in token_of}

    checks.compare_server("Ollama", predict, gguf_type)
