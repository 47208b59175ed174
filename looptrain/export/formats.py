"""Export a finished run in one format: merged, gguf or ollama.

An export is written to a temporary folder, and is moved into place only after it has passed its checks.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from looptrain.config.load import with_settings
from looptrain.config.schema import Config, ExportFormat, GgufType
from looptrain.data.prompting import PROMPTING_FILE, SCHEMA_FILE
from looptrain.data.render.processor import Settings
from looptrain.data.render.tokenizer import load_tokenizer
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import Checks
from looptrain.export.converters import GgufExport
from looptrain.export.gguf.llama_cpp import server_options
from looptrain.export.merge import write_merged
from looptrain.export.ollama.check import OllamaModel
from looptrain.export.ollama.install import install, model_name, refuse_taken_name, server_url
from looptrain.export.ollama.modelfile import MODELFILE, write_modelfile
from looptrain.model.base import Base, find_base
from looptrain.runs.base_identity import trained_base
from looptrain.runs.card import CARD_FILE, write_export_card
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import owner_of, protected_files
from looptrain.runs.result import final_as_model, read_format
from looptrain.runs.serving import Server, llama_server, served_name, vllm
from looptrain.runs.stored import StoredRun
from looptrain.runtime.torch_settings import tune_cpu
from looptrain.storage.files import atomic_folder, entries_of, read_json, sha256, write_json
from looptrain.storage.outputs import Output, PathRefused
from looptrain.terminal import quoted, say

RECORD_FILE = "looptrain-export.json"  # marks a folder as an export, and lists its files and checks
_GGUF_FILE = "model.gguf"
_AROUND = "the run around this folder"  # the stored owner of an export inside its run's folder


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
                    gguf.write(merged, trained.prompting, draft / _GGUF_FILE, checks)
                    shutil.rmtree(merged)
                installed = None
                if format == "ollama":
                    prompter = write_modelfile(draft / _GGUF_FILE, trained, run.final, checks.prompts)
                    installed = install(draft / MODELFILE, name, run, prompter, gguf.gguf_type, checks)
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
        return llama_server(folder / _GGUF_FILE, name, server_options(folder / _GGUF_FILE, checks.processor))
    command = f"ollama create {name} --file {quoted(folder / MODELFILE)}"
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
            gguf.refuse_impossible("export.formats", with_trial=True)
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


@dataclass(frozen=True)
class ExportFolder(Output):
    """The folder that an export is written to. Its record is inside it, so that it can be moved."""

    @classmethod
    def of(cls, run: RunFolder, config: Config, path: Path, overwrite: bool = False) -> "ExportFolder":
        is_inside = path.resolve().is_relative_to(run.path.resolve()) or path.parent == run.path
        owner = _AROUND if is_inside else owner_of("export", [run])
        return cls(path, owner, protected_files(path, {run: config}), overwrite)

    def refuse_taken(self) -> None:
        existing = next(path for path in (self.path.resolve(), *self.path.resolve().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise PathRefused(f"Cannot write to {self.path}: {existing} is not a writable folder")
        super().refuse_taken()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with atomic_folder(self.path.resolve()) as draft:
            yield draft
            self.refuse_taken()

    def write_record(self, draft: Path, format: str, checks: list[str]) -> None:
        hashes = {path.name: _hash_of(path) for path in entries_of(draft)}
        record = {"format": format, "files": list(hashes), "checks": checks}
        write_json(draft / RECORD_FILE, record | {"owner": self.owner, "sha256": hashes})

    def _obstacle(self) -> str | None:
        try:
            record: dict[str, Any] = read_json(self.path / RECORD_FILE)
            exported = {RECORD_FILE, *record["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            record, exported = {}, set()
        present = {path.name for path in entries_of(self.path)}
        if others := sorted(present - exported):  # the whole folder is replaced, so no flag allows this
            raise PathRefused(
                f"{self.path} holds {others[0]}, which no export wrote", "--out", ", or move it"
            )
        if not present or self.overwrite:
            return None
        # Earlier releases recorded neither an owner nor hashes.
        if record.get("owner", _AROUND) != self.owner:
            return "is not known to be an export of this run"
        for name, digest in record.get("sha256", {}).items():
            if name in present and _hash_of(self.path / name) != digest:
                return f"its {name} has changed since it was exported"
        return None


def _hash_of(path: Path) -> str:
    return sha256(path) if path.is_file() else " ".join(map(_hash_of, entries_of(path)))
