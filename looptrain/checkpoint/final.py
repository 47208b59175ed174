"""`final/`: the run's result, in the form that stock PEFT or Transformers loads."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn

from looptrain.checkpoint.load import checkpoint_path, open_or_set_aside
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError, LooptrainError
from looptrain.inference.result import PROMPTING_FILE
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.sharding import full_tensor
from looptrain.storage.files import (
    atomic_folder,
    entries_of,
    is_upload_marker,
    remedy_for,
    set_aside,
    sha256,
    write_json,
)
from looptrain.terminal import say, warn


def load_best_weights(
    model: nn.Module, best_step: int | None, last_step: int, checkpoints: Path, processes: Processes
) -> int:
    """Load the best checkpoint, if it is intact. Returns the step that the weights are from. A collective."""
    if best_step is None or best_step == last_step:
        return last_step
    consequence = f"It had the best held-out loss. The weights of step {last_step} are the result instead"
    best = open_or_set_aside(checkpoint_path(checkpoints, best_step), consequence, processes)
    if best is None:
        return last_step
    say(f"Step {best_step} had the best held-out loss, so its weights are the result.")
    if processes.is_sharded or processes.is_main:
        best.load(model)
    return best_step


def write_final(
    target: Path,
    model: Any,
    data: PreparedData,
    has_added_tokens: bool,
    add_card: Callable[[Path], None],
    processes: Processes,
) -> dict[str, str]:
    """Save the model, tokenizer and model card. Returns the files' hashes on rank 0. A collective."""
    # No base model has the embeddings of added tokens, so an adapter must include them.
    is_adapter = isinstance(model, PeftModel)
    options: dict[str, Any] = {"save_embedding_layers": has_added_tokens} if is_adapter else {}
    if processes.is_sharded:
        options["state_dict"] = _gather_weights(model, has_added_tokens, processes.is_main)
    if not processes.is_main:
        return {}
    try:
        with atomic_folder(target) as draft:
            model.save_pretrained(draft, **options)
            model.generation_config.save_pretrained(draft)
            data.tokenizer.save_pretrained(draft)
            write_json(draft / PROMPTING_FILE, asdict(data.prompting))
            add_card(draft)
            # The model card has no hash, since people edit it.
            hashed = [file for file in entries_of(draft) if file.is_file() and file.name != "README.md"]
            return {file.name: sha256(file) for file in hashed}
    except (OSError, SafetensorError) as error:
        raise LooptrainError(
            f"Could not write {target}: {error}. {remedy_for(error)}, and run the same command again."
        ) from None


def final_is_intact(folder: RunFolder) -> bool:
    """Whether final/ has every file that was written, unchanged."""
    hashes = _recorded_hashes(folder)
    # The summary of a run that an earlier release made on SageMaker can list upload markers.
    files = {folder.final / name: digest for name, digest in hashes.items() if not is_upload_marker(name)}
    return bool(files) and all(file.is_file() and sha256(file) == digest for file, digest in files.items())


def set_damaged_final_aside(folder: RunFolder, has_checkpoint: bool) -> bool:
    """Rename a damaged final/, so that it is written again. Returns whether one was damaged or missing."""
    if final_is_intact(folder):
        return False
    if folder.final.exists() and not has_checkpoint:
        raise InputError(
            f"{folder.final} may have been changed, and no checkpoint is left to make it again. It is "
            "untouched. To train from the beginning, move it away or choose another train.output_dir."
        )
    if not _recorded_hashes(folder):
        return False
    kept = f" It is set aside as {set_aside(folder.final).name}." if folder.final.exists() else ""
    warn(f"{folder.final} is missing or damaged, and is made again.{kept}")
    return True


def _recorded_hashes(folder: RunFolder) -> dict[str, str]:
    summary = folder.summary.read()
    return (summary.final_files if summary else None) or {}


def _gather_weights(model: Any, with_embeddings: bool, is_main: bool) -> dict[str, Tensor]:
    """Gather the weights to save, one at a time, into rank 0's host memory. Tied weights stay one tensor."""
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()] if with_embeddings else []
    frozen_but_saved = {id(weight) for module in embeddings for weight in module.parameters()}
    copies: dict[int, Tensor] = {}
    by_name = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(model, PeftModel) or tensor.requires_grad or id(tensor) in frozen_but_saved:
            if id(tensor) not in copies:
                gathered = full_tensor(tensor.detach())
                copies[id(tensor)] = gathered.cpu() if is_main else gathered.new_empty(0)
            by_name[name] = copies[id(tensor)]
    return by_name
