"""Make a checked GGUF file from a merged folder, with the first converter whose file passes.

Before training, a converter is tried on a miniature: a small random model of the base's architecture. No
table could do this, since the outcome depends on the converter's version and on the model's settings.
"""

import hashlib
import io
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from looptrain.config.schema import ExportFormat, GgufType, ModelConfig
from looptrain.data.prompting import Prompting
from looptrain.data.render.processor import Settings
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import KL_LIMITS, Checks
from looptrain.export.gguf import llama_cpp
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import (
    ARCHITECTURES,
    context_length,
    read_back,
    rewrite,
    why_unsupported,
    write_gguf,
)
from looptrain.export.ollama import importer
from looptrain.export.programs import run_program
from looptrain.model.architecture import fused_experts
from looptrain.model.base import Base
from looptrain.model.gguf.base import require_gguf_libraries
from looptrain.model.stored.conversion import empty_model
from looptrain.runs.predictions import predict_cases
from looptrain.runtime.memory import free_bytes
from looptrain.storage.files import cache_folder
from looptrain.terminal import say, warn

_PROGRAMS = "ollama", "llama-server", "llama-quantize"
_PROMPTS = "The harbour opens at dawn, and the first boat leaves at", "Seven and five make twelve, nine and"
_ANSWER = " six make fifteen"
_SMALL_ENOUGH = 30_000_000  # parameters
_WIDTH = 256  # the block size of K-quants
_EXPERTS = 4
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Converter(NamedTuple):
    """A program that makes GGUF files."""

    name: str
    types: tuple[str, ...]  # those that it makes itself; any other goes from F16 through llama-quantize


BUILT_IN = Converter("looptrain", ("F16", "Q8_0", "Q4_0"))
LLAMA_CPP = Converter("llama.cpp's converter", ("F16", "Q8_0"))
OLLAMA = Converter("Ollama's importer", ("F16", "Q8_0", "Q4_K_M", "Q4_K_S"))


