"""Check a GGUF file in llama.cpp, or in Transformers if llama.cpp is not installed."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from looptrain.errors import LooptrainError
from looptrain.export.check import TOP_TOKENS, Checks
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.vocabulary import TRICKY_TEXT
from looptrain.export.programs import free_port, is_up, last_lines, request
from looptrain.model.gguf_model import read_model

_LOAD_SECONDS = 900


def check_gguf(file: Path, server_tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    """Check the file's next-token probabilities and its tokenization against the trained model's."""
    if not shutil.which("llama-server"):
        checks.skipped("the file and its tokenization in llama.cpp, because llama-server is not on PATH")
        try:
            model = read_model(file, torch.float32)
        except ValueError as error:
            checks.skipped(f"the predictions, because Transformers cannot read the file: {error}")
        else:
            checks.compare_model(model, gguf_type)
        return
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
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + _LOAD_SECONDS
            while not is_up(f"{url}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    output = last_lines(log.read().decode(errors="replace"))
                    raise LooptrainError(f"llama.cpp did not load the export, so it was not kept:\n{output}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()
            server.wait()
