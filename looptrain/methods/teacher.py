"""The teacher for distillation: finding it, checking its tokenizer, and loading it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from looptrain.config.schema import Config, ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError, cause_of
from looptrain.model.base import Base, find_base
from looptrain.model.load import load_model, usable_attention
from looptrain.model.policy import Policy
from looptrain.model.probes import frozen_policy
from looptrain.runs.folder import RunFolder
from looptrain.runtime.processes import Processes
from looptrain.terminal import quoted, say


def teacher_settings(config: Config) -> ModelConfig:
    method = config.method
    name, folder = method.teacher or "", RunFolder(Path(method.teacher or "").expanduser())
    if folder.summary.read():
        folder.require_final()
        if folder.read_config().lora:
            raise InputError(
                f"{name} trained an adapter. Run `looptrain export {quoted(folder.path)} --format merged`, "
                f"and name {folder.path / 'merged'}."
            )
        name = str(folder.final)
    return ModelConfig(
        name=name,
        quantization=method.teacher_quantization or "none",
        trust_remote_code=config.model.trust_remote_code,
    )


def find_teacher(config: Config, tokenizer: Any | None = None) -> Base:
    """With the student's `tokenizer`, refuse a teacher to which any of its ids means something else."""
    with _naming_the_setting():
        teacher = find_base(teacher_settings(config))
    if tokenizer is None:
        return teacher
    try:
        theirs = AutoTokenizer.from_pretrained(teacher.location, **teacher.options).get_vocab()
    except (OSError, ValueError) as error:
        raise InputError(
            f"method.teacher: its tokenizer did not load ({cause_of(error)}). Name another."
        ) from None
    if differing := [token for token, number in tokenizer.get_vocab().items() if theirs.get(token) != number]:
        raise InputError(
            f"method.teacher: {config.method.teacher} has another tokenizer than {config.model.name}: "
            f"{len(differing):,} tokens differ, such as {min(differing)!r}. Name a teacher of the same "
            "family, or write its answers with `looptrain predict` and train on those."
        )
    return teacher


def load_teacher(config: Config, data: PreparedData, processes: Processes) -> Policy:
    """Whole on every rank, also under FSDP. A collective."""
    settings, base, placement = (
        teacher_settings(config),
        find_teacher(config, data.tokenizer),
        processes.placement,
    )
    longest = data.train.longest()
    needed = len(longest) + (config.method.max_new_tokens or 0) * config.method.samples_answers
    if base.max_positions and base.max_positions < min(needed, data.max_length):
        raise InputError(
            f"method.teacher: {settings.name} takes {base.max_positions:,} tokens. Lower data.max_length."
        )
    with _naming_the_setting():
        attention = usable_attention(base, settings, placement).value
        model = load_model(base, settings, attention, placement.dtype, processes.device)
        teacher = frozen_policy(model, placement.dtype, longest, data.max_length, processes.any_rank)
    teacher.temperature = config.method.temperature or 1.0
    say(f"Teacher: {settings.name}; {model.num_parameters():,} weights, with {teacher.packing} packing")
    return teacher


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"method.teacher: {str(error).removeprefix('model.name: ')}") from None
