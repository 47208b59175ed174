"""Convert a model with llama.cpp's convert_hf_to_gguf.py."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from looptrain.errors import LooptrainError
from looptrain.export.programs import run_program

SCRIPT = "convert_hf_to_gguf.py"


def find_converter() -> Path | None:
    """The script, if it is on PATH."""
    # shutil.which would miss a script that is not marked as executable.
    return next((path for folder in os.get_exec_path() if os.path.isfile(path := Path(folder, SCRIPT))), None)


def refuse_unknown(config: PreTrainedConfig) -> None:
    """Raise LooptrainError unless the script is there and lists this architecture."""
    script = find_converter()
    if script is None:
        raise LooptrainError(f"{SCRIPT} is not on PATH")
    known = run_program([sys.executable, script, "--print-supported-models"]).split()
    if not set(config.architectures or []) & set(known):
        raise LooptrainError("it does not know this architecture")


def add_sentencepiece_file(location: str, revision: str | None, merged: Path) -> None:
    """Copy the base's tokenizer.model, if any. The script needs it, and Transformers does not save it."""
    with suppress(OSError, ValueError):
        if file := cached_file(os.path.expanduser(location), "tokenizer.model", revision=revision):
            shutil.copyfile(file, merged / "tokenizer.model")


def convert(merged: Path, gguf_type: str, file: Path) -> None:
    """Write the model in the folder `merged` to `file`, as F16 or Q8_0."""
    run_program([sys.executable, find_converter(), merged, "--outfile", file, "--outtype", gguf_type.lower()])
