"""The messages for a model or a micro-batch that does not fit, each with the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from looptrain.config.schema import Config, TrainConfig
from looptrain.errors import InputError
from looptrain.runtime.memory import is_out_of_memory

Remedies = dict[str, bool]  # each piece of advice, and whether it applies


@contextmanager
def explaining_lack_of_memory(config: Config, device: torch.device) -> Iterator[None]:
    """Turn running out of memory into an InputError. For loading and probing, which cannot retry smaller."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        model, train = config.model, config.train
        is_quantized = model.quantization != "none"
        may_shard = train.sharding == "none" and train.optimizer == "adamw" and not is_quantized
        remedies = remedies_for_weights(config.lora is not None, is_quantized, train, device) | {
            "set train.gradient_checkpointing = true": train.gradient_checkpointing is not True,
            'set train.sharding = "fsdp" over several devices': may_shard,
            "end other programs that use this memory": True,
            "choose a smaller model": True,
        }
        raise InputError(f"{model.name} does not fit on {device}. {listed_remedies(remedies)}") from None


def remedies_for_weights(
    has_lora: bool, is_quantized: bool, settings: TrainConfig, device: torch.device
) -> Remedies:
    """Ways to make the weights and the optimizer's state smaller, among those that the config allows."""
    smaller_optimizer = "adafactor" if device.type == "mps" else "adamw_8bit"  # MPS has no 8-bit kernels
    may_change_optimizer = settings.optimizer == "adamw" and settings.sharding == "none"
    may_quantize = not is_quantized and settings.sharding == "none"
    return {
        "add a [lora] table": not has_lora,
        f'set model.quantization = "nf4"{"" if has_lora else " beside it"}': may_quantize,
        f'set train.optimizer = "{smaller_optimizer}"': may_change_optimizer,
    }


def listed_remedies(remedies: Remedies) -> str:
    return f"To fit: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
