"""Write `final/`: what stock PEFT or Transformers loads."""

from dataclasses import asdict
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from looptrain.checkpoint.load import open_or_set_aside
from looptrain.errors import InputError, LooptrainError
from looptrain.export.card import write_card
from looptrain.inference.result import PROMPTING_FILE
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.sharding import full_tensor
from looptrain.storage.files import (
    atomic_folder,
    entries_of,
    is_upload_marker,
    read_json,
    remedy_for,
    set_aside,
    sha256,
    write_json,
)
from looptrain.terminal import say, warn
from looptrain.training.run import Run


def write_final(run: Run) -> None:
    """A collective. The last step's weights, or the best step's where `patience` is set."""
    state, model, folder = run.state, run.policy.model, run.folder
    run.processes.barrier()  # for rank 0's last checkpoint
    step = _load_best(run, state.best_step) if run.config.eval.patience else state.step
    # Rows for new tokens exist in no base model, so an adapter has to bring its embeddings along.
    with_embeddings = bool(run.config.model.added_tokens)
    options: dict[str, Any] = {"save_embedding_layers": with_embeddings} if run.config.lora else {}
    if run.checkpoints.sharded:
        options["state_dict"] = _gathered(run, with_embeddings)
    if not run.processes.is_main:
        return
    run.summarize("running", final_step=step)
    try:
        with atomic_folder(folder.final) as draft:
            model.save_pretrained(draft, **options)
            model.generation_config.save_pretrained(draft)
            run.data.tokenizer.save_pretrained(draft)
            write_json(draft / PROMPTING_FILE, asdict(run.data.prompting))
            summary = folder.read_summary() | {"status": "finished"}
            write_card(draft, run.config, summary, read_json(folder.preflight))
            # The card is left out, since people edit it.
            hashes = {
                file.name: sha256(file)
                for file in entries_of(draft)
                if file.is_file() and file.name != "README.md"
            }
        folder.update_summary(final_files=hashes)
    except (OSError, SafetensorError) as error:
        raise LooptrainError(
            f"Could not write {folder.final}: {error}. {remedy_for(error)}, and run the same command again."
        ) from None


def _load_best(run: Run, step: int | None) -> int:
    """Returns the step whose weights the model then has."""
    if step is None or step == run.state.step:
        return run.state.step
    otherwise = f"It had the best held-out loss. The weights of step {run.state.step} are the result instead"
    best = open_or_set_aside(run.checkpoints.path(step), otherwise, run.processes, run.checkpoints.sharded)
    if best is None:
        return run.state.step
    say(f"Step {step} had the best held-out loss, so its weights are the result.")
    run.updating = True
    if run.checkpoints.sharded or run.processes.is_main:
        best.load(run.policy.model)
    return step


def final_is_intact(folder: RunFolder) -> bool:
    hashes = folder.read_summary().get("final_files") or {}
    # Older runs' summaries can list upload markers.
    files = {folder.final / name: digest for name, digest in hashes.items() if not is_upload_marker(name)}
    return bool(files) and all(file.is_file() and sha256(file) == digest for file, digest in files.items())


def set_damaged_final_aside(folder: RunFolder, has_checkpoint: bool) -> None:
    if final_is_intact(folder):
        return
    if folder.final.exists() and not has_checkpoint:
        raise InputError(
            f"{folder.final} is not known to be as it was written, and no checkpoint is left to make it "
            "again. It is untouched. To train from the beginning, move it away or choose another "
            "train.output_dir."
        )
    if folder.read_summary().get("final_files"):
        kept = f" It is set aside as {set_aside(folder.final).name}." if folder.final.exists() else ""
        warn(f"{folder.final} is missing or damaged, and is made again.{kept}")
        folder.update_summary(final_files=None)


def _gathered(run: Run, with_embeddings: bool) -> dict[str, Tensor]:
    """One tensor at a time, and kept by rank 0 alone. Tied weights stay one tensor."""
    model = run.policy.model
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()] if with_embeddings else []
    frozen_but_saved = {id(weight) for module in embeddings for weight in module.parameters()}
    copies: dict[int, Tensor] = {}
    names = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if run.config.lora is None or tensor.requires_grad or id(tensor) in frozen_but_saved:
            if id(tensor) not in copies:
                gathered = full_tensor(tensor.detach())
                copies[id(tensor)] = gathered.cpu() if run.processes.is_main else gathered.new_empty(0)
            names[name] = copies[id(tensor)]
    return names
