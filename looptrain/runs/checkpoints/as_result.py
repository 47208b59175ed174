"""Any checkpoint as a result: it is written as final/ would be, in a temporary folder."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from looptrain.config.schema import Config, LoraConfig
from looptrain.data.prompting import Prompting
from looptrain.errors import InputError
from looptrain.model.architecture import is_multimodal
from looptrain.model.base import Base
from looptrain.model.load import grow_vocabulary, load_model, set_stop_tokens
from looptrain.model.lora import add_adapter
from looptrain.model.lora_targets import as_in_checkpoint
from looptrain.model.stored.adapter import grow_streamed
from looptrain.model.stored.model import StoredModel
from looptrain.runs.base_identity import trained_base
from looptrain.runs.card import write_card
from looptrain.runs.checkpoints.load import Checkpoint, has_expert_adapters, require_checkpoint
from looptrain.runs.checkpoints.shards import lazy_weights
from looptrain.runs.final import write_result
from looptrain.runs.result import prepare_as_begun, read_format
from looptrain.runs.stored import StoredRun, is_checkpoint
from looptrain.runs.summary import Summary
from looptrain.runs.trusted_code import require_trusted, trust
from looptrain.runtime.sharding import train_in_fp32
from looptrain.storage.files import atomic_folder
from looptrain.storage.locks import SharedScratch
from looptrain.terminal import say


@dataclass(frozen=True)
class CheckpointRun(StoredRun):
    """A run whose result is one of its checkpoints. Its temporary folder is deleted with this object."""

    step: int
    scratch: SharedScratch

    @property
    def name(self) -> str:
        return f"{self.path} at step {self.step}"

    @property
    def suffix(self) -> str:
        return f"-step-{self.step}"

    @property
    def final(self) -> Path:  # type: ignore[override]
        return self.scratch.path / "final"

    @property
    def predictions(self) -> Path:  # type: ignore[override]
        return self.scratch.path / super().predictions.name  # the run's predictions are from another step

    def changed_in_final(self) -> list[str]:
        return []

    @property
    def summary(self) -> Summary:
        return super().summary.model_copy(update={"final_step": self.step})


def open_result(path: str | os.PathLike[str], trust_code: bool = False) -> StoredRun:
    """The run at `path`, which may also name its final/ or one of its checkpoints."""
    path = Path(path).expanduser()
    if trust_code:
        trust(StoredRun.existing(path))
    if not is_checkpoint(path):
        return StoredRun.existing(path)
    checkpoint = require_checkpoint(path, "Name another step, or the run's folder.")
    run = StoredRun.existing(path)
    require_trusted(run, "model")
    name = hashlib.sha256(repr([run.path.resolve(), checkpoint.hashes]).encode()).hexdigest()[:16]
    folder = CheckpointRun(run.path, checkpoint.state.step, SharedScratch(name))
    say(f"Reading the checkpoint of step {folder.step}.")
    try:
        with folder.scratch.exclusively():
            if not folder.final.exists():
                _write(folder, run, checkpoint)
    except FileNotFoundError:
        if path.exists():
            raise
        raise InputError(f"Its run deleted {path} while it was being read. Name a newer step.") from None
    return folder


def _write(folder: CheckpointRun, run: StoredRun, checkpoint: Checkpoint) -> None:
    config = run.config
    base = trained_base(run)
    tokenizer, prompting = _trained_format(run, config, base, checkpoint)
    if config.lora:
        # The adapter that was continued gives only the shapes, which final/ has too, and it may be gone.
        own = {"adapter": str(run.final)} if config.lora.adapter and run.final.is_dir() else {}
        model, weights = (
            _adapter(checkpoint, config, config.lora.model_copy(update=own), base, tokenizer),
            None,
        )
    else:
        model, weights = _whole_model(checkpoint, config, base, tokenizer)
    set_stop_tokens(
        model.get_base_model() if config.lora else model, prompting.stop_token_ids, tokenizer.pad_token_id
    )
    summary = folder.summary.model_copy(update=dict(checkpoint.state.progress()))
    with atomic_folder(folder.final) as draft:
        write_result(draft, model, weights, base, config.model, tokenizer, prompting, run.task)
        write_card(draft, config, summary, run.preflight, is_multimodal(base.config))


def _trained_format(
    run: StoredRun, config: Config, base: Base, checkpoint: Checkpoint
) -> tuple[Any, Prompting]:
    """The tokenizer and prompt format: from final/, or from the data if the run has not finished."""
    if run.final.is_dir():
        trained = read_format(run)
        return trained.tokenizer, trained.prompting
    require_trusted(run, "data.transform")
    try:
        data = prepare_as_begun(config, base, checkpoint.signature)
    except InputError as error:
        raise InputError(
            f"{run.path} has not finished, so its data is needed for its prompts. {error}"
        ) from None
    return data.tokenizer, data.prompting


def _adapter(checkpoint: Checkpoint, config: Config, lora: LoraConfig, base: Base, tokenizer: Any) -> Any:
    """Load the adapter on a memory-mapped base. Only the adapter is saved, so nothing is quantized."""
    settings = config.model.model_copy(update={"quantization": "none"})
    model = load_model(
        base, settings, "eager", None, torch.device("cpu"), with_towers=config.images.train_tower
    )
    if settings.added_tokens:
        grow_vocabulary(model, len(tokenizer))
    lora, as_first_release = as_in_checkpoint(lora, has_expert_adapters(checkpoint.path))
    rows = checkpoint.signature.token_rows or tokenizer.convert_tokens_to_ids(settings.added_tokens)
    adapted = add_adapter(model, lora, rows, as_first_release)
    train_in_fp32(adapted)
    checkpoint.load(adapted)
    return adapted


def _whole_model(
    checkpoint: Checkpoint, config: Config, base: Base, tokenizer: Any
) -> tuple[Any, dict[str, Any]]:
    """A model that is never in memory at once: each weight is joined from the shards as it is written."""
    stored = StoredModel(base, config.model)
    model = stored.streamed(torch.float32, config.images.train_tower)
    if config.model.added_tokens:
        grow_streamed(model, len(tokenizer))
    if (stored.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(stored.folder)
    return model, lazy_weights(checkpoint.shard_files, model)
