"""From a merged folder to what llama.cpp or Ollama serves, by the first route that passes its checks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from looptrain.config.schema import ExportFormat, GgufType
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf.converter import SCRIPT, add_sentencepiece_file
from looptrain.export.gguf.sampling import sampling_settings
from looptrain.export.gguf.support import context_length, why_converter_is_needed
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.ollama.install import install
from looptrain.export.ollama.modelfile import TextPrompter, modelfile
from looptrain.export.served.routes import (
    CONVERTER,
    OWN,
    Job,
    Route,
    first_that_works,
    refuse_closed,
    routes_for,
    write_checked,
)
from looptrain.export.served.trial import try_route
from looptrain.model.base import Base
from looptrain.model.gguf.base import require_gguf_libraries
from looptrain.runs.result import TrainedFormat
from looptrain.storage.files import write_text
from looptrain.terminal import say, warn

GGUF_FILE = "model.gguf"
_REMEDY = f"Export it as merged, or put a newer Ollama or the folder of llama.cpp's {SCRIPT} on PATH."


def refuse_unservable(
    base: Base, tokenizer: Any, format: ExportFormat, gguf_type: GgufType, *, before_training: bool
) -> None:
    """Refuse a model that cannot be exported in this format here.

    Before training, the route is also tried on a miniature. Afterwards the export itself is the better test.
    """
    asked_by = "export.formats" if before_training else f"--format {format}"
    require_gguf_libraries(asked_by)
    config, text = base.config, base.config.get_text_config()
    routes = routes_for(config, tokenizer, format)
    if OWN in routes and context_length(text) < text.max_position_embeddings:
        warn(f"In GGUF this model is right only within its sliding window of {text.sliding_window} tokens.")
    if routes == [OWN]:
        try:
            return refuse_closed(OWN, config, format, gguf_type)
        except LooptrainError as error:
            raise InputError(f"export.gguf_type: {error}") from None

    def attempt(route: Route) -> None:
        refuse_closed(route, config, format, gguf_type)
        if before_training:
            try_route(route, base, tokenizer, format, gguf_type)

    if failures := first_that_works(routes, attempt):
        reason = why_converter_is_needed(config, tokenizer)
        own = f" looptrain does not write it, because {reason}." if reason else ""
        opening = f"{asked_by}: this model cannot be exported as {format} here.{own} {_REMEDY}"
        later = [f"To train all the same, take {format} out of export.formats."] if before_training else []
        raise InputError("\n".join([opening, *failures, *later]))


def export_gguf(
    merged: Path,
    trained: TrainedFormat,
    out: Path,
    gguf_type: GgufType,
    checks: Checks,
    format: ExportFormat = "gguf",
) -> LlamaCppTokenizer:
    """Write and check the GGUF file. Returns the tokenizer as llama.cpp applies it to that file."""
    settings = trained.config.model
    config = AutoConfig.from_pretrained(merged, trust_remote_code=settings.trust_remote_code)
    job = Job(merged, trained.tokenizer, trained.prompting, format, gguf_type, out / GGUF_FILE)
    routes = routes_for(config, trained.tokenizer, format)

    def attempt(route: Route) -> None:
        refuse_closed(route, config, format, gguf_type)
        if route is CONVERTER:
            add_sentencepiece_file(settings.name, settings.revision, merged)
        own_checks = replace(checks, record=[])  # those of a route that fails are not kept
        write_checked(route, job, own_checks)
        checks.record += own_checks.record

    if routes == [OWN]:
        attempt(OWN)
    elif failures := first_that_works(routes, attempt):
        opening = f"No {format} export was written, and the run is as it was. {_REMEDY}"
        raise LooptrainError("\n".join([opening, *failures]))
    if config.get_text_config() is not config:
        say("The GGUF file holds the text decoder alone, and reads no images or sound.")
    return LlamaCppTokenizer.of_file(job.file, trained.tokenizer)


def export_ollama(
    merged: Path, trained: TrainedFormat, out: Path, gguf_type: GgufType, name: str, checks: Checks
) -> bool:
    """Write the GGUF file and a Modelfile. Returns whether a running Ollama now has the model."""
    server_tokenizer = export_gguf(merged, trained, out, gguf_type, checks, "ollama")
    prompter = TextPrompter(trained, server_tokenizer, checks.prompts)
    write_text(out / "Modelfile", modelfile(prompter, GGUF_FILE, sampling_settings(merged)))
    return install(out / "Modelfile", name, prompter, gguf_type, checks)
