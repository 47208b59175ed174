"""Add an export to the running Ollama, after checking it there under a temporary name."""

import os
import re
import secrets
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from looptrain.errors import InputError
from looptrain.export.check import Checks
from looptrain.export.ollama.check import OllamaModel, check_predictions, check_prompts
from looptrain.export.ollama.modelfile import SIGNATURE, TextPrompter
from looptrain.export.programs import is_up, request, run_program
from looptrain.model.gguf.base import OLLAMA_PREFIX, full_ollama_name
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import owner_of
from looptrain.runs.serving import served_name
from looptrain.storage.files import sha256
from looptrain.storage.outputs import is_recorded, record_output, why_not_own

_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)


def server_url() -> str:
    """The Ollama server's address, from OLLAMA_HOST with the defaults of Ollama's own client."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    parts = urlsplit(host if "://" in host else f"//{host}")
    name = "127.0.0.1" if parts.hostname in (None, "0.0.0.0") else parts.hostname
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, 11434)
    return f"{parts.scheme or 'http'}://{f'[{name}]' if ':' in name else name}:{port}{parts.path.rstrip('/')}"


def model_name(wanted: str | None, run_name: str, base_name: str) -> str:
    """The export's name in Ollama: `wanted`, or else one made from the run's. The base's is refused."""
    name = wanted or served_name(run_name)
    remedy = "Choose another with --name or export.ollama_name."
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is not a valid Ollama name: use letters, digits and _.- in NAME:TAG. {remedy}"
        )
    base = base_name.removeprefix(OLLAMA_PREFIX)
    if base != base_name and full_ollama_name(name) == full_ollama_name(base):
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


def _address(name: str) -> str:
    return f"{server_url()} {full_ollama_name(name)}"


def _digest_of(name: str) -> str | None:
    """The hash of the model's manifest, which covers its weights, template and parameters."""
    models = request(f"{server_url()}/api/tags", method="GET")["models"] or []
    digests = {full_ollama_name(model["name"]): model["digest"] for model in models}
    return digests.get(full_ollama_name(name))


def _is_made_from(name: str, exports: set[Path]) -> bool:
    """Whether the model is one of these exports. One that the user's `ollama create` made has no record."""
    # Not "template": from Ollama 0.30 on, that may be the GGUF file's own.
    shown = OllamaModel(server_url(), name).post("show").get("modelfile", "")
    weights = (file for folder in exports for file in folder.glob("*.gguf"))
    return SIGNATURE in shown and any(sha256(file) in shown for file in weights)


def install(
    modelfile: Path, name: str, run: RunFolder, prompter: TextPrompter, gguf_type: str, checks: Checks
) -> OllamaModel | None:
    """Check the model in Ollama, then give it `name`. Returns None if there is no Ollama to use."""
    url = server_url()
    if not shutil.which("ollama"):
        checks.skipped("the model in Ollama, because ollama is not on PATH")
        return None
    if not is_up(f"{url}/api/version"):
        checks.skipped(f"the model in Ollama, because no server answers at {url} (`ollama serve` starts one)")
        return None
    model = OllamaModel(url, f"looptrain-check-{secrets.token_hex(4)}")
    run_program(["ollama", "create", model.name, "--file", modelfile])
    try:
        check_prompts(model, prompter, checks)
        check_predictions(model, prompter.server_tokenizer, gguf_type, checks)
        model.post("copy", source=model.name, destination=name)
    finally:
        model.post("generate", keep_alive=0)  # unloads it
        request(f"{url}/api/delete", {"model": model.name}, method="DELETE")
    record_output(_address(name), owner_of("export", [run]), _digest_of(name) or "")
    return OllamaModel(url, name, model.think)
