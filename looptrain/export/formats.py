"""Export a finished run in one format: merged, gguf or ollama.

An export is written to a temporary folder, and is moved into place only after it has passed its checks.
"""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from looptrain.config.load import with_settings
from looptrain.config.schema import Config, ExportFormat, GgufType
from looptrain.data.prompting import PROMPTING_FILE, SCHEMA_FILE
from looptrain.data.render.processor import Settings
from looptrain.data.render.tokenizer import load_tokenizer
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.converters import GgufExport
from looptrain.export.destination import ExportFolder
from looptrain.export.gguf import mmproj
from looptrain.export.merge import write_merged
from looptrain.export.ollama.check import OllamaModel
from looptrain.export.ollama.install import install, model_name, refuse_taken_name, server_url
from looptrain.export.ollama.modelfile import write_modelfile
from looptrain.export.trial import try_converter
from looptrain.model.base import Base, find_base
from looptrain.runs.base_identity import trained_base
from looptrain.runs.card import CARD_FILE, write_export_card
from looptrain.runs.folder import RunFolder
from looptrain.runs.result import final_as_model, read_format
from looptrain.runs.serving import Server, llama_server, served_name, vllm
from looptrain.runs.stored import StoredRun
from looptrain.runtime.torch_settings import tune_cpu
from looptrain.storage.files import write_json
from looptrain.storage.outputs import PathRefused
from looptrain.terminal import quoted, say


def export_run(
    run: StoredRun,
    format: ExportFormat,
    out: Path | None = None,
    *,
    gguf_type: GgufType | None = None,
    ollama_name: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write and check one export, and return its folder. An option left out comes from the run's config."""
    config, out = run.config, out or run.path / (format + run.suffix)
    destination = ExportFolder.of(run, config, out, overwrite)
    with destination.claimed():
        # First, all that can refuse the export.
        edited = _edited_files(run)
        trained = read_format(run)
        base = trained_base(run) if config.lora else find_base(final_as_model(config.model, run.final))
        gguf_type, image_settings = gguf_type or config.export.gguf_type, trained.prompting.image_settings
        gguf = GgufExport(base, config.model, trained.tokenizer, format, gguf_type, image_settings)
        if format != "merged":
            gguf.refuse_impossible(f"--format {format}")
        name = served_name(run.path.resolve().name + run.suffix)
        if format == "ollama":
            wanted = ollama_name or (None if run.suffix else config.export.ollama_name)
            name = model_name(wanted, name, config.model.name)
            if not overwrite:
                refuse_taken_name(name, run, out, "Choose another with --name, or add --overwrite")

        say(f"Exporting {run.name} as {format}.")
        tune_cpu(returns_memory=True)
        try:
            with destination.writing() as draft:
                merged = draft if format == "merged" else draft / "merged"
                checks = write_merged(run, base, trained.tokenizer, merged)
                if edited:
                    checks.skipped(f"what was edited after training, in {run.final}: {', '.join(edited)}")
                if format != "merged":
                    file = gguf.write(merged, trained.prompting, draft / "model.gguf", checks)
                    shutil.rmtree(merged)
                installed = None
                if format == "ollama":
                    prompter = write_modelfile(draft / "Modelfile", file, trained, run.final, checks.prompts)
                    installed = install(draft / "Modelfile", name, run, prompter, gguf.gguf_type, checks)
                write_json(draft / PROMPTING_FILE, asdict(trained.prompting))
                if (run.final / SCHEMA_FILE).exists():
                    shutil.copyfile(run.final / SCHEMA_FILE, draft / SCHEMA_FILE)
                server = partial(_server, format, name, config, checks, installed)
                write_export_card(draft, format, server(Path()), config, run.preflight)
                destination.write_record(draft, format, checks.record)
        except OSError as error:
            raise LooptrainError(f"The export to {out} stopped, and nothing was kept: {error}") from None
    say(f"Wrote {out}. Its {CARD_FILE} has a call with OpenAI's client.")
    if installed:
        say(f"Ollama serves it at {installed.url}/v1. Next: ollama run {name}")
    else:
        say(f"To serve it at {server(out).url}/v1: {server(out).command}")
    return out


def _server(
    format: ExportFormat,
    name: str,
    config: Config,
    checks: Checks,
    installed: OllamaModel | None,
    folder: Path,
) -> Server:
    """How the export in `folder` is served."""
    if format == "merged":
        return vllm(folder, name, config)
    if format == "gguf":
        file = folder / "model.gguf"
        return llama_server(
            file, name, mmproj.server_options(file, checks.processor) if checks.processor else []
        )
    command = f"ollama create {name} --file {quoted(folder / 'Modelfile')}"
    return Server("ollama", command, server_url(), name, bool(installed and installed.think is False))


def formats_to_make(config: Config, folder: RunFolder) -> Sequence[ExportFormat]:
    """Those of `export.formats` that `train` has yet to write. A finished run keeps the exports it has."""
    run = StoredRun.at(folder.path)
    is_finished = run and run.summary.status == "finished" and run.final.exists()
    return [each for each in config.export.formats if not (is_finished and (folder.path / each).exists())]


def refuse_unexportable(config: Config, base: Base, image_settings: Settings | None = None) -> None:
    """Refuse, before training, an entry of `export.formats` that could not be written after it."""
    folder = RunFolder(Path(config.train.output_dir).expanduser())
    for format in formats_to_make(config, folder):
        out = folder.path / format
        try:
            ExportFolder.of(folder, config, out).refuse_taken()
        except PathRefused as error:
            raise InputError(f"export.formats: {error.problem}. Move it, or take {format} out.") from None
        if format != "merged":
            # With the template that will be trained, but no added tokens: the miniature has no rows for them.
            settings = with_settings(config, {"model.added_tokens": []}).model
            tokenizer = load_tokenizer(settings, base.location)
            gguf = GgufExport(base, settings, tokenizer, format, config.export.gguf_type, image_settings)
            gguf.refuse_impossible("export.formats", try_converter)
        if format == "ollama":
            name = model_name(config.export.ollama_name, folder.path.resolve().name, config.model.name)
            refuse_taken_name(name, folder, out, "Set another as export.ollama_name")


def _edited_files(run: StoredRun) -> list[str]:
    """The files of final/ that were edited after training. Other weights or tokens are refused."""
    changed = run.changed_in_final() if run.final.exists() else []
    if essential := [name for name in changed if name.endswith(".safetensors") or name == "tokenizer.json"]:
        raise InputError(
            f"{run.final / essential[0]} is gone, or is not what training wrote. Put it back, or run the "
            "training command again, which rebuilds final/ from the last checkpoint. Nothing was exported."
        )
    return changed
