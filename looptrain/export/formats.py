"""Make one export of a finished run: write it, check it, and only then give it its name."""

from pathlib import Path

import torch
from transformers import AutoTokenizer

from looptrain.config.schema import Config, ExportFormat, GgufType
from looptrain.errors import InputError, LooptrainError
from looptrain.export import ollama
from looptrain.export.check import Checks, make_checks
from looptrain.export.destination import RECORD, refuse_unreplaceable
from looptrain.export.gguf.llama_cpp import check_gguf
from looptrain.export.gguf.support import refuse_unwritable
from looptrain.export.gguf.tokenizer import Spelling
from looptrain.export.gguf.write import write_gguf
from looptrain.export.merge import check_merged, merge, save_merged, widen_if_overflowing
from looptrain.export.modelfile import SpelledPrompter, modelfile
from looptrain.inference.result import Result, load_result
from looptrain.model.base import Base, find_base
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import atomic_folder, entries_of, read_json, write_json, write_text
from looptrain.terminal import say

WEIGHTS = "model.gguf"


def refuse_unexportable(config: Config, base: Base) -> None:
    """Say before training what could not be exported after it."""
    run = Path(config.train.output_dir)
    for format in config.export.formats:
        refuse_unreplaceable(run / format, config)
    if {"gguf", "ollama"} & set(config.export.formats):
        _refuse_gguf(config, base, config.export.gguf_type, "export.formats")
    if "ollama" in config.export.formats:
        ollama.model_name(config, run)


def export_run(
    folder: RunFolder,
    format: ExportFormat,
    out: Path | None = None,
    *,
    gguf_type: GgufType | None = None,
    ollama_name: str | None = None,
) -> Path:
    out = out or folder.path / format
    config = folder.read_config()
    gguf_type = gguf_type or config.export.gguf_type
    refuse_unreplaceable(out, config)
    if format != "merged":
        whole = (
            {} if config.lora or not folder.final.is_dir() else {"name": str(folder.final), "revision": None}
        )
        _refuse_gguf(
            config, find_base(config.model.model_copy(update=whole)), gguf_type, f"--format {format}"
        )
    name = ollama.model_name(config, folder.path, ollama_name) if format == "ollama" else None

    say(f"Exporting {folder.path} as {format}.")
    # Where the CPU holds the model, a full fine-tune's float32 weights are rounded only once.
    result = load_result(folder, precision=None if config.lora or torch.cuda.is_available() else "fp32")
    checks = make_checks(result.model, read_json(folder.prompts), config.model.quantization)
    installed = False
    try:
        with atomic_folder(out.resolve()) as draft:
            if format == "merged":
                _write_merged(result, folder.final, draft, checks)
            else:
                spelling = _write_gguf(result, folder.final, draft / WEIGHTS, gguf_type, checks)
            if name:
                prompter = SpelledPrompter(result, spelling, [probe.prompt for probe in checks.probes])
                write_text(draft / "Modelfile", modelfile(prompter, WEIGHTS))
                installed = ollama.install(draft / "Modelfile", name, prompter, gguf_type, checks)
            files = [path.name for path in entries_of(draft)]
            write_json(draft / RECORD, {"format": format, "files": files, "checks": checks.record})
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
    model.to("meta")  # makes room for the copy that is checked
    check_merged(out, checks, result.config.model.trust_remote_code)


def _write_gguf(result: Result, final: Path, file: Path, gguf_type: GgufType, checks: Checks) -> Spelling:
    model = merge(result.model, final)
    write_gguf(model, result.tokenizer, final, [probe.prompt for probe in checks.probes], gguf_type, file)
    model.to("meta")
    spelling = Spelling.of_file(file, result.tokenizer)
    check_gguf(file, spelling, gguf_type, checks)
    return spelling


def _refuse_gguf(config: Config, base: Base, gguf_type: GgufType, key: str) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(base.location, **base.options)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: the tokenizer of {config.model.name} did not load: {error}") from None
    refuse_unwritable(base.config, tokenizer, gguf_type, key)
