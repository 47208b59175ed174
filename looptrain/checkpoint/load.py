"""Finding the checkpoint to resume from, and checking its files against their hashes."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from looptrain.checkpoint.shards import Scalars, read_shards
from looptrain.checkpoint.state import TrainingState
from looptrain.errors import InputError
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import refuse_newer
from looptrain.storage import files
from looptrain.terminal import warn

MANIFEST_FILE, STATE_FILE = "manifest.json", "state.json"


@dataclass(frozen=True)
class Checkpoint:
    """One whose files have matched their hashes."""

    path: Path
    state: TrainingState
    signature: dict[str, Any]  # the settings and fingerprints that decide what is learnt
    shards: int
    numbers: Scalars
    hashes: dict[str, str]

    def load(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        read_shards(
            [self.path / shard_name(rank) for rank in range(self.shards)], model, optimizers, self.numbers
        )


def open_checkpoint(path: Path, hashed: Collection[tuple[str, str]] = ()) -> Checkpoint:
    """Raises ValueError with what is wrong where it is damaged.

    `hashed` has the names and hashes of files that were just read. Those that match are not read again.
    """
    try:
        manifest = files.read_json(path / MANIFEST_FILE)
        refuse_newer(manifest["format_version"], path)

        def verify(name: str) -> None:
            expected = manifest["files"][name]
            if (name, expected) not in hashed and files.sha256(path / name) != expected:
                raise ValueError(f"{name} was altered or cut short")

        verify(STATE_FILE)
        stored = files.read_json(path / STATE_FILE)
        for rank in range(stored["shards"]):
            verify(shard_name(rank))
    except FileNotFoundError as error:
        raise ValueError(f"{Path(error.filename).name} is missing") from None
    except (KeyError, TypeError, UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError(f"{MANIFEST_FILE} was altered or cut short") from None
    state = TrainingState(**stored["state"])
    return Checkpoint(path, state, stored["learning"], stored["shards"], stored["numbers"], manifest["files"])


def require_checkpoint(path: Path, remedy: str) -> Checkpoint:
    try:
        return open_checkpoint(path)
    except (ValueError, OSError) as fault:
        raise InputError(f"{path} is not a whole checkpoint: {fault}. {remedy}") from None


def newest_intact(folder: Path, processes: Processes, sharded: bool = False) -> Checkpoint | None:
    """A collective. Damaged ones that are newer are reported and set aside."""

    def tidied() -> list[int]:
        _refuse_foreign(folder)
        files.clean_up_after_kill(folder)
        return saved_steps(folder)

    steps = processes.on_main(tidied)
    for step in reversed(steps):
        then = "The one before it is used" if step > steps[0] else "No other is left"
        if found := open_or_set_aside(folder / f"step-{step}", then, processes, sharded):
            return found
    return None


def open_or_set_aside(path: Path, then: str, processes: Processes, sharded: bool) -> Checkpoint | None:
    """A collective. Only a sharded run shares the hashing out: in others, a rank may see another copy."""
    hashed = _hash_together(path, processes) if sharded else set()
    return processes.on_main(lambda: _open_on_main_rank(path, then, hashed))


def _hash_together(path: Path, processes: Processes) -> set[tuple[str, str]]:
    names = processes.on_main(lambda: sorted(file.name for file in path.glob("shard-*.safetensors")))
    own = []
    for name in names[processes.rank :: processes.world_size]:
        with suppress(OSError):  # rank 0 then reads it, and says what is wrong
            own.append((name, files.sha256(path / name)))
    return {pair for pairs in processes.all_gather(own) for pair in pairs}


def _open_on_main_rank(path: Path, then: str, hashed: Collection[tuple[str, str]]) -> Checkpoint | None:
    try:
        return open_checkpoint(path, hashed)
    except OSError as error:  # perhaps only for now, so it is not given up
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Mend that, or move {path} away to "
            "continue without it."
        ) from None
    except ValueError as fault:
        if path.exists():
            aside = files.set_aside(path)
            warn(f"checkpoint {path} is damaged: {fault}. It is set aside as {aside.name}. {then}.")
        else:
            warn(f"checkpoint {path} is missing. {then}.")
    return None


def _refuse_foreign(folder: Path) -> None:
    """Another program's `step-N` would be taken for a damaged checkpoint, or deleted as an old one."""
    for path in (folder / f"step-{step}" for step in saved_steps(folder)):
        names = {entry.name for entry in files.entries_of(path, "[!.]*")}
        ours = names & {MANIFEST_FILE, STATE_FILE, shard_name(0)}
        if not path.is_dir() or (
            len(ours) < 2 and any(not name.startswith("shard-") for name in names - ours)
        ):
            raise InputError(f"{path} is not a looptrain checkpoint. Move it, or set another checkpoint.dir.")


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"
