"""Checking that a run is still the same run: after a stop, and on every machine of its job."""

import hashlib
import json
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from looptrain.config.fields import OnResume, short_name
from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.source import code_digest
from looptrain.errors import InputError
from looptrain.methods.distill import find_teacher, has_teacher
from looptrain.model.base import Base, fetch_weights
from looptrain.runs.base_identity import UNIDENTIFIED, identify, identity_changes, weights_digest
from looptrain.runs.checkpoints.load import Checkpoint, require_checkpoint
from looptrain.runs.folder import MANIFEST_FILE
from looptrain.runs.migrations import FORMAT_VERSION
from looptrain.runs.signature import ContentHashes, Signature
from looptrain.runtime.processes import Processes
from looptrain.storage.files import PARTIAL, sha256
from looptrain.terminal import quoted, warn

_TOKENS = "the data's tokens"


def run_signature(config: Config, base: Base, data: PreparedData) -> Signature:
    tokens = hashlib.sha256(json.dumps([data.fingerprint, data.source_weights]).encode()).hexdigest()
    return Signature(
        format=data.stored_format or FORMAT_VERSION,
        settings=signed_settings(config),
        content=ContentHashes.model_validate({"weights": weights_digest(base), "tokens": tokens}),
        base=identify(base),
        row_kind=config.method.row_kind,
        data_commits=data.commits,
        image_settings=data.prompting.image_settings,
        tools=None if data.tools is None else json.dumps(data.tools),
        data_reader=code_digest(),
        start=_start_digest(config),
        teacher=_teacher_digest(config),
    )


def signed_settings(config: Config) -> dict[str, object]:
    """The settings by dotted key. A user's method has only its own name, so that its file may move."""
    name = config.method.name
    return dotted(config) | ({"method.name": f"your {short_name(name)}"} if ":" in name else {})


def refuse_changes(saved: Signature, now: Signature, checkpoint: Path) -> None:
    """Refuse to continue a run with anything that would change what it learns."""
    if changes := _differences(saved, now, "was {} and is {}", "have changed"):
        cause = other_reader(saved) if any(change.startswith(_TOKENS) for change in changes) else ""
        remedy = how_to_go_on(checkpoint, bool(now.settings.get("checkpoint.dir")))
        raise InputError(
            f"This run cannot continue with different settings or data: {'; '.join(changes)}.{cause} "
            f"Nothing was deleted. Put that back, or {remedy}"
        )
    for name, digest in now.scores.items():
        if saved.scores.get(name, digest) != digest:
            warn(f"the code of the score {name} has changed. Its earlier values stay as they were logged.")
    if now.base and not saved.base:
        warn(f"not checked: {UNIDENTIFIED}.")


def refuse_other_start(saved: Signature, config: Config) -> None:
    if saved.start and saved.start != _start_digest(config):
        raise InputError(
            f"{config.starting_point} is gone or has changed, and this run is measured against it. Put it "
            "back, or compare with another run: looptrain eval OTHER RUN"
        )


def refuse_other_teacher(saved: Signature, config: Config) -> None:
    if saved.teacher and saved.teacher != _teacher_digest(config):
        raise InputError(
            f"method.teacher: the weights of {dotted(config)['method.teacher']} have changed, and this run "
            "is measured against them. Put them back, or name a copy of them in the run's config.toml."
        )


def other_reader(saved: Signature) -> str:
    """A sentence saying that an upgrade may be why the data now gives other tokens, or ""."""
    if saved.data_reader == code_digest():
        return ""
    return (
        " The run began with other versions of looptrain or its libraries. If your files are unchanged, "
        "the newer versions read them differently."
    )


def how_to_go_on(checkpoint: Path, has_checkpoint_dir: bool) -> str:
    folders = "train.output_dir and checkpoint.dir" if has_checkpoint_dir else "train.output_dir"
    return (
        f"choose another {folders}; to start a new run from these weights, "
        f"also add --train.init_from {quoted(checkpoint)}"
    )


def refuse_disagreement(signature: Signature, processes: Processes) -> None:
    """Refuse a job whose machines have different settings, data or models. Call it on every rank."""
    first, *others = processes.all_gather(signature)
    for rank, other in enumerate(others, 1):
        if found := _differences(first, other, "is {} on rank 0 and {} there", "differ"):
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
            'system. If train.sharding is "auto", memory was short, and "none" tries to do without.'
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


def _differences(first: Signature, second: Signature, for_values: str, for_content: str) -> list[str]:
    """A phrase for each difference that would change the training.

    `for_values` is a format string for a setting's two values. `for_content` ends the phrase where a hash
    differs and no setting explains it.
    """

    def changed(rule: OnResume) -> list[str]:
        found = first.changed_settings(second.settings, rule)
        return [f"{key} {for_values.format(*values)}" for key, values in found.items()]

    def differ(old: str | None, new: str | None) -> bool:
        return bool(old and new and old != new)

    phrases = changed(OnResume.FIXED)
    if first.start != second.start:
        phrases.append(f"the weights under lora.adapter or train.init_from {for_content}")
    if first.teacher != second.teacher:
        phrases.append(f"the weights under method.teacher {for_content}")
    if first.base and second.base and (in_base := identity_changes(first.base, second.base)):
        phrases += changed(OnResume.SAME_WEIGHTS)
        phrases.append(
            f"the base model's config or weights under model.name {for_content} ({', '.join(in_base)})"
        )
    elif differ(first.content.weights, second.content.weights):
        phrases += changed(OnResume.SAME_WEIGHTS) or [
            f"the base model's weights under model.name {for_content}"
        ]
    if first.tools != second.tools:
        phrases.append(f"the names, docstrings or parameters of the tools {for_content}")
    elif differ(first.content.tokens, second.content.tokens):
        images = "" if first.image_settings is None else " or images"
        phrases += changed(OnResume.SAME_TOKENS) or [f"{_TOKENS}{images} under data.path {for_content}"]
    return phrases


def _start_digest(config: Config) -> str | None:
    """A hash of the starting weights. None if they are not local, or the run is supervised."""
    if config.method.is_supervised or not config.starting_point:
        return None
    files = (
        Path(config.starting_point).expanduser() / name
        for name in (MANIFEST_FILE, "adapter_model.safetensors")
    )
    return next((sha256(file) for file in files if file.is_file()), None)


def _teacher_digest(config: Config) -> str | None:
    if not has_teacher(config):
        return None
    fetch_weights(teacher := find_teacher(config))
    return weights_digest(teacher)
