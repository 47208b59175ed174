"""Try a route to GGUF before training, on a miniature of the base."""

import hashlib
import io
import os
import shutil
import tempfile
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from looptrain.config.schema import ExportFormat, GgufType
from looptrain.data.prompting import Prompting
from looptrain.errors import LooptrainError
from looptrain.export.check import KL_LIMITS, Checks
from looptrain.export.gguf.converter import add_sentencepiece_file, find_converter
from looptrain.export.served.miniature import miniature
from looptrain.export.served.routes import CONVERTER, Job, Route, write_checked
from looptrain.model.base import Base
from looptrain.model.experts import fused_experts
from looptrain.runs.predictions import predict_cases
from looptrain.storage.files import cache_folder
from looptrain.terminal import say, warn

_PROMPTS = [
    "The harbour opens at dawn, and the first boat leaves at",
    "Seven and five make twelve, so nine and",
]
_ANSWER = " six make fifteen"


def try_route(route: Route, base: Base, tokenizer: Any, format: ExportFormat, gguf_type: GgufType) -> None:
    """Export a random miniature of the base, and check it. Raises LooptrainError if that fails.

    A pass is remembered until the model or a program changes, so that a resume does not wait for it again.
    """
    programs = [find_converter(), *map(shutil.which, ("ollama", "llama-server", "llama-quantize"))]
    versions = [path and (path, os.stat(path).st_mtime_ns) for path in programs]
    inputs = repr(
        (
            route,
            format,
            gguf_type,
            base.location,
            base.config.to_json_string(),
            tokenizer.chat_template,
            versions,
        )
    )
    passed = cache_folder() / "trials" / hashlib.sha256(inputs.encode()).hexdigest()[:24]
    if not passed.exists() and _export_miniature(route, base, tokenizer, format, gguf_type):
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def _export_miniature(
    route: Route, base: Base, tokenizer: Any, format: ExportFormat, gguf_type: GgufType
) -> bool:
    """Returns False if no miniature can be built."""
    say(f"Trying {route.name} on a miniature of this model, since export.formats has {format}.")
    rows = [
        {
            "prompt": tokenizer.encode(text),
            "reference": tokenizer.encode(_ANSWER, add_special_tokens=False)[:4],
        }
        for text in _PROMPTS
    ]
    with tempfile.TemporaryDirectory() as scratch:
        merged = Path(scratch, "merged")
        try:
            model = miniature(base)
            checks = Checks(predict_cases(model, rows), KL_LIMITS["float16"])
            checks.has_experts = bool(fused_experts(model))
            model.half().save_pretrained(merged)
        except Exception as error:  # any error of any architecture, and none of them is the route's
            warn(f"The {format} export could not be tried, since no miniature could be built: {error!r}")
            return False
        del model
        tokenizer.save_pretrained(merged)
        if route is CONVERTER:
            add_sentencepiece_file(base.location, base.options.get("revision"), merged)
        prompting = Prompting("text", [stop for stop in [tokenizer.eos_token_id] if stop is not None], None)
        job = Job(merged, tokenizer, prompting, format, gguf_type, Path(scratch, "miniature.gguf"))
        try:
            with redirect_stderr(io.StringIO()):  # its checks would read as if they were the trained model's
                write_checked(route, job, checks)
        except LooptrainError as error:
            raise LooptrainError(f"it failed on a miniature of this model. {error}") from None
    return True
