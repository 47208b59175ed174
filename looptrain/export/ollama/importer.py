"""Convert a safetensors folder with Ollama's importer, and check a GGUF file in Ollama.

Both use a private server with a store of its own, so the user's server need not run and is left alone.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from looptrain.errors import LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.ollama.check import OllamaModel, check_predictions
from looptrain.export.programs import ServerError, free_port, request, running_server
from looptrain.storage.files import read_json, sha256

_MODEL = "export"
_CHAT = [{"role": "user", "content": "Which one?"}]
_READ_FILES = ("*.safetensors", "*.json")
# The importer converts a tensor on each thread, and Go lets its heap double before it frees any.
_SMALL_HEAP = {"GOMAXPROCS": "1", "GOGC": "20"}


@dataclass(frozen=True)
class _Server:
    url: str
    store: Path

    def create(self, files: dict[str, Path], quantize: str | None = None) -> None:
        """Create the model from these files. They are linked into the store, where an upload would copy."""
        digests = {name: f"sha256:{sha256(file)}" for name, file in files.items()}
        self.blob("").mkdir(parents=True, exist_ok=True)
        for name, digest in digests.items():
            try:
                os.link(files[name], self.blob(digest))
            except OSError:
                if not self.blob(digest).exists():
                    shutil.copyfile(files[name], self.blob(digest))
        body = {"model": _MODEL, "files": digests, "quantize": quantize, "stream": False}
        threads = {"parameters": {"num_thread": torch.get_num_threads()}}
        request(f"{self.url}/api/create", body | threads, timeout=None)

    def blob(self, digest: str) -> Path:
        return self.store / "blobs" / digest.replace(":", "-")


@contextmanager
def _private_server(beside: Path | None, variables: dict[str, str]) -> Iterator[_Server]:
    """Run Ollama on loopback, with a temporary store in the folder `beside`."""
    with tempfile.TemporaryDirectory(dir=beside and beside.resolve(), ignore_cleanup_errors=True) as home:
        host, store = f"127.0.0.1:{free_port()}", Path(home, "models")
        own = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(store), "OLLAMA_NO_CLOUD": "1"}
        environment = os.environ | variables | own | dict.fromkeys(("HOME", "USERPROFILE"), home)
        url = f"http://{host}"
        with running_server(["ollama", "serve"], environment, f"{url}/api/version", "Ollama did not start"):
            yield _Server(url, store)


def refuse_unknown(config: PreTrainedConfig) -> None:
    """Raise LooptrainError unless Ollama is there and its importer knows this architecture."""
    if not shutil.which("ollama"):
        raise LooptrainError("ollama is not on PATH")
    with _private_server(None, {}) as server:
        files = {name: server.store.parent / name for name in ("config.json", "model.safetensors")}
        files["config.json"].write_text(json.dumps({"architectures": config.architectures}), encoding="utf-8")
        save_file({"weight": torch.zeros(1)}, files["model.safetensors"])
        try:
            server.create(files)
        except ServerError as error:  # this stub always fails, but a known architecture fails later
            if "architecture" in error.reason:
                raise LooptrainError("it does not know this architecture") from None


def convert(merged: Path, gguf_type: str, file: Path) -> None:
    """Write the model in the folder `merged` to `file`, in a type that Ollama makes."""
    files = {path.name: path for pattern in _READ_FILES for path in merged.glob(pattern)}
    with _private_server(file.parent, _SMALL_HEAP) as server:
        files["config.json"] = server.store.parent / "config.json"
        files["config.json"].write_text(json.dumps(_importable_config(merged)), encoding="utf-8")
        server.create(files, None if gguf_type == "F16" else gguf_type)
        (manifest,) = server.store.glob(f"manifests/*/*/{_MODEL}/*")
        layers = [layer for layer in read_json(manifest)["layers"] if layer["mediaType"].endswith(".model")]
        if not layers:
            raise LooptrainError("this version of Ollama does not import safetensors as GGUF")
        server.blob(layers[0]["digest"]).replace(file)


def _importable_config(merged: Path) -> dict[str, Any]:
    """The folder's config.json, with each setting also in the other places where the importer may look."""
    stored: dict[str, Any] = read_json(merged / "config.json")
    text = stored.get("text_config", stored)
    # Transformers 5 keeps rope's settings together, for some models with a set for each kind of layer.
    rope = text.get("rope_parameters") or {}
    older = {"rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta")}
    rope = rope.get("full_attention", rope)
    older |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    # It also lists by layer what used to be settings of the global layers.
    for layer in (text.get("per_layer_config") or {}).values():
        older["global_head_dim"] = layer.get("head_dim")
        older["num_global_key_value_heads"] = layer.get("num_key_value_heads")
    text = {key: value for key, value in (older | text).items() if value is not None}
    return text | stored | ({"text_config": text} if "text_config" in stored else {})


def check_in_ollama(file: Path, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    """Check the file's tokenization and next-token probabilities against the trained model's."""
    texts = tokenizer.test_texts([case.prompt for case in checks.cases])  # Ollama runs the model on them
    context = max(map(len, texts)) + 128
    with _private_server(file.parent, {"OLLAMA_CONTEXT_LENGTH": str(context)}) as server:
        server.create({file.name: file})
        model = OllamaModel(server.url, _MODEL, think=False)
        try:
            _check_built_in_template(model, tokenizer.original)
            # Ollama gives no token ids, only their number.
            matches = [
                model.next_token(tokenizer.decode(ids)).get("prompt_eval_count") == len(ids) for ids in texts
            ]
        except ServerError as error:
            if "more system memory" not in error.reason:
                raise
            checks.skipped(f"the file in Ollama, because the {error.reason}")
            return
        checks.compare_tokenization("Ollama gives the trained number of tokens", matches)
        check_predictions(model, tokenizer, gguf_type, checks)


def prompt_starts_with_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token) and _test_prompt(tokenizer).startswith(tokenizer.bos_token)


def _check_built_in_template(model: OllamaModel, tokenizer: Any) -> None:
    """For some architectures Ollama ignores a Modelfile's template. Its own must then equal the model's."""
    if "\nRENDERER " not in model.post("show")["modelfile"]:
        return
    built, own = model.prompt(_CHAT, []), _test_prompt(tokenizer)
    if built not in (None, own):
        raise LooptrainError(
            f"Ollama always builds this architecture's prompt as {built!r}, and the model's template "
            f"builds {own!r}. Export as gguf, or train with the template of the family's chat model."
        )


def _test_prompt(tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        return ""
    return str(tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False))
