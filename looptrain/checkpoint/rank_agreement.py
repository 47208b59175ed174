"""Each machine of a job reads its own files. These collectives refuse files that do not agree."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from looptrain.checkpoint.load import Checkpoint, require_checkpoint
from looptrain.checkpoint.signature import differences
from looptrain.errors import InputError
from looptrain.runtime.processes import Processes
from looptrain.storage.files import PARTIAL


def refuse_disagreement(signature: dict[str, Any], processes: Processes) -> None:
    first, *others = processes.all_gather(signature)
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, "is {} on rank 0 and {} there", "differ"):
            raise InputError(
                f"Rank {rank} would not learn what rank 0 does: {'; '.join(found)}. Give every machine the "
                "same config, data and model."
            )


def refuse_unshared(checkpoints: Path, processes: Processes) -> None:
    """Under FSDP every rank writes into a folder that rank 0 makes."""
    with ExitStack() as stack:

        def make_probe() -> str:
            checkpoints.mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(TemporaryDirectory(PARTIAL, ".", checkpoints))).name

        seen = processes.all_gather((checkpoints / processes.on_main(make_probe)).is_dir())
    if not all(seen):
        raise InputError(
            f"FSDP needs a checkpoint folder that all machines share, and rank {seen.index(False)} has "
            f"another {checkpoints} than rank 0. Put train.output_dir, or checkpoint.dir, on a shared file "
            "system."
        )


def own_copy(resumed: Checkpoint, checkpoints: Path, processes: Processes) -> Checkpoint:
    """Rank 0 has checked its files. A copy on another machine could be absent, damaged or another run's."""
    path = checkpoints / resumed.path.name
    remedy = f"Copy rank 0's {resumed.path} to rank {processes.rank}'s machine, or use a shared file system."

    def check() -> None:
        speaks_for_a_machine = not processes.is_main and os.environ.get("LOCAL_RANK") == "0"
        if speaks_for_a_machine and require_checkpoint(path, remedy).hashes != resumed.hashes:
            raise InputError(f"{path} is not the checkpoint that rank 0 has. {remedy}")

    processes.on_every_rank(check)
    return replace(resumed, path=path)
