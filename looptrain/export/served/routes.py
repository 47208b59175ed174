"""The routes from a merged folder to a checked GGUF file: our writer, llama.cpp's converter and Ollama."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from looptrain.config.schema import ExportFormat, GgufType
from looptrain.data.prompting import Prompting
from looptrain.errors import LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf import converter
from looptrain.export.gguf.llama_cpp import check_in_llama_cpp
from looptrain.export.gguf.read_back import check_in_transformers
from looptrain.export.gguf.rewrite import rewrite
from looptrain.export.gguf.support import ARCHITECTURES, why_converter_is_needed
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import write_llama_like
from looptrain.export.ollama import importer
from looptrain.export.programs import run_program
from looptrain.runtime.memory import free_bytes
from looptrain.terminal import say


@dataclass(frozen=True)
class Route:
    """A program that makes GGUF files."""

    name: str
    types: tuple[str, ...]  # those that it makes itself; any other goes from F16 through llama-quantize


OWN = Route("looptrain", ("F16", "Q8_0", "Q4_0"))
CONVERTER = Route("llama.cpp's converter", ("F16", "Q8_0"))
IMPORTER = Route("Ollama's importer", ("F16", "Q8_0", "Q4_K_M", "Q4_K_S"))


def routes_for(config: PreTrainedConfig, tokenizer: Any, format: ExportFormat) -> list[Route]:
    """The routes to try in turn. After ours comes that of the program that will run the file."""
    own = [OWN] if why_converter_is_needed(config, tokenizer) is None else []
    if config.model_type in ARCHITECTURES:  # Ollama would drop, in silence, the very setting that we lack
        return own or [CONVERTER]
    return own + ([IMPORTER, CONVERTER] if format == "ollama" else [CONVERTER, IMPORTER])


def first_that_works(routes: list[Route], attempt: Callable[[Route], None]) -> list[str]:
    """Try the routes until one raises no LooptrainError. If all do, returns a line with each error."""
    failures = []
    for route in routes:
        try:
            attempt(route)
        except LooptrainError as error:
            failures.append(f"  {route.name}: {error}".replace("\n", "\n    "))
        else:
            return []
    return failures


def refuse_closed(route: Route, config: PreTrainedConfig, format: ExportFormat, gguf_type: GgufType) -> None:
    """Raise LooptrainError if the route's programs are missing, or do not know this architecture."""
    if route is CONVERTER:
        converter.refuse_unknown(config)
    if route is IMPORTER:
        importer.refuse_unknown(config)
        if format == "gguf" and not shutil.which("llama-server"):
            raise LooptrainError(
                "some of its files run only in Ollama, and llama-server is not on PATH to tell"
            )
    if gguf_type not in route.types and not shutil.which("llama-quantize"):
        raise LooptrainError(
            f"{gguf_type} needs llama.cpp's llama-quantize on PATH. Install it, or choose one of "
            f"{', '.join(route.types)}."
        )


@dataclass(frozen=True)
class Job:
    """A merged folder, and the GGUF file that is to be made from it."""

    merged: Path
    tokenizer: Any
    prompting: Prompting
    format: ExportFormat
    gguf_type: GgufType
    file: Path


def write_checked(route: Route, job: Job, checks: Checks) -> None:
    """Write the file and check it. Raises LooptrainError if either fails."""
    # The trained prompts show whether llama.cpp should add a BOS.
    server_tokenizer = LlamaCppTokenizer.as_trained(
        job.tokenizer, checks.prompts, job.prompting.style == "chat"
    )
    # Beyond our own architectures, a file that runs in one of the two programs may not run in the other.
    is_for_ollama = job.format == "ollama" and route is not OWN
    bos = job.tokenizer.bos_token
    if is_for_ollama and bos and importer.opening_of(job.tokenizer).startswith(bos):
        server_tokenizer = replace(server_tokenizer, adds_bos=False)  # Ollama's own templates print it too
    with tempfile.TemporaryDirectory(dir=job.file.parent) as scratch:
        _write(route, job, server_tokenizer, Path(scratch))
    server_tokenizer = LlamaCppTokenizer.of_file(job.file, job.tokenizer)
    if is_for_ollama and shutil.which("ollama"):
        importer.check_in_ollama(job.file, server_tokenizer, job.gguf_type, checks)
    elif reason := _why_not_in_llama_cpp(route, job.file):
        checks.skipped(f"the file and its tokenization in llama.cpp, because {reason}")
        check_in_transformers(job.file, job.gguf_type, checks)
    else:
        check_in_llama_cpp(job.file, server_tokenizer, job.gguf_type, checks)


def _why_not_in_llama_cpp(route: Route, file: Path) -> str | None:
    if not shutil.which("llama-server"):
        return "llama-server is not on PATH"
    # It would read such a file from the disk for each token. Transformers reads it once for each prompt.
    if route is OWN and file.stat().st_size > free_bytes(torch.device("cpu")):
        return "the file is larger than the free memory"
    return None


def _write(route: Route, job: Job, server_tokenizer: LlamaCppTokenizer, scratch: Path) -> None:
    is_direct_type = job.gguf_type in route.types
    first_type, first_file = (job.gguf_type, job.file) if is_direct_type else ("F16", scratch / "f16.gguf")
    stops = job.prompting.stop_token_ids
    if route is OWN:
        write_llama_like(job.merged, server_tokenizer, stops, first_type, first_file)
    else:
        say(f"Converting with {route.name}.")
        converted = scratch / "converted.gguf"
        (converter if route is CONVERTER else importer).convert(job.merged, first_type, converted)
        rewrite(converted, job.merged, server_tokenizer, stops, first_file)
        converted.unlink()
    if not is_direct_type:
        say(f"Quantizing to {job.gguf_type}.")
        run_program(["llama-quantize", first_file, job.file, job.gguf_type])
