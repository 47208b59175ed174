"""Checkpoints: whole or absent, checked before use, and deleted only once a successor is durable."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from looptrain.checkpoint.shards import Numbers, read_shards, write_shard
from looptrain.checkpoint.state import State
from looptrain.config.schema import CheckpointConfig, seconds
from looptrain.errors import InputError, LooptrainError
from looptrain.runtime import run_folder as rundir
from looptrain.runtime.processes import Processes
from looptrain.terminal import warn

_MANIFEST, _STATE = "manifest.json", "state.json"


@dataclass(frozen=True)
class Checkpoint:
    """One whose files have matched their hashes."""

    path: Path
    state: State
    learning: dict[str, Any]  # the settings and fingerprints that decide what is learnt
    shards: int
    numbers: Numbers
    hashes: dict[str, str]

    def load(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        read_shards(
            [self.path / _shard_name(rank) for rank in range(self.shards)], model, optimizers, self.numbers
        )


def open_checkpoint(path: Path, hashed: Collection[tuple[str, str]] = ()) -> Checkpoint:
    """Raises ValueError with what is wrong where it is damaged.

    `hashed` has the names and hashes of files that were just read. Those that match are not read again.
    """
    try:
        manifest = rundir.read_json(path / _MANIFEST)
        rundir.refuse_newer(manifest["format_version"], path)

        def verify(name: str) -> None:
            expected = manifest["files"][name]
            if (name, expected) not in hashed and rundir.sha256(path / name) != expected:
                raise ValueError(f"{name} was altered or cut short")

        verify(_STATE)
        stored = rundir.read_json(path / _STATE)
        for rank in range(stored["shards"]):
            verify(_shard_name(rank))
    except FileNotFoundError as error:
        raise ValueError(f"{Path(error.filename).name} is missing") from None
    except (KeyError, TypeError, UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError(f"{_MANIFEST} was altered or cut short") from None
    state = State(**stored["state"])
    return Checkpoint(path, state, stored["learning"], stored["shards"], stored["numbers"], manifest["files"])


def require_checkpoint(path: Path, remedy: str) -> Checkpoint:
    try:
        return open_checkpoint(path)
    except (ValueError, OSError) as fault:
        raise InputError(f"{path} is not a whole checkpoint: {fault}. {remedy}") from None


def newest_whole(folder: Path, processes: Processes, sharded: bool = False) -> Checkpoint | None:
    """A collective. Damaged ones that are newer are reported and set aside."""

    def tidied() -> list[int]:
        _refuse_foreign(folder)
        rundir.tidy(folder)
        return _steps_in(folder)

    steps = processes.on_first(tidied)
    for step in reversed(steps):
        then = "The one before it is used" if step > steps[0] else "No other is left"
        if found := whole_or_set_aside(folder / f"step-{step}", then, processes, sharded):
            return found
    return None


def whole_or_set_aside(path: Path, then: str, processes: Processes, sharded: bool) -> Checkpoint | None:
    """A collective. Only a sharded run shares the hashing out: in others, a rank may see another copy."""
    hashed = _hash_together(path, processes) if sharded else set()
    return processes.on_first(lambda: _open_or_set_aside(path, then, hashed))


def _hash_together(path: Path, processes: Processes) -> set[tuple[str, str]]:
    names = processes.on_first(lambda: sorted(file.name for file in path.glob("shard-*.safetensors")))
    own = []
    for name in names[processes.rank :: processes.world_size]:
        with suppress(OSError):  # rank 0 then reads it, and says what is wrong
            own.append((name, rundir.sha256(path / name)))
    return {pair for pairs in processes.gather(own) for pair in pairs}


def _open_or_set_aside(path: Path, then: str, hashed: Collection[tuple[str, str]]) -> Checkpoint | None:
    try:
        return open_checkpoint(path, hashed)
    except OSError as error:  # perhaps only for now, so it is not given up
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Mend that, or move {path} away to "
            "continue without it."
        ) from None
    except ValueError as fault:
        if path.exists():
            aside = rundir.set_aside(path)
            warn(f"checkpoint {path} is damaged: {fault}. It is set aside as {aside.name}. {then}.")
        else:
            warn(f"checkpoint {path} is missing. {then}.")
    return None


def _refuse_foreign(folder: Path) -> None:
    """Another program's `step-N` would be taken for a damaged checkpoint, or deleted as an old one."""
    for path in (folder / f"step-{step}" for step in _steps_in(folder)):
        names = {entry.name for entry in rundir.entries_of(path, "[!.]*")}
        ours = names & {_MANIFEST, _STATE, _shard_name(0)}
        if not path.is_dir() or (
            len(ours) < 2 and any(not name.startswith("shard-") for name in names - ours)
        ):
            raise InputError(f"{path} is not a looptrain checkpoint. Move it, or set another checkpoint.dir.")


