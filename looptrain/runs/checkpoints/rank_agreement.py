"""Checking that all machines of a job have the same settings, data and checkpoint. These are collectives."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from looptrain.errors import InputError
from looptrain.runs.checkpoints.load import Checkpoint, require_checkpoint
from looptrain.runs.signature import Signature, differences
from looptrain.runtime.processes import Processes
from looptrain.storage.files import PARTIAL


def refuse_disagreement(signature: Signature, processes: Processes) -> None:
    first, *others = processes.all_gather(signature)
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, "is {} on rank 0 and {} there", "differ"):
            raise InputError(
                f"Rank {rank} has different settings or data from rank 0: {'; '.join(found)}. Give every "
                "machine the same config, data and model."
            )


def refuse_unshared(checkpoints: Path, processes: Processes) -> None:
    """Refuse a checkpoint folder that some rank cannot see. Under FSDP, every rank writes into it."""
    with ExitStack() as stack:

        def make_marker() -> str:
            checkpoints.mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(TemporaryDirectory(PARTIAL, ".", checkpoints))).name

        seen = processes.all_gather((checkpoints / processes.on_main(make_marker)).is_dir())
    if not all(seen):
        raise InputError(
            f"FSDP needs a checkpoint folder that all machines share, and rank {seen.index(False)} has "
            f"another {checkpoints} than rank 0. Put train.output_dir, or checkpoint.dir, on a shared file "
            "system."
        )


def own_copy(checkpoint: Checkpoint, checkpoints: Path, processes: Processes) -> Checkpoint:
    """This machine's copy of the checkpoint that rank 0 found. Refuses one that is absent or different."""
    path = checkpoints / checkpoint.path.name
    remedy = (
        f"Copy rank 0's {checkpoint.path} to rank {processes.rank}'s machine, or use a shared file system."
    )

    def check() -> None:
        is_first_on_another_machine = not processes.is_main and os.environ.get("LOCAL_RANK") == "0"
        if is_first_on_another_machine and require_checkpoint(path, remedy).hashes != checkpoint.hashes:
            raise InputError(f"{path} is not the checkpoint that rank 0 has. {remedy}")

    processes.on_every_rank(check)
    return replace(checkpoint, path=path)
