"""The advice for a model or a micro-batch that does not fit in memory: the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from looptrain.config.schema import Config, TrainConfig
from looptrain.errors import InputError
from looptrain.runtime.memory import is_out_of_memory


@contextmanager
def explaining_lack_of_memory(config: Config, device: torch.device) -> Iterator[None]:
    """Turn running out of memory into an InputError. For loading and probing, which cannot retry smaller."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        train, is_quantized = config.train, config.model.quantization != "none"
        remedies = remedies_for_weights(config.lora is not None, is_quantized, train, device)
        if train.gradient_checkpointing is not True:
            remedies.append("set train.gradient_checkpointing = true")
        if train.sharding == "none" and train.optimizer == "adamw" and not is_quantized:
            remedies.append('set train.sharding = "fsdp" over several devices')
        remedies += ["end other programs that use this memory", "choose a smaller model"]
        raise does_not_fit(config.model.name, device, remedies) from None


def remedies_for_weights(
    has_lora: bool, is_quantized: bool, train: TrainConfig, device: torch.device
) -> list[str]:
    """Ways to make the weights and the optimizer's state smaller, among those that the config allows."""
    remedies = [] if has_lora else ["add a [lora] table"]
    if train.sharding == "none" and not is_quantized:
        remedies.append(f'set model.quantization = "nf4"{"" if has_lora else " along with [lora]"}')
    if train.sharding == "none" and train.optimizer == "adamw":
        smaller = "adafactor" if device.type == "mps" else "adamw_8bit"  # MPS has no 8-bit kernels
        remedies.append(f'set train.optimizer = "{smaller}"')
    return remedies


def does_not_fit(what: str, device: torch.device, remedies: list[str]) -> InputError:
    return InputError(f"{what} does not fit on {device}. To fit: {'; '.join(remedies)}.")
