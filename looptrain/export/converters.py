"""Make a checked GGUF file from a merged folder, with the first converter whose file passes."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from looptrain.config.schema import ExportFormat, GgufType, ModelConfig
from looptrain.data.prompting import Prompting
from looptrain.data.render.processor import Settings
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.gguf import llama_cpp, mmproj
from looptrain.export.gguf.read_back import check_in_transformers
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import ARCHITECTURES, context_length, rewrite, why_unsupported, write_gguf
from looptrain.export.ollama import importer
from looptrain.export.programs import run_program
from looptrain.model.base import Base
from looptrain.model.gguf.base import require_gguf_libraries
from looptrain.runtime.memory import free_bytes
from looptrain.terminal import say, warn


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

    @property
    def _remedy(self) -> str:
        script = f"llama.cpp's {llama_cpp.SCRIPT}"
        if self.sees:
            return (
                f"Export it as merged, or put a recent {script} on PATH: nothing else writes its mmproj file."
            )
        return f"Export it as merged, or put a newer Ollama or {script} on PATH."

    @property
    def converters(self) -> list[Converter]:
        """Those to try, in order. After looptrain's own comes that of the program that will run the file."""
        if self.sees:
            return [LLAMA_CPP]
        built_in = [] if why_unsupported(self.base.config, self.tokenizer) else [BUILT_IN]
        if self.base.config.model_type in ARCHITECTURES:  # Ollama ignores unsupported rope settings
            return built_in or [LLAMA_CPP]
        return built_in + ([OLLAMA, LLAMA_CPP] if self.format == "ollama" else [LLAMA_CPP, OLLAMA])

    def refuse_impossible(
        self, key: str, trial: Callable[["GgufExport", Converter], None] | None = None
    ) -> None:
        """Raise InputError unless some converter is installed, knows the model and passes the trial."""
        if self.image_settings is not None:
            mmproj.refuse_blind(key, self.format, self.image_settings)
        require_gguf_libraries(key)
        text = self.base.config.get_text_config()
        if BUILT_IN in self.converters and context_length(text) < text.max_position_embeddings:
            warn(f"In GGUF, the context is cut to the sliding window of {text.sliding_window} tokens.")

        def attempt(converter: Converter) -> None:
            if trial and self.converters != [BUILT_IN]:
                trial(self, converter)

        if failures := self._try_each(attempt):
            problem = f"{key}: this model cannot be exported as {self.format} here."
            if not self.sees and (reason := why_unsupported(self.base.config, self.tokenizer)):
                problem += f" looptrain does not write it, because {reason}."
            if trial:
                failures.append(f"To train anyway, remove {self.format} from {key}.")
            raise InputError("\n".join([f"{problem} {self._remedy}", *failures]))

    def write(self, merged: Path, prompting: Prompting, file: Path, checks: Checks) -> Path:
        """Write and check the file with the first converter that succeeds."""

        def attempt(converter: Converter) -> None:
            own_checks = replace(checks, record=[])  # those of a converter that fails are not kept
            self.write_with(converter, merged, prompting, file, own_checks)
            checks.record += own_checks.record

        if failures := self._try_each(attempt):
            problem = f"No {self.format} export was written, and the run is as it was. {self._remedy}"
            raise LooptrainError("\n".join([problem, *failures]))
        if self.base.config.get_text_config() is not self.base.config and not self.sees:
            say("The GGUF file holds the text decoder alone, and reads no images or sound.")
        return file

    def write_with(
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
            mmproj.write(merged, self.base, checks.processor, file.with_name(mmproj.FILE))
            mmproj.check(file, tokenizer, self.gguf_type, checks)
        elif is_for_ollama and shutil.which("ollama"):
            importer.check_in_ollama(file, tokenizer, self.gguf_type, checks)
        elif reason := _why_not_in_llama_cpp(converter, file):
            checks.skipped(f"the file and its tokenization in llama.cpp, because {reason}")
            check_in_transformers(file, self.gguf_type, checks)
        else:
            llama_cpp.check_in_llama_cpp(file, tokenizer, self.gguf_type, checks)

    def _try_each(self, attempt: Callable[[Converter], None]) -> list[str]:
        """Try the usable converters until one raises no LooptrainError. If all do, returns their errors."""
        failures = []
        for converter in self.converters:
            try:
                self._refuse_unusable(converter)
                attempt(converter)
                return []
            except LooptrainError as error:
                if self.converters == [BUILT_IN]:  # no other program would help
                    raise
                failures.append(f"  {converter.name}: {error}".replace("\n", "\n    "))
        return failures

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


def _why_not_in_llama_cpp(converter: Converter, file: Path) -> str | None:
    if not shutil.which("llama-server"):
        return "llama-server is not on PATH"
    # It would read such a file from the disk for each token. Transformers reads it once for each prompt.
    if converter is BUILT_IN and file.stat().st_size > free_bytes(torch.device("cpu")):
        return "the file is larger than the free memory"
    return None
