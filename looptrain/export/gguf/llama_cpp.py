"""Use llama.cpp: convert a model with its script, and check a GGUF file in its server."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from looptrain.config.schema import ModelConfig
from looptrain.errors import LooptrainError
from looptrain.export.check import TOP_TOKENS, Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.programs import free_port, request, run_program, running_server

SCRIPT = "convert_hf_to_gguf.py"
# Both save memory: repacking copies the weights out of the mapped file, and the cache keeps old prompts.
_SAVINGS = {"LLAMA_ARG_REPACK": "0", "LLAMA_ARG_CACHE_RAM": "0"}


def find_converter() -> Path | None:
    """The script, if it is on PATH."""
    # shutil.which would miss a script that is not marked as executable.
    return next((path for folder in os.get_exec_path() if os.path.isfile(path := Path(folder, SCRIPT))), None)


def run_converter(*arguments: object) -> str:
    if (script := find_converter()) is None:
        raise LooptrainError(f"{SCRIPT} is not on PATH")
    return run_program([sys.executable, script, *arguments])


def refuse_unknown(config: PreTrainedConfig, with_tower: bool) -> None:
    """Raise LooptrainError unless the script is there and lists this architecture, or its tower."""
    known = run_converter("--print-supported-models")
    if with_tower:
        known = known.partition("MMPROJ models:")[2]
    if not set(config.architectures or []) & set(known.split()):
        raise LooptrainError("it does not know this architecture" + ("'s tower" if with_tower else ""))


def convert(merged: Path, gguf_type: str, file: Path, base: ModelConfig) -> None:
    """Write the model in the folder `merged` to `file`, as F16 or Q8_0."""
    with suppress(OSError, ValueError):  # the script needs this file, and Transformers does not save it
        if found := cached_file(os.path.expanduser(base.name), "tokenizer.model", revision=base.revision):
            shutil.copyfile(found, merged / "tokenizer.model")
    run_converter(merged, "--outfile", file, "--outtype", gguf_type.lower())


def predict(url: str, prompt: Any, tokenizer: LlamaCppTokenizer) -> tuple[dict[int, float], int]:
    """The server's log-probabilities of the likeliest next tokens, and the prompt's length in tokens."""
    # The server reports no probabilities if it samples part of a character, so it is made to sample "a".
    letter = tokenizer.encode("a")[-1]
    options = {"n_predict": 1, "n_probs": TOP_TOKENS, "temperature": 0, "logit_bias": [[letter, 1e4]]}
    reply = request(f"{url}/completion", {"prompt": prompt} | options)
    (position,) = reply["completion_probabilities"]
    # JSON has no NaN, so the server sends null for it.
    tops = position["top_logprobs"]
    log_probs = {top["id"]: float("nan") if top["logprob"] is None else top["logprob"] for top in tops}
    return log_probs, reply["tokens_evaluated"]


def check_in_llama_cpp(file: Path, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    """Check the file's next-token probabilities and its tokenization against the trained model's."""
    longest = max((len(case.prompt + case.answer) for case in checks.cases), default=0)
    with serving(file, context=longest + 64) as url:
        checks.compare_server("llama.cpp", lambda ids: predict(url, ids, tokenizer)[0], gguf_type)
        check_tokenization(url, tokenizer, checks)


def check_tokenization(url: str, tokenizer: LlamaCppTokenizer, checks: Checks) -> None:
    def tokenizes_to(ids: list[int]) -> bool:
        reply = request(f"{url}/tokenize", {"content": tokenizer.decode(ids), "add_special": True})
        return bool(reply["tokens"] == ids)

    matches = [tokenizes_to(ids) for ids in tokenizer.test_texts(checks.prompts)]
    checks.compare_tokenization("llama.cpp gives the trained tokens", matches)


@contextmanager
def serving(file: Path, context: int, more: Sequence[str] = ()) -> Iterator[str]:
    """Run a private llama-server on loopback for the length of the block. Yields its address."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --offline --no-warmup"
    threads = str(torch.get_num_threads())
    command = ["llama-server", "--model", str(file), "--threads", threads, *options.split(), *more]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    failure = "llama.cpp did not load the export, so it was not kept"
    with running_server(command, environment | _SAVINGS, f"{url}/health", failure):
        yield url