@dataclass(frozen=True)
class GgufExport:
    """The GGUF file that is asked for."""

    base: Base
    settings: ModelConfig
    tokenizer: Any
    format: ExportFormat  # "gguf" is to run in llama.cpp, and "ollama" in Ollama
    gguf_type: GgufType
    image_settings: Settings | None = None  # None unless the run has images

    @property
    def sees(self) -> bool:
        return self.image_settings is not None

    def refuse_impossible(self, key: str, with_trial: bool = False) -> None:
        """Raise InputError unless some converter is installed, knows the model and passes any trial."""
        if self.image_settings is not None:
            llama_cpp.refuse_blind(key, self.format, self.image_settings)
        require_gguf_libraries(key)
        text, converters = self.base.config.get_text_config(), self._converters()
        if BUILT_IN in converters and context_length(text) < text.max_position_embeddings:
            warn(f"In GGUF, the context is cut to the sliding window of {text.sliding_window} tokens.")
        attempt = self._try_on_miniature if with_trial and converters != [BUILT_IN] else lambda _: None
        if failures := self._try_each(attempt):
            problem = f"{key}: this model cannot be exported as {self.format} here."
            if not self.sees and (reason := why_unsupported(self.base.config, self.tokenizer)):
                problem += f" looptrain does not write it, because {reason}."
            remedy = f"\nTo train anyway, remove {self.format} from {key}." if with_trial else ""
            raise InputError(f"{problem} {failures}{remedy}")

    def write(self, merged: Path, prompting: Prompting, file: Path, checks: Checks) -> None:
        """Write and check the file with the first converter that succeeds."""

        def attempt(converter: Converter) -> None:
            own_checks = replace(checks, record=[])  # those of a converter that fails are not kept
            self._write_with(converter, merged, prompting, file, own_checks)
            checks.record += own_checks.record

        if failures := self._try_each(attempt):
            raise LooptrainError(f"No {self.format} export was written, and the run is as it was. {failures}")
        if self.base.config.get_text_config() is not self.base.config and not self.sees:
            say("The GGUF file holds the text decoder alone, and reads no images or sound.")

    def _converters(self) -> list[Converter]:
        """Those to try, in order. After looptrain's own comes that of the program that will run the file."""
        if self.sees:  # no other writes a vision tower
            return [LLAMA_CPP]
        built_in = [] if why_unsupported(self.base.config, self.tokenizer) else [BUILT_IN]
        if self.base.config.model_type in ARCHITECTURES:  # Ollama ignores unsupported rope settings
            return built_in or [LLAMA_CPP]
        return built_in + ([OLLAMA, LLAMA_CPP] if self.format == "ollama" else [LLAMA_CPP, OLLAMA])

    def _try_each(self, attempt: Callable[[Converter], None]) -> str | None:
        """Try the usable converters until one raises no LooptrainError. If all do, returns their errors."""
        failures, converters = "", self._converters()
        for converter in converters:
            try:
                self._refuse_unusable(converter)
                attempt(converter)
                return None
            except LooptrainError as error:
                if converters == [BUILT_IN]:  # no other program would help
                    raise
                failures += f"\n  {converter.name}: " + str(error).replace("\n", "\n    ")
        return f"Export it as merged, or install a recent version of one of these:{failures}"

    def _refuse_unusable(self, converter: Converter) -> None:
        if converter is LLAMA_CPP:
            llama_cpp.refuse_unknown(self.base.config, self.sees)
        elif converter is OLLAMA:
            importer.refuse_unknown(self.base.config)
            if self.format == "gguf" and not shutil.which("llama-server"):
                raise InputError("its files may run only in Ollama, and checking that needs llama-server")
        if self.gguf_type not in converter.types and not shutil.which("llama-quantize"):
            raise InputError(
                f"{self.gguf_type} needs llama.cpp's llama-quantize on PATH. Install it, or set --type or "
                f"export.gguf_type to one of {', '.join(converter.types)}."
            )

    def _write_with(
        self, converter: Converter, merged: Path, prompting: Prompting, file: Path, checks: Checks
    ) -> None:
        """Write the file and check it. Raises LooptrainError if either fails."""
        # Another converter's file may run in only one of llama.cpp and Ollama, so its target checks it.
        is_for_ollama = self.format == "ollama" and converter is not BUILT_IN
        tokenizer = LlamaCppTokenizer.as_trained(self.tokenizer, checks.prompts, prompting.style == "chat")
        if is_for_ollama and importer.prompt_starts_with_bos(self.tokenizer):
            tokenizer = replace(tokenizer, adds_bos=False)  # Ollama's own templates print it too
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            needs_quantizing = self.gguf_type not in converter.types
            kind, written = ("F16", Path(scratch, "f16.gguf")) if needs_quantizing else (self.gguf_type, file)
            if converter is BUILT_IN:
                write_gguf(merged, tokenizer, prompting.stop_token_ids, kind, written)
            else:
                say(f"Converting with {converter.name}.")
                converted = Path(scratch, "converted.gguf")
                if converter is LLAMA_CPP:
                    llama_cpp.convert(merged, kind, converted, self.settings)
                else:
                    importer.convert(merged, kind, converted)
                rewrite(converted, merged, tokenizer, prompting.stop_token_ids, written)
                converted.unlink()
            if needs_quantizing:
                say(f"Quantizing to {self.gguf_type}.")
                run_program(["llama-quantize", written, file, self.gguf_type])

        tokenizer = LlamaCppTokenizer.of_file(file, self.tokenizer)
        if checks.processor:  # a miniature has none, so a trial covers only the decoder
            llama_cpp.convert_tower(
                merged, self.base, checks.processor, file.with_name(llama_cpp.MMPROJ_FILE)
            )
        if is_for_ollama and shutil.which("ollama"):
            importer.check_in_ollama(file, tokenizer, self.gguf_type, checks)
        elif reason := _why_not_in_llama_cpp(converter, file):
            checks.skipped(f"the file and its tokenization in llama.cpp, because {reason}")
            try:
                model = read_back(file)
            except ValueError as error:
                checks.skipped(f"the predictions, because Transformers cannot read the file: {error}")
            else:
                checks.compare("Transformers", self.gguf_type, checks.predictions_of(model))
        else:
            llama_cpp.check_in_llama_cpp(file, tokenizer, self.gguf_type, checks)

    def _try_on_miniature(self, converter: Converter) -> None:
        """Export a miniature and check it. Raises LooptrainError if that fails.

        A pass is remembered until the model or a program changes, so that a resume does not wait.
        """
        base, tokenizer = self.base, self.tokenizer
        programs = [llama_cpp.find_converter(), *map(shutil.which, _PROGRAMS)]
        versions = [path and (path, os.stat(path).st_mtime_ns) for path in programs]
        model_key = base.location, base.config.to_json_string(), tokenizer.chat_template
        key = repr((converter, self.format, self.gguf_type, model_key, versions))
        passed = cache_folder() / "trials" / hashlib.sha256(key.encode()).hexdigest()[:24]
        if passed.exists():
            return
        say(f"Trying {converter.name} on a miniature of this model, for export.formats.")
        answer = tokenizer.encode(_ANSWER, add_special_tokens=False)[:4]
        rows = [{"prompt": tokenizer.encode(text), "reference": answer} for text in _PROMPTS]
        with tempfile.TemporaryDirectory() as scratch:
            merged = Path(scratch, "merged")
            try:
                model = miniature(base)
                checks = Checks(predict_cases(model, rows), KL_LIMITS["float16"])
                checks.prompts = [row["prompt"] for row in rows]
                checks.has_experts = bool(fused_experts(model))
                model.half().save_pretrained(merged)
            except Exception as error:  # an architecture may raise anything, through no converter's fault
                warn(f"The {self.format} export was not tried, for lack of a miniature: {error!r}")
                return
            del model
            tokenizer.save_pretrained(merged)
            prompting = Prompting("text", [tokenizer.eos_token_id])
            try:
                with redirect_stderr(io.StringIO()):  # its checks would read like the trained model's
                    self._write_with(converter, merged, prompting, Path(scratch, "miniature.gguf"), checks)
            except LooptrainError as error:
                raise LooptrainError(f"it failed on a miniature of this model. {error}") from None
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def _why_not_in_llama_cpp(converter: Converter, file: Path) -> str | None:
    if not shutil.which("llama-server"):
        return "llama-server is not on PATH"
    # It would read such a file from the disk for each token. Transformers reads it once for each prompt.
    if converter is BUILT_IN and file.stat().st_size > free_bytes(torch.device("cpu")):
        return "the file is larger than the free memory"
    return None


