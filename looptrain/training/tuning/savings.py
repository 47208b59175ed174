"""The ways to save device memory, the order in which `auto` takes them, and the advice if none is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes

OF_ACTIVATIONS = "gradient_checkpointing", "tiling", "offload"
OF_WEIGHTS = "sharding", "offload_weights"


class Savings(NamedTuple):
    """Which are in use, by their names in `[train]`. Each costs more time than the one before."""

    gradient_checkpointing: bool = False
    tiling: bool = False
    offload: bool = False
    sharding: bool = False
    offload_weights: bool = False

    @classmethod
    def set_in(cls, config: Config, processes: int) -> "Savings":
        """Those that the config turns on. Offloading alone would save little, so it brings two more."""
        train, offload = config.train, config.train.offload is True
        return cls(
            gradient_checkpointing=train.gradient_checkpointing is True or offload,
            tiling=train.tiling is True or (offload and train.tiling == "auto"),
            offload=offload,
            sharding=train.sharding == "fsdp" and processes > 1,
            offload_weights=train.offload_weights is True and config.lora is not None,
        )

    @property
    def names(self) -> list[str]:
        return [name for name in self._fields if getattr(self, name)]

    @property
    def of_weights(self) -> "Savings":
        return Savings(sharding=self.sharding, offload_weights=self.offload_weights)

    def as_settings(self) -> dict[str, Any]:
        return {f"train.{name}": "fsdp" if name == "sharding" else True for name in self.names}


def possible_savings(config: Config, device: str, processes: int, is_divisible: bool) -> Savings:
    """Those that could help this run. A CPU or an Apple GPU has no memory apart from the host's."""
    return Savings(
        gradient_checkpointing=True,
        tiling=True,
        offload=device == "cuda" and config.train.gradient_checkpointing is not False,
        sharding=processes > 1 and config.train.optimizer == "adamw" and is_divisible,
        offload_weights=device == "cuda" and config.lora is not None and is_divisible,
    )


def more_savings(config: Config, start: Savings, possible: Savings, names: tuple[str, ...]) -> list[Savings]:
    """`start`, and then each further step that `auto` may take among these names."""
    steps = [start]
    for name in names:
        if getattr(config.train, name) == "auto" and getattr(possible, name) and not getattr(start, name):
            steps.append(steps[-1]._replace(**{name: True}))
    return steps


def remedies(config: Config, device: str, possible: Savings, in_use: Savings, helped_by_rows: bool) -> str:
    """What would save memory and is not yet in use. `helped_by_rows` is whether shorter rows would."""
    train, found = config.train, []
    for key, value in possible.as_settings().items():
        name = key.removeprefix("train.")
        if not getattr(in_use, name) and (helped_by_rows or name in OF_WEIGHTS):
            is_off = getattr(train, name) in (False, "none")
            value = '"auto"' if is_off else '"fsdp"' if value == "fsdp" else "true"
            needs_host = name.startswith("offload") and not is_off
            found.append(f"set {key} = {value}{', with enough host memory' if needs_host else ''}")
    if helped_by_rows:
        found.append("lower data.max_length")
    if config.lora is None:
        found.append('add a [lora] table, with model.quantization = "nf4" if that is not enough')
    elif config.model.quantization in ("none", "int8"):
        found.append('set model.quantization = "nf4"')
    if getattr(config.method, "teacher_quantization", "nf4") in ("none", "int8"):
        found.append('set method.teacher_quantization = "nf4"')
    if train.optimizer == "adamw" and not in_use.sharding:
        found.append(f'set train.optimizer = "{"adafactor" if device == "mps" else "adamw_8bit"}"')
    return f"To fit: {'; '.join([*found, 'choose a smaller model'])}."


@contextmanager
def explaining_lack_of_memory(config: Config, processes: Processes) -> Iterator[None]:
    """Turn running out of memory into an InputError. For loading and probing, which cannot retry smaller."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        device, ranks = processes.device.type, processes.world_size
        possible = possible_savings(config, device, ranks, config.model.quantization != "int8")
        decided = {"sharding": processes.is_sharded, "offload_weights": processes.offloads_weights}
        advice = remedies(config, device, possible, Savings.set_in(config, ranks)._replace(**decided), False)
        raise InputError(
            f"{config.model.name} does not fit on {processes.device}, unless other programs are using that "
            f"memory. {advice}"
        ) from None
