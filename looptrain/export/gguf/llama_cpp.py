"""Check a GGUF file in llama.cpp."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from looptrain.errors import LooptrainError
from looptrain.export.check import TOP_TOKENS, Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.vocabulary import TRICKY_TEXT
from looptrain.export.programs import free_port, request, running_server

# Each saves memory: repacking copies the weights out of the mapped file, and the cache keeps old prompts.
# They are variables and not flags, because a version that lacks one ignores the variable.
_SAVINGS = {"LLAMA_ARG_REPACK": "0", "LLAMA_ARG_CACHE_RAM": "0"}


def check_in_llama_cpp(
    file: Path, server_tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks
) -> None:
    """Check the file's next-token probabilities and its tokenization against the trained model's."""
    longest = max((len(case.prompt + case.answer) for case in checks.cases), default=0)
    with serving(file, context=longest + 64) as url:
        _check_predictions(url, server_tokenizer, gguf_type, checks)
        _check_tokenization(url, server_tokenizer, checks)


def _check_predictions(url: str, server_tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    # The server reports no probabilities if it samples part of a character, so it is made to sample "a".
    letter = server_tokenizer.encode("a")[-1]
    options = {"n_predict": 1, "n_probs": TOP_TOKENS, "temperature": 0, "logit_bias": [[letter, 1e4]]}

    def predict(ids: list[int]) -> dict[int, float]:
        (position,) = request(f"{url}/completion", {"prompt": ids} | options)["completion_probabilities"]
        # JSON has no NaN, so the server sends null for it.
        return {
            top["id"]: float("nan") if top["logprob"] is None else top["logprob"]
            for top in position["top_logprobs"]
        }

    checks.compare_server("llama.cpp", predict, gguf_type)


def _check_tokenization(url: str, server_tokenizer: LlamaCppTokenizer, checks: Checks) -> None:
    texts = [server_tokenizer.encode(TRICKY_TEXT), *checks.prompts]
    replies = [
        request(f"{url}/tokenize", {"content": server_tokenizer.decode(ids), "add_special": True})
        for ids in texts
    ]
    same = sum(reply["tokens"] == ids for reply, ids in zip(replies, texts, strict=True))
    outcome = f"llama.cpp gives the trained tokens for {same} of {len(texts)} texts"
    # A few mismatches pass, since llama.cpp splits rare characters differently. A wrong file fails most.
    if same <= len(texts) / 2:
        raise LooptrainError(f"The export failed its check and was not kept: {outcome}.")
    checks.passed(outcome)


@contextmanager
def serving(file: Path, context: int) -> Iterator[str]:
    """Run a private llama-server on loopback for the length of the block. Yields its address."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --offline --no-warmup"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    command = [
        "llama-server",
        "--model",
        str(file),
        "--threads",
        str(torch.get_num_threads()),
        *options.split(),
    ]
    failure = "llama.cpp did not load the export, so it was not kept"
    with running_server(command, environment | _SAVINGS, f"{url}/health", failure):
        yield url