def miniature(base: Base) -> PreTrainedModel:
    """The base's class with random float32 weights, made narrower if it is large.

    It keeps the vocabulary, the layers and the size of a head, by which other programs recognize a model.
    """
    settings = base.config.to_dict()
    settings.pop("quantization_config", None)
    text = settings.get("text_config", settings)
    for key in text:
        if "mtp_num" in key or "nextn" in key:  # layers for drafting, which Transformers does not build
            text[key] = 0

    def config() -> PreTrainedConfig:
        return type(base.config).from_dict(settings)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        empty = empty_model(replace(base, config=config()), torch.float32)
        if empty.num_parameters() > _SMALL_ENOUGH:
            _narrow(text)
            for name in set(base.config.sub_configs) - {"text_config"}:
                tower = settings.get(name) or {}
                tower |= {key: 1 for key in ("depth", "num_hidden_layers") if key in tower}
        model: PreTrainedModel = type(empty)._from_config(
            config(), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


def _narrow(text: dict[str, Any]) -> None:
    """Cut the hidden size, the feed-forward sizes and the number of experts in a decoder's settings."""
    counts = {key: value for key, value in text.items() if type(value) is int and value > 0}
    width, heads = counts["hidden_size"], counts["num_attention_heads"]
    if counts.get("head_dim", width // heads) * heads != width and not any("mamba" in key for key in counts):
        text["hidden_size"] = min(width, _WIDTH)
    else:  # the heads fill the hidden size, so all kinds of them are cut by the same factor
        factor = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or width // n >= _WIDTH))
        scaled = ("hidden_size", "_heads", "n_groups", "d_ssm")
        text |= {key: math.ceil(value / factor) for key, value in counts.items() if key.endswith(scaled)}
        if "num_key_value_heads" in counts:
            text["num_key_value_heads"] = math.gcd(text["num_key_value_heads"], text["num_attention_heads"])
    if counts.get("query_pre_attn_scalar") == width // heads != counts.get("head_dim"):
        text["query_pre_attn_scalar"] = text["hidden_size"] // text["num_attention_heads"]
    text |= {key: min(value, _WIDTH) for key, value in counts.items() if key.endswith("intermediate_size")}
    text |= {key: 32 for key in counts if key == "hidden_size_per_layer_input"}  # a table for every layer
    if "topk_group" not in counts:  # experts in groups must keep their number
        text |= {
            key: min(counts[key], _EXPERTS)
            for key in (*_EXPERT_COUNTS, "num_experts_per_tok", "top_k_experts")
            if key in counts
        }
    text["initializer_range"] = text["hidden_size"] ** -0.5  # or a narrow model predicts all tokens alike
