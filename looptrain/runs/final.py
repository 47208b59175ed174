"""`final/`: the run's result, in the form that stock PEFT or Transformers loads."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn

from looptrain.config.schema import ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.data.prompting import PROMPTING_FILE, SCHEMA_FILE, Prompting, Task
from looptrain.errors import InputError, LooptrainError
from looptrain.model.base import Base
from looptrain.model.stored.lazy import loaded
from looptrain.model.stored.model import StoredModel
from looptrain.model.stored.write import save_processor, save_tokenizer, write_model
from looptrain.runs.checkpoints.load import checkpoint_path, open_or_set_aside
from looptrain.runs.checkpoints.shards import lazy_weights
from looptrain.runs.folder import RunFolder
from looptrain.runs.stored import StoredRun
from looptrain.runtime.processes import Processes
from looptrain.storage.files import (
    atomic_folder,
    entries_of,
    remedy_for,
    set_aside,
    sha256,
    write_json,
)
from looptrain.terminal import say, warn


def load_best_weights(
    model: nn.Module, best_step: int | None, last_step: int, checkpoints: Path, processes: Processes
) -> int:
    """Load the best checkpoint if it is intact, and return the weights' step. Call it on every rank."""
    if best_step is None or best_step == last_step:
        return last_step
    consequence = f"It did best on the held-out rows. The weights of step {last_step} are the result instead"
    best = open_or_set_aside(checkpoint_path(checkpoints, best_step), consequence, processes)
    if best is None:
        return last_step
    say(f"Step {best_step} did best on the held-out rows, so its weights are the result.")
    if processes.is_sharded or processes.is_main:
        best.load(model)
    return best_step


def write_final(
    target: Path,
    model: Any,
    base: Base,
    settings: ModelConfig,
    data: PreparedData,
    task: Task,
    add_card: Callable[[Path], None],
    shard_files: list[Path] | None,
) -> dict[str, str]:
    """Save the model, tokenizer and card, and return their hashes.

    A sharded model is never gathered. Its weights are read from `shard_files`, one at a time.
    """
    weights = lazy_weights(shard_files, model) if shard_files else None
    try:
        with atomic_folder(target) as draft:
            write_result(draft, model, weights, base, settings, data.tokenizer, data.prompting, task)
            add_card(draft)
            # The model card has no hash, since people edit it.
            hashed = [file for file in entries_of(draft) if file.is_file() and file.name != "README.md"]
            return {file.name: sha256(file) for file in hashed}
    except (OSError, SafetensorError) as error:
        raise LooptrainError(
            f"Could not write {target}: {error}. {remedy_for(error)}, and run the same command again."
        ) from None


def write_result(
    out: Path,
    model: Any,
    weights: dict[str, Tensor] | None,
    base: Base,
    settings: ModelConfig,
    tokenizer: Any,
    prompting: Prompting,
    task: Task,
) -> None:
    """The files that load the model and prompt it. `weights` replace the model's own."""
    if isinstance(model, PeftModel):
        # An adapter that was continued would still name the base as its first run found it.
        model.active_peft_config.base_model_name_or_path = base.location
        model.active_peft_config.revision = base.commit
        for name, value in vars(model.active_peft_config).items():
            if isinstance(value, set):  # its order, and so the file's hash, would differ between processes
                setattr(model.active_peft_config, name, sorted(value))
        weights = weights and {name: loaded(weight) for name, weight in weights.items()}
        # No base model has the embeddings of added tokens, so an adapter must include them.
        model.save_pretrained(out, state_dict=weights, save_embedding_layers=bool(settings.added_tokens))
    else:
        weights = weights or model.state_dict(keep_vars=True)
        write_model(StoredModel(base, settings), weights, model.config, torch.float32, out)
    model.generation_config.save_pretrained(out)
    save_tokenizer(tokenizer, out)
    save_processor(base, prompting.image_settings, out)
    write_json(out / PROMPTING_FILE, asdict(prompting))
    if task.schema:
        write_json(out / SCHEMA_FILE, task.schema)


def final_is_intact(run: StoredRun) -> bool:
    """Whether final/ has every file that was written, unchanged."""
    return bool(run.summary.final_files) and not run.changed_in_final()


def set_damaged_final_aside(folder: RunFolder, has_checkpoint: bool) -> None:
    """Rename a damaged final/ and forget its hashes, so that it is written again."""
    run = StoredRun.at(folder.path)
    if run and final_is_intact(run):
        return
    if folder.final.exists() and not has_checkpoint:
        raise InputError(
            f"{folder.final} may have been changed, and no checkpoint is left to make it again. It is "
            "untouched. To train from the beginning, move it away or choose another train.output_dir."
        )
    if run and run.summary.final_files:
        kept = f" It is set aside as {set_aside(folder.final).name}." if folder.final.exists() else ""
        warn(f"{folder.final} is missing or damaged, and is made again.{kept}")
        folder.summary_file.forget_final()
