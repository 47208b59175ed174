"""The ways to save device memory, and the order in which `auto` takes them."""

from typing import Any, NamedTuple

from looptrain.config.schema import Config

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
            offload_weights=train.offload_weights is True,
        )

    @property
    def names(self) -> list[str]:
        return [name for name in self._fields if getattr(self, name)]

    @property
    def of_weights(self) -> "Savings":
        return Savings(sharding=self.sharding, offload_weights=self.offload_weights)

    def as_settings(self) -> dict[str, Any]:
        return {f"train.{name}": "fsdp" if name == "sharding" else True for name in self.names}
