"""Checkpoints: whole or absent, checked before use, and deleted only once a successor is durable."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from looptrain.checkpoint.load import MANIFEST_FILE, STATE_FILE, saved_steps, shard_name
from looptrain.checkpoint.shards import Scalars, write_shard
from looptrain.checkpoint.state import TrainingState
from looptrain.config.schema import CheckpointConfig, seconds
from looptrain.errors import LooptrainError
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import FORMAT_VERSION
from looptrain.storage import files
from looptrain.terminal import warn


class CheckpointWriter:
    def __init__(
        self,
        folder: Path,
        settings: CheckpointConfig,
        processes: Processes,
        sharded: bool,
        signature: dict[str, Any],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.folder, self.sharded, self.signature = folder, sharded, signature
        self._settings, self._processes, self._clock = settings, processes, clock
        self._saved_at = clock()
        self._publisher = ThreadPoolExecutor(1, "looptrain-checkpoint")
        self._publishing: Future[None] | None = None
        self.saved: TrainingState | None = None  # the state in the newest checkpoint
        self.save_seconds = 0.0  # until it was durable; known to rank 0 alone

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def due(self, step: int, ends_epoch: bool) -> bool:
        if self._publishing and self._publishing.done():
            self.wait_until_durable()  # so that a failure shows now, and not at the next save
        every = self._settings.every
        if isinstance(every, int):
            return step % every == 0
        if every == "epoch":
            return ends_epoch
        return self._processes.any_rank(self._clock() - self._saved_at >= seconds(every))

    def begin(self, state: TrainingState, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Returns once the tensors may change again. A collective only where the weights are sharded."""
        if state == self.saved:
            return
        self.wait_until_durable()
        started, processes, target = self._clock(), self._processes, self.path(state.step)
        with _explained(target), ExitStack() as draft:
            if processes.is_main:
                draft.enter_context(files.atomic_folder(target))
            if processes.is_main or self.sharded:
                hashes, numbers = self._write_shards(files.draft_of(target), model, optimizers)
            if processes.is_main:
                self._publishing = self._publisher.submit(
                    self._publish, draft.pop_all(), replace(state), hashes, numbers, started
                )
        self.saved, self._saved_at = replace(state), self._clock()

    def wait_until_durable(self) -> None:
        """Wait until the checkpoint that was begun is durable, and raise where it is not."""
        atomic_folder, self._publishing = self._publishing, None
        if atomic_folder and (error := atomic_folder.exception()):
            self.saved = None
            raise error

    def save_in_place_of_main(
        self, state: TrainingState, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        """Save from another rank that has failed. Under NCCL, rank 0 would wait for it until it is killed."""
        target, own = self.path(state.step), self.folder / f".stand-in{files.PARTIAL}"
        if target.exists():
            return
        with suppress(FileExistsError):  # another failing rank was first
            own.mkdir(parents=True)
            with files.atomic_folder(own / target.name) as draft:
                digest, numbers = write_shard(draft / shard_name(0), model, optimizers)
                self._describe(draft, state, {shard_name(0): digest}, numbers)
            if not target.exists():  # rank 0 may have failed too, and saved
                files.move(own / target.name, target)
                files.flush(self.folder)
            files.discard(own)

    def _write_shards(
        self, draft: Path, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> tuple[dict[str, str], Scalars]:
        processes = self._processes
        if self.sharded:
            processes.barrier()  # for the folder
        shard = draft / shard_name(processes.rank)
        digest, numbers = write_shard(shard, model, optimizers)
        if not processes.is_main:
            files.flush(shard)  # rank 0 cannot flush another machine's cache
        own = shard.name, digest
        return dict(processes.all_gather(own) if self.sharded else [own]), numbers

    def _publish(
        self, draft: ExitStack, state: TrainingState, hashes: dict[str, str], numbers: Scalars, started: float
    ) -> None:
        """On a thread of rank 0's, since it is mostly a wait for the disk."""
        target = self.path(state.step)
        with _explained(target), draft:
            self._describe(files.draft_of(target), state, hashes, numbers)
        self._prune(state.best_step)
        self.save_seconds = self._clock() - started

    def _describe(self, draft: Path, state: TrainingState, hashes: dict[str, str], numbers: Scalars) -> None:
        stored = {
            "state": asdict(state),
            "learning": self.signature,
            "shards": len(hashes),
            "numbers": numbers,
        }
        files.write_json(draft / STATE_FILE, stored)
        files = hashes | {STATE_FILE: files.sha256(draft / STATE_FILE)}
        files.write_json(draft / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "files": files})

    def _prune(self, best_step: int | None) -> None:
        for step in saved_steps(self.folder)[: -self._settings.keep]:
            try:
                if step != best_step:
                    files.discard(self.path(step))
            except OSError as error:  # as on Windows and NFS, while another program has it open
                warn(f"the old checkpoint {self.path(step)} could not be deleted: {error.strerror}.")


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LooptrainError(
            f"Could not write {target}: {error}. Earlier checkpoints are untouched. "
            f"{files.remedy_for(error)}, or set checkpoint.dir, and run the same command again."
        ) from None
