"""The settings that would help where a model or a micro-batch does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from looptrain.config.schema import Config, TrainConfig
from looptrain.errors import InputError
from looptrain.runtime.memory import is_out_of_memory


@contextmanager
def explaining_lack_of_memory(config: Config, device: torch.device) -> Iterator[None]:
    """For loading and probing, which have no smaller setting to fall back on."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        train, is_quantized = config.train, config.model.quantization != "none"
        remedies = remedies_for_weights(is_quantized, train, device) | {
            "set train.gradient_checkpointing = true": train.gradient_checkpointing is not True,
            'set train.sharding = "fsdp" over several devices': train.sharding == "none" and not is_quantized,
            "end other programs that use this memory": True,
            "choose a smaller model": True,
        }
        raise InputError(
            f"{config.model.name} does not fit on {device}. {listed_remedies(remedies)}"
        ) from None


def remedies_for_weights(is_quantized: bool, settings: TrainConfig, device: torch.device) -> dict[str, bool]:
    lean_optimizer = "adafactor" if device.type == "mps" else "adamw_8bit"  # which has no kernel for MPS
    return {
        'use [lora] with model.quantization = "nf4"': not is_quantized,
        f'set train.optimizer = "{lean_optimizer}"': settings.optimizer == "adamw"
        and settings.sharding == "none",
    }


def listed_remedies(remedies: dict[str, bool]) -> str:
    return f"To fit: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