class Checkpoints:
    def __init__(
        self,
        folder: Path,
        settings: CheckpointConfig,
        processes: Processes,
        sharded: bool,
        learning: dict[str, Any],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.folder, self.sharded, self.learning = folder, sharded, learning
        self._settings, self._processes, self._clock = settings, processes, clock
        self._saved_at = clock()
        self._publisher = ThreadPoolExecutor(1, "looptrain-checkpoint")
        self._publishing: Future[None] | None = None
        self.saved: State | None = None  # the state in the newest checkpoint
        self.save_seconds = 0.0  # until it was durable; known to rank 0 alone

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def due(self, step: int, ends_epoch: bool) -> bool:
        if self._publishing and self._publishing.done():
            self.settle()  # so that a failure shows now, and not at the next save
        every = self._settings.every
        if isinstance(every, int):
            return step % every == 0
        if every == "epoch":
            return ends_epoch
        return self._processes.any(self._clock() - self._saved_at >= seconds(every))

    def begin(self, state: State, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Returns once the tensors may change again. A collective only where the weights are sharded."""
        if state == self.saved:
            return
        self.settle()
        started, processes, target = self._clock(), self._processes, self.path(state.step)
        with _explained(target), ExitStack() as draft:
            if processes.is_first:
                draft.enter_context(rundir.publishing(target))
            if processes.is_first or self.sharded:
                hashes, numbers = self._write_shards(rundir.draft_of(target), model, optimizers)
            if processes.is_first:
                self._publishing = self._publisher.submit(
                    self._publish, draft.pop_all(), replace(state), hashes, numbers, started
                )
        self.saved, self._saved_at = replace(state), self._clock()

    def settle(self) -> None:
        """Wait until the checkpoint that was begun is durable, and raise where it is not."""
        publishing, self._publishing = self._publishing, None
        if publishing and (error := publishing.exception()):
            self.saved = None
            raise error

    def stand_in(self, state: State, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Save from another rank that has failed. Under NCCL, rank 0 would wait for it until it is killed."""
        target, own = self.path(state.step), self.folder / f".stand-in{rundir.PARTIAL}"
        if target.exists():
            return
        with suppress(FileExistsError):  # another failing rank was first
            own.mkdir(parents=True)
            with rundir.publishing(own / target.name) as draft:
                digest, numbers = write_shard(draft / _shard_name(0), model, optimizers)
                self._describe(draft, state, {_shard_name(0): digest}, numbers)
            if not target.exists():  # rank 0 may have failed too, and saved
                rundir.move(own / target.name, target)
                rundir.flush(self.folder)
            rundir.discard(own)

    def _write_shards(
        self, draft: Path, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> tuple[dict[str, str], Numbers]:
        processes = self._processes
        if self.sharded:
            processes.wait()  # for the folder
        shard = draft / _shard_name(processes.rank)
        digest, numbers = write_shard(shard, model, optimizers)
        if not processes.is_first:
            rundir.flush(shard)  # rank 0 cannot flush another machine's cache
        own = shard.name, digest
        return dict(processes.gather(own) if self.sharded else [own]), numbers

    def _publish(
        self, draft: ExitStack, state: State, hashes: dict[str, str], numbers: Numbers, started: float
    ) -> None:
        """On a thread of rank 0's, since it is mostly a wait for the disk."""
        target = self.path(state.step)
        with _explained(target), draft:
            self._describe(rundir.draft_of(target), state, hashes, numbers)
        self._prune(state.best_step)
        self.save_seconds = self._clock() - started

    def _describe(self, draft: Path, state: State, hashes: dict[str, str], numbers: Numbers) -> None:
        stored = {
            "state": asdict(state),
            "learning": self.learning,
            "shards": len(hashes),
            "numbers": numbers,
        }
        rundir.write_json(draft / _STATE, stored)
        files = hashes | {_STATE: rundir.sha256(draft / _STATE)}
        rundir.write_json(draft / _MANIFEST, {"format_version": rundir.FORMAT_VERSION, "files": files})

    def _prune(self, best_step: int | None) -> None:
        for step in _steps_in(self.folder)[: -self._settings.keep]:
            try:
                if step != best_step:
                    rundir.discard(self.path(step))
            except OSError as error:  # as on Windows and NFS, while another program has it open
                warn(f"the old checkpoint {self.path(step)} could not be deleted: {error.strerror}.")


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LooptrainError(
            f"Could not write {target}: {error}. Earlier checkpoints are untouched. "
            f"{rundir.remedy_for(error)}, or set checkpoint.dir, and run the same command again."
        ) from None


def _steps_in(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def _shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"
