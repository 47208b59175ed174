"""Finding the checkpoint to resume from, and checking its files against their hashes."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import nn
from torch.optim import Optimizer

from looptrain.errors import InputError
from looptrain.runs import migrations
from looptrain.runs.checkpoints.shards import Scalars, read_shards, stored_names
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.folder import MANIFEST_FILE, STATE_FILE
from looptrain.runs.signature import Signature
from looptrain.runtime.processes import Processes
from looptrain.storage import files
from looptrain.terminal import warn

KnownHashes = Collection[tuple[str, str]]  # (name, hash) of files already hashed, to avoid a second read


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have matched their hashes."""

    path: Path
    state: TrainingState
    signature: Signature
    shards: int
    scalars: Scalars
    hashes: dict[str, str]

    @property
    def shard_files(self) -> list[Path]:
        return [self.path / shard_name(rank) for rank in range(self.shards)]

    def load(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        """Copy its weights into the model, and its optimizer state into any optimizers given."""
        read_shards(self.shard_files, model, optimizers, self.scalars)


def checkpoint_path(folder: Path, step: int | None) -> Path:
    return folder / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"


def shard_files_in(path: Path) -> list[Path]:
    """The shards of a checkpoint that this process has just written or verified."""
    return [path / shard_name(rank) for rank in range(files.read_json(path / STATE_FILE)["shards"])]


def has_expert_adapters(path: Path) -> bool:
    """Whether this checkpoint has LoRA on experts. If it cannot be read, opening it will say why."""
    try:
        return migrations.has_expert_adapters(stored_names(path / shard_name(0)))
    except (OSError, SafetensorError):
        return False


def open_checkpoint(path: Path, known: KnownHashes = ()) -> Checkpoint:
    """Check a checkpoint's files, and read its state. Raises ValueError with the fault if it is damaged."""
    try:
        manifest = files.read_json(path / MANIFEST_FILE)
        migrations.refuse_newer(manifest["format_version"], path)

        def verify(name: str) -> None:
            expected = manifest["files"][name]
            if (name, expected) not in known and files.sha256(path / name) != expected:
                raise ValueError(f"{name} was altered or cut short")

        verify(STATE_FILE)
        stored = files.read_json(path / STATE_FILE)
        for rank in range(stored["shards"]):
            verify(shard_name(rank))
    except FileNotFoundError as error:
        raise ValueError(f"{Path(error.filename).name} is missing") from None
    except (KeyError, TypeError, UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError(f"{MANIFEST_FILE} was altered or cut short") from None
    state, signature = TrainingState(**stored["state"]), Signature.model_validate(stored["learning"])
    return Checkpoint(path, state, signature, stored["shards"], stored["numbers"], manifest["files"])


def require_checkpoint(path: Path, remedy: str) -> Checkpoint:
    """Open a checkpoint that the user has named. Any fault is an InputError that ends in `remedy`."""
    try:
        return open_checkpoint(path)
    except (ValueError, OSError) as fault:
        raise InputError(f"{path} is not a complete checkpoint: {fault}. {remedy}") from None


def newest_intact(folder: Path, processes: Processes) -> Checkpoint | None:
    """The newest undamaged checkpoint. Newer, damaged ones are renamed. Call it on every rank."""

    def list_steps() -> list[int]:
        _refuse_foreign(folder)
        files.clean_up_after_kill(folder)
        return saved_steps(folder)

    steps = processes.on_main(list_steps)
    for step in reversed(steps):
        consequence = "The one before it is used" if step > steps[0] else "No other is left"
        if found := open_or_set_aside(checkpoint_path(folder, step), consequence, processes):
            return found
    return None


def open_or_set_aside(path: Path, consequence: str, processes: Processes) -> Checkpoint | None:
    """Open a checkpoint, or rename a damaged one and warn, with `consequence`. Call it on every rank."""
    # Only under FSDP are all ranks sure to see the same files, so only then do they share the hashing.
    known = _hash_on_all_ranks(path, processes) if processes.is_sharded else set()
    return processes.on_main(lambda: _open_on_main_rank(path, consequence, known))


def _hash_on_all_ranks(path: Path, processes: Processes) -> KnownHashes:
    names = processes.on_main(lambda: sorted(file.name for file in path.glob("shard-*.safetensors")))
    own = []
    for name in names[processes.rank :: processes.world_size]:
        with suppress(OSError):  # rank 0 then tries the file itself, and reports the fault
            own.append((name, files.sha256(path / name)))
    return {pair for pairs in processes.all_gather(own) for pair in pairs}


def _open_on_main_rank(path: Path, consequence: str, known: KnownHashes) -> Checkpoint | None:
    try:
        return open_checkpoint(path, known)
    except OSError as error:  # the fault may be temporary, so the checkpoint is not set aside
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the disk and the permissions, or "
            f"move {path} away to continue without it."
        ) from None
    except ValueError as fault:
        if path.exists():
            aside = files.set_aside(path)
            warn(f"checkpoint {path} is damaged: {fault}. It is set aside as {aside.name}. {consequence}.")
        else:
            warn(f"checkpoint {path} is missing. {consequence}.")
    return None


def _refuse_foreign(folder: Path) -> None:
    """Refuse another program's `step-N`, which would be set aside as damaged or deleted as old."""
    for path in (checkpoint_path(folder, step) for step in saved_steps(folder)):
        names = {entry.name for entry in files.entries_of(path, "[!.]*")}
        ours = names & {MANIFEST_FILE, STATE_FILE, shard_name(0)}
        has_other_files = any(not name.startswith("shard-") for name in names - ours)
        if not path.is_dir() or (len(ours) < 2 and has_other_files):
            raise InputError(f"{path} is not a looptrain checkpoint. Move it, or set another checkpoint.dir.")
