"""Add an export to the running Ollama, after checking it there under a temporary name."""

import os
import re
import secrets
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

from looptrain.errors import InputError
from looptrain.export.check import Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.ollama.modelfile import SIGNATURE, TextPrompter
from looptrain.export.ollama.prompts import check_prompts
from looptrain.export.programs import is_up, request, run_program
from looptrain.model.gguf import ollama_store
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import owner_of
from looptrain.storage.files import sha256
from looptrain.storage.outputs import is_recorded, record_output, why_not_own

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

    Refuses the name of the run's base model.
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
    return name


def refuse_taken_name(name: str, run: RunFolder, out: Path, remedy: str) -> None:
    """Refuse a name that the running Ollama has, unless that model is this run's unedited export."""
    if not is_up(f"{server_url()}/api/version") or not (digest := _digest_of(name)):
        return
    obstacle = why_not_own(_address(name), owner_of("export", [run]), digest)
    if obstacle and (is_recorded(_address(name)) or not _is_made_from(name, {out, run.path / "ollama"})):
        raise InputError(
            f"Ollama already has a model {name}, which {obstacle}. {remedy}. "
            f"`ollama rm {name}` deletes that model."
        )


def record_model(name: str, run: RunFolder) -> None:
    record_output(_address(name), owner_of("export", [run]), _digest_of(name) or "")


def _address(name: str) -> str:
    return f"{server_url()} {ollama_store.full_name(name)}"


def _digest_of(name: str) -> str | None:
    """The hash of the model's manifest, which covers its weights, template and parameters."""
    models = request(f"{server_url()}/api/tags", method="GET")["models"] or []
    digests = {ollama_store.full_name(model["name"]): model["digest"] for model in models}
    return digests.get(ollama_store.full_name(name))


def _is_made_from(name: str, exports: set[Path]) -> bool:
    """Whether the model is one of these exports, which the user or an earlier release put into Ollama."""
    # Not "template": from Ollama 0.30 on, that may be the GGUF file's own.
    shown = request(f"{server_url()}/api/show", {"model": name}).get("modelfile", "")
    weights = (file for folder in exports for file in folder.glob("*.gguf"))
    return SIGNATURE in shown and any(sha256(file) in shown for file in weights)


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
        check_prompts(url, temporary_name, prompter, checks)
        check_predictions(url, temporary_name, prompter.server_tokenizer, gguf_type, checks)
        request(f"{url}/api/copy", {"source": temporary_name, "destination": name})
    finally:
        request(f"{url}/api/generate", {"model": temporary_name, "keep_alive": 0})  # unloads it
        request(f"{url}/api/delete", {"model": temporary_name}, method="DELETE")
    return True


def check_predictions(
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
