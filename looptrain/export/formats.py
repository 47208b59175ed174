"""Export a finished run in one format: merged, gguf or ollama.

An export is written to a temporary folder, and is moved into place only after it has passed its checks.
"""

from pathlib import Path
from typing import assert_never

import torch
from transformers import AutoTokenizer

from looptrain.config.schema import Config, ExportFormat, GgufType
from looptrain.errors import InputError, LooptrainError
from looptrain.export import ollama
from looptrain.export.check import Checks, make_checks
from looptrain.export.destination import refuse_unreplaceable, write_record
from looptrain.export.gguf.llama_cpp import check_gguf
from looptrain.export.gguf.support import refuse_unwritable
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import write_gguf
from looptrain.export.merge import check_merged, merge, save_merged, widen_if_overflowing
from looptrain.export.modelfile import TextPrompter, modelfile
from looptrain.inference.result import Result, final_as_model, load_result
from looptrain.model.base import Base, find_base
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import atomic_folder, read_json, write_text
from looptrain.terminal import say

GGUF_FILE = "model.gguf"
_GGUF_FORMATS = {"gguf", "ollama"}


def refuse_unexportable(config: Config, base: Base) -> None:
    """Refuse, before training, an entry of `export.formats` that could not be written after it."""
    run = Path(config.train.output_dir)
    for format in config.export.formats:
        refuse_unreplaceable(run / format, config.model.name)
    if _GGUF_FORMATS & set(config.export.formats):
        _refuse_unwritable_gguf(base, config.model.name, config.export.gguf_type, "export.formats")
    if "ollama" in config.export.formats:
        ollama.model_name(config.export.ollama_name, run, config.model.name)


def export_run(
    folder: RunFolder,
    format: ExportFormat,
    out: Path | None = None,
    *,
    gguf_type: GgufType | None = None,
    ollama_name: str | None = None,
) -> Path:
    """Write and check one export, and return its folder. An option left out comes from the run's config."""
    out = out or folder.path / format
    config = folder.read_config()
    gguf_type = gguf_type or config.export.gguf_type
    refuse_unreplaceable(out, config.model.name)
    if format in _GGUF_FORMATS:
        has_own_weights = config.lora is None and folder.final.is_dir()  # a full fine-tune needs no base
        base = find_base(final_as_model(config.model, folder.final) if has_own_weights else config.model)
        _refuse_unwritable_gguf(base, config.model.name, gguf_type, f"--format {format}")
    name = None
    if format == "ollama":
        name = ollama.model_name(ollama_name or config.export.ollama_name, folder.path, config.model.name)

    say(f"Exporting {folder.path} as {format}.")
    # Without a GPU, a full fine-tune is loaded in float32, so that its weights are rounded only once.
    result = load_result(folder, precision=None if config.lora or torch.cuda.is_available() else "fp32")
    checks = make_checks(result.model, read_json(folder.prompts), config.model.quantization)
    installed = False
    try:
        with atomic_folder(out.resolve()) as draft:
            match format:
                case "merged":
                    _write_merged(result, folder.final, draft, checks)
                case "gguf":
                    _write_gguf(result, folder.final, draft, gguf_type, checks)
                case "ollama":
                    assert name
                    installed = _write_ollama(result, folder.final, draft, gguf_type, name, checks)
                case _:
                    assert_never(format)
            write_record(draft, format, checks.record)
    except OSError as error:
        raise LooptrainError(f"The export to {out} stopped, and nothing of it was kept: {error}") from None
    say(f"Wrote {out}.")
    if name:
        create = "" if installed else f"ollama create {name} --file {out / 'Modelfile'} && "
        say(f"Next: {create}ollama run {name}")
    return out


def _write_merged(result: Result, final: Path, out: Path, checks: Checks) -> None:
    model = merge(result.model, final)
    widen_if_overflowing(model, checks)
    save_merged(model, result.tokenizer, final, out)
    model.to("meta")  # frees its memory for the copy that the check loads
    check_merged(out, checks, result.config.model.trust_remote_code)


def _write_gguf(
    result: Result, final: Path, out: Path, gguf_type: GgufType, checks: Checks
) -> LlamaCppTokenizer:
    """Write and check the GGUF file. Returns the tokenizer as llama.cpp applies it to that file."""
    model, file = merge(result.model, final), out / GGUF_FILE
    write_gguf(model, result.tokenizer, final, checks.prompts, gguf_type, file)
    model.to("meta")
    server_tokenizer = LlamaCppTokenizer.of_file(file, result.tokenizer)
    check_gguf(file, server_tokenizer, gguf_type, checks)
    return server_tokenizer


def _write_ollama(
    result: Result, final: Path, out: Path, gguf_type: GgufType, name: str, checks: Checks
) -> bool:
    """Write the GGUF file and a Modelfile. Returns whether a running Ollama now has the model."""
    prompter = TextPrompter(result, _write_gguf(result, final, out, gguf_type, checks), checks.prompts)
    write_text(out / "Modelfile", modelfile(prompter, GGUF_FILE))
    return ollama.install(out / "Modelfile", name, prompter, gguf_type, checks)


def _refuse_unwritable_gguf(base: Base, base_name: str, gguf_type: GgufType, asked_by: str) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(base.location, **base.options)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: the tokenizer of {base_name} did not load: {error}") from None
    refuse_unwritable(base.config, tokenizer, gguf_type, asked_by)
