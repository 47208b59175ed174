"""Writing checkpoints. Each is complete or absent, and an old one is deleted only once a newer is on disk."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic

from torch import nn
from torch.optim import Optimizer

from looptrain.config.fields import seconds
from looptrain.config.schema import CheckpointConfig
from looptrain.errors import LooptrainError
from looptrain.runs.checkpoints.load import Checkpoint, checkpoint_path, saved_steps, shard_name
from looptrain.runs.checkpoints.shards import Scalars, write_shard
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.folder import MANIFEST_FILE, STATE_FILE
from looptrain.runs.migrations import FORMAT_VERSION
from looptrain.runs.signature import Signature
from looptrain.runtime.processes import Processes
from looptrain.storage import files
from looptrain.terminal import warn


class CheckpointWriter:
    def __init__(
        self,
        folder: Path,
        settings: CheckpointConfig,
        processes: Processes,
        signature: Signature,
        resumed_from: Checkpoint | None = None,
    ) -> None:
        self.folder, self._signature = folder, signature
        self._settings, self._processes = settings, processes
        self._saved_at = monotonic()
        self._saved_state = replace(resumed_from.state) if resumed_from else None
        self._flusher = ThreadPoolExecutor(1, "looptrain-checkpoint")
        self._flushing: Future[None] | None = None
        self.save_seconds = 0.0  # how long the last save took; known on rank 0 only

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder, step)

    def due(self, step: int, ends_epoch: bool) -> bool:
        """Whether `checkpoint.every` asks for a save now. Call it on every rank."""
        if self._flushing and self._flushing.done():
            self.wait_until_durable()  # raises now if the last flush failed, and not only at the next save
        every = self._settings.every
        if isinstance(every, int):
            return step % every == 0
        if every == "epoch":
            return ends_epoch
        return self._processes.any_rank(monotonic() - self._saved_at >= seconds(every))

    def begin(self, state: TrainingState, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Write the tensors, and leave the flush to a thread. Under FSDP, call it on every rank."""
        if state == self._saved_state:
            return
        self.wait_until_durable()
        started, processes, target = monotonic(), self._processes, self.path(state.step)
        with _explaining_write_errors(target), ExitStack() as draft:
            if processes.is_main:
                draft.enter_context(files.atomic_folder(target))
            if processes.is_main or processes.is_sharded:
                hashes, scalars = self._write_shards(files.draft_of(target), model, optimizers)
            if processes.is_main:
                self._flushing = self._flusher.submit(
                    self._finish, draft.pop_all(), replace(state), hashes, scalars, started
                )
        self._saved_state, self._saved_at = replace(state), monotonic()

    def wait_until_durable(self) -> None:
        """Block until the checkpoint that was begun is on disk. Raises if that failed."""
        flushing, self._flushing = self._flushing, None
        if flushing and (error := flushing.exception()):
            self._saved_state = None
            raise error

    def discard_all(self) -> None:
        self.wait_until_durable()
        for step in saved_steps(self.folder) if self._processes.is_main else ():
            files.discard(self.path(step))

    def save_in_place_of_main(
        self, state: TrainingState, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        """Save from a failed rank other than 0. Under NCCL, rank 0 hangs in a collective and cannot."""
        target, scratch = self.path(state.step), self.folder / f".stand-in{files.PARTIAL}"
        if target.exists():
            return
        with suppress(FileExistsError):  # another failed rank is already saving
            scratch.mkdir(parents=True)
            with files.atomic_folder(scratch / target.name) as draft:
                digest, scalars = write_shard(draft / shard_name(0), model, optimizers)
                self._write_metadata(draft, state, {shard_name(0): digest}, scalars)
            if not target.exists():  # rank 0 may have failed too, and saved meanwhile
                files.move(scratch / target.name, target)
                files.flush(self.folder)
            files.discard(scratch)

    def _write_shards(
        self, draft: Path, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> tuple[dict[str, str], Scalars]:
        """Write this rank's shard. Returns every shard's hash, and the state that is not tensors."""
        processes = self._processes
        if processes.is_sharded:
            processes.barrier()  # rank 0 must have made the folder
        shard = draft / shard_name(processes.rank)
        digest, scalars = write_shard(shard, model, optimizers)
        if not processes.is_main:
            files.flush(shard)  # rank 0 cannot flush another machine's page cache
        own = shard.name, digest
        return dict(processes.all_gather(own) if processes.is_sharded else [own]), scalars

    def _finish(
        self, draft: ExitStack, state: TrainingState, hashes: dict[str, str], scalars: Scalars, started: float
    ) -> None:
        """Flush and rename the draft, then delete old checkpoints. It runs on a thread of rank 0."""
        target = self.path(state.step)
        with _explaining_write_errors(target), draft:
            self._write_metadata(files.draft_of(target), state, hashes, scalars)
        self._delete_old(keep_step=state.best_step)
        self.save_seconds = monotonic() - started

    def _write_metadata(
        self, draft: Path, state: TrainingState, hashes: dict[str, str], scalars: Scalars
    ) -> None:
        stored = {
            "state": asdict(state),
            "learning": self._signature.as_dict(),
            "shards": len(hashes),
            "numbers": scalars,
        }
        files.write_json(draft / STATE_FILE, stored)
        hashes = hashes | {STATE_FILE: files.sha256(draft / STATE_FILE)}
        files.write_json(draft / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "files": hashes})

    def _delete_old(self, keep_step: int | None) -> None:
        for step in saved_steps(self.folder)[: -self._settings.keep]:
            try:
                if step != keep_step:
                    files.discard(self.path(step))
            except OSError as error:  # Windows and NFS refuse while another program has a file open
                warn(f"the old checkpoint {self.path(step)} could not be deleted: {error.strerror}.")


@contextmanager
def _explaining_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LooptrainError(
            f"Could not write {target}: {error}. Earlier checkpoints are untouched. "
            f"{files.remedy_for(error)}, or set checkpoint.dir, and run the same command again."
        ) from None
