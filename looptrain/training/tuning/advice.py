"""The advice when memory is short: settings that are not in use, and that by the estimate would help."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from looptrain.config.load import toml_value, with_settings
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.model.quantization import stored_format
from looptrain.reporting.preflight import gigabytes
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings

_WORTH_NAMING = 0.98  # a remedy must leave at most this share of the memory


def advice(footprint: Footprint, in_use: Savings, tokens: int, longest: int, is_loading: bool = False) -> str:
    """`tokens` is the micro-batch that does not fit, and `longest` the largest row or pair."""
    config, machine = footprint.config, footprint.machine
    limit, found = _WORTH_NAMING * footprint.tensor_bytes(tokens, in_use), []

    if footprint.tensor_bytes(longest, in_use) <= limit:
        found.append('set train.micro_batch_tokens = "auto"')
    for name in footprint.possible_savings.names:
        more = in_use._replace(**{name: True})
        if footprint.tensor_bytes(tokens, more) > limit:
            continue
        if (on_host := footprint.host_bytes(tokens, more)) > machine.host_bytes:
            found.append(f"give train.{name} {gigabytes(on_host * machine.processes)} of free host memory")
        else:
            value = more.as_settings()[f"train.{name}"] if getattr(config.train, name) == "auto" else "auto"
            found.append(f"set train.{name} = {toml_value(value)}")
    sampled = min(config.method.sampled_tokens, longest)
    for key, length in ("data.max_length", longest - sampled), ("method.max_new_tokens", sampled):
        if tokens <= longest and footprint.tensor_bytes(tokens - length // 2, in_use) <= limit:
            found.append(f"lower {key}")

    def bytes_with(changes: dict[str, Any]) -> int:
        return Footprint(with_settings(config, changes), footprint.base, machine).tensor_bytes(tokens, in_use)

    may_change_optimizer = not (is_loading or in_use.sharding or any("sharding" in each for each in found))
    unchanged = bytes_with({})
    for remedy, changes in _other_settings(config, footprint.base, machine.device, may_change_optimizer):
        with suppress(InputError):  # the config refuses it
            if bytes_with(changes) <= _WORTH_NAMING * unchanged:
                found.append(remedy)
    return f"To fit: {'; '.join([*found, 'choose a smaller model'])}."


def _other_settings(
    config: Config, base: Base, device: str, may_change_optimizer: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Changes that save memory, but give another result."""
    changes: dict[str, Any] = {"method.teacher_quantization": "nf4"}
    if config.lora is None:
        yield "add a [lora] table", {"lora.rank": 16}
    else:
        yield "lower lora.rank", {"lora.rank": max(1, config.lora.rank // 2)}
        changes["lora.targets"] = "all-linear"
        if stored_format(base.config) in (None, "mxfp4"):
            changes["model.quantization"] = "nf4"
    if may_change_optimizer:  # MPS has no 8-bit kernels
        changes["train.optimizer"] = "adafactor" if device == "mps" else "adamw_8bit"
    for key, value in changes.items():
        yield f"set {key} = {toml_value(value)}", {key: value}


@contextmanager
def explaining_lack_of_memory(config: Config, base: Base, processes: Processes) -> Iterator[None]:
    """Turn running out of memory into an InputError. For all that cannot be retried smaller."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        machine = Machine.here(processes.placement, processes.world_size)
        # Shorter rows and their savings would not help, since a step has its own retries.
        in_use = Savings(True, True, True, processes.is_sharded, processes.offloads_weights)
        raise InputError(
            f"{config.model.name} does not fit on {processes.device}, unless other programs are using that "
            f"memory. {advice(Footprint(config, base, machine), in_use, 1, 1, is_loading=True)}"
        ) from None
