"""Check a GGUF file in llama.cpp itself, or in Transformers where that is missing."""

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
from looptrain.export.gguf.tokenizer import Spelling
from looptrain.export.gguf.vocabulary import SAMPLE
from looptrain.export.programs import answers, free_port, last_lines, request
from looptrain.model.gguf_model import read_model

_LOAD_SECONDS = 900


def check_gguf(file: Path, spelling: Spelling, gguf_type: str, checks: Checks) -> None:
    if not shutil.which("llama-server"):
        checks.skipped("the file and its tokenization in llama.cpp, because llama-server is not on PATH")
        try:
            model = read_model(file, torch.float32)
        except ValueError as error:
            checks.skipped(f"the predictions, because Transformers cannot read the file: {error}")
        else:
            checks.compare_model(model, gguf_type)
        return
    longest = max((len(probe.prompt + probe.answer) for probe in checks.probes), default=0)
    with serving(file, context=longest + 64) as url:
        # The server reports no probabilities when it samples half of a character, so it is given a letter.
        letter = spelling.ids("a")[-1]
        options = {"n_predict": 1, "n_probs": TOP_TOKENS, "temperature": 0, "logit_bias": [[letter, 1e4]]}

        def predict(ids: list[int]) -> dict[int, float]:
            (position,) = request(f"{url}/completion", {"prompt": ids} | options)["completion_probabilities"]
            # A NaN arrives as null.
            return {
                top["id"]: float("nan") if top["logprob"] is None else top["logprob"]
                for top in position["top_logprobs"]
            }

        checks.compare_server("llama.cpp", predict, gguf_type)
        texts = [spelling.ids(SAMPLE), *(probe.prompt for probe in checks.probes)]
        read = [
            request(f"{url}/tokenize", {"content": spelling.text(ids), "add_special": True}) for ids in texts
        ]
        same = sum(reply["tokens"] == ids for reply, ids in zip(read, texts, strict=True))
    figures = f"llama.cpp gives the trained tokens for {same} of {len(texts)} texts"
    # The two tokenizers differ on a few rare characters. A fault in the file shows in most texts.
    if same <= len(texts) / 2:
        raise LooptrainError(f"The export failed its check and was not kept: {figures}.")
    checks.passed(figures)


@contextmanager
def serving(file: Path, context: int) -> Iterator[str]:
    """A llama-server of our own, on loopback. Yields its address."""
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
            while not answers(f"{url}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    output = last_lines(log.read().decode(errors="replace"))
                    raise LooptrainError(f"llama.cpp did not load the export, so it was not kept:\n{output}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()
            server.wait()
