"""Export a finished run in one format: merged, gguf or ollama.

An export is written to a temporary folder, and is moved into place only after it has passed its checks.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import assert_never

from looptrain.config.schema import Config, ExportFormat, GgufType
from looptrain.data.render.tokenizer import load_tokenizer
from looptrain.errors import InputError, LooptrainError
from looptrain.export.destination import ExportFolder
from looptrain.export.merge import plan_merge, write_merged
from looptrain.export.ollama.install import model_name, record_model, refuse_taken_name
from looptrain.export.reference import make_checks, trained_dtype
from looptrain.export.served.formats import export_gguf, export_ollama, refuse_unservable
from looptrain.model.base import Base, find_base
from looptrain.model.stored.model import StoredModel
from looptrain.runs.base_identity import trained_base
from looptrain.runs.folder import RunFolder
from looptrain.runs.result import final_as_model, read_format
from looptrain.runs.stored import StoredRun
from looptrain.runtime.torch_settings import tune_cpu
from looptrain.terminal import quoted, say

_GGUF_FORMATS = {"gguf", "ollama"}


def formats_to_make(config: Config, run: RunFolder) -> Sequence[ExportFormat]:
    """Those of `export.formats` that `train` has yet to write. A finished run keeps the exports it has."""
    summary = run.summary_file.read()
    is_finished = summary and summary.status == "finished" and run.final.exists()
    return [format for format in config.export.formats if not (is_finished and (run.path / format).exists())]


def refuse_unexportable(config: Config, base: Base) -> None:
    """Refuse, before training, an entry of `export.formats` that could not be written after it."""
    run = RunFolder(Path(config.train.output_dir).expanduser())
    for format in formats_to_make(config, run):
        out = run.path / format
        try:
            ExportFolder.of(run, config, out).refuse_taken()
        except InputError as error:  # its remedies are flags of `export`
            cause = str(error).partition(". Name ")[0].removeprefix("--out ")
            raise InputError(f"export.formats: {cause}. Move it away, or take {format} out.") from None
        if format in _GGUF_FORMATS:
            # With the template that will be trained. A miniature of the base has no room for added tokens.
            tokenizer = load_tokenizer(config.model.model_copy(update={"added_tokens": []}), base.location)
            refuse_unservable(base, tokenizer, format, config.export.gguf_type, before_training=True)
        if format == "ollama":
            name = model_name(config.export.ollama_name, run.path, config.model.name)
            refuse_taken_name(name, run, out, "Set another as export.ollama_name")


def export_run(
    folder: StoredRun,
    format: ExportFormat,
    out: Path | None = None,
    *,
    gguf_type: GgufType | None = None,
    ollama_name: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write and check one export, and return its folder. An option left out comes from the run's config."""
    out = out or folder.path / (format + folder.suffix)
    config = folder.config
    gguf_type = gguf_type or config.export.gguf_type
    destination = ExportFolder.of(folder, config, out, overwrite)
    with destination.claimed():
        _export(folder, config, format, destination, gguf_type, ollama_name)
    return out


def _export(
    folder: StoredRun,
    config: Config,
    format: ExportFormat,
    destination: ExportFolder,
    gguf_type: GgufType,
    ollama_name: str | None,
) -> None:
    out = destination.path
    edited = _refuse_changed_model(folder)
    trained = read_format(folder)
    # A full fine-tune needs no base.
    settings = config.model if config.lora else final_as_model(config.model, folder.final)
    base = trained_base(folder) if config.lora else find_base(settings)
    if format in _GGUF_FORMATS:
        refuse_unservable(base, trained.tokenizer, format, gguf_type, before_training=False)
    name = None
    if format == "ollama":
        configured = None if folder.suffix else config.export.ollama_name
        name = model_name(
            ollama_name or configured, Path(f"{folder.path.resolve()}{folder.suffix}"), config.model.name
        )
        if not destination.overwrite:
            refuse_taken_name(name, folder, out, "Choose another with --name, or add --overwrite")

    say(f"Exporting {folder.name} as {format}.")
    tune_cpu(returns_memory=True)
    summary = folder.summary
    stored = StoredModel(base, settings, trained_dtype(summary), summary.packs_experts)
    merge = plan_merge(stored, trained, folder.final)
    checks = make_checks(folder, trained, merge)
    if edited:
        checks.skipped(f"what was edited after training, in {folder.final}: {', '.join(edited)}")
    installed = False
    try:
        with destination.writing() as draft:
            merged = draft if format == "merged" else draft / "merged"
            write_merged(merge, trained, folder.final, merged, checks)
            match format:
                case "merged":
                    pass
                case "gguf":
                    export_gguf(merged, trained, draft, gguf_type, checks)
                case "ollama":
                    assert name
                    installed = export_ollama(merged, trained, draft, gguf_type, name, checks)
                    if installed:
                        record_model(name, folder)
                case _:
                    assert_never(format)
            if merged != draft:
                shutil.rmtree(merged)
            destination.write_record(draft, format, checks.record)
    except OSError as error:
        raise LooptrainError(f"The export to {out} stopped, and nothing of it was kept: {error}") from None
    say(f"Wrote {out}.")
    if name:
        create = "" if installed else f"ollama create {name} --file {quoted(out / 'Modelfile')} && "
        say(f"Next: {create}ollama run {name}")


def _refuse_changed_model(folder: StoredRun) -> list[str]:
    """Refuse a final/ with other weights or tokens than were trained. Returns its other edited files."""
    changed = folder.changed_in_final() if folder.final.exists() else []
    if essential := [name for name in changed if name.endswith(".safetensors") or name == "tokenizer.json"]:
        raise InputError(
            f"{folder.final / essential[0]} is gone, or is not what training wrote. Put it back, or run the "
            "training command again, which makes final/ anew from the last checkpoint. Nothing was exported."
        )
    return changed
