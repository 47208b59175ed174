"""`looptrain plan MODEL --gpu GB`: the ways in which a model fits on a card, from its config.json alone."""

import json
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from looptrain.config.load import build_config, toml_value
from looptrain.config.schema import ModelConfig, TrainConfig
from looptrain.errors import InputError
from looptrain.model.architecture import fused_experts, skeleton
from looptrain.model.base import Base, find_base
from looptrain.model.quantization import DEQUANTIZED_ON_LOAD, stored_format
from looptrain.reporting.preflight import gigabytes
from looptrain.terminal import printable, show
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import HOST_LIBRARY_BYTES, Machine
from looptrain.training.tuning.savings import OF_ACTIVATIONS, OF_WEIGHTS, Savings

_TUNINGS: dict[str, dict[str, Any]] = {
    "full": {},
    "LoRA": {"lora.rank": 16},
    "QLoRA": {"model.quantization": "nf4", "lora.rank": 16},
}
_FOR_ROWS = (), OF_ACTIVATIONS[:2], OF_ACTIVATIONS  # checkpointing alone is hardly faster than with tiling
_SHORTEST, _STEP = 512, 256  # tokens
_LONGEST = 2**20  # for a model that states no limit
_WORTH_LISTING = 1.1  # a slower way must allow rows that are this much longer


@dataclass(frozen=True)
class Way:
    """The fields are the keys of each of `ways` in the JSON."""

    tuning: str
    savings: list[str]
    max_length: int
    device_bytes: int  # for each card at that length, before the allowance
    allowance_bytes: int
    host_bytes: int  # for the whole machine
    settings: dict[str, Any]


def run(args: Namespace) -> int:
    name = args.model
    if Path(name).name == "config.json":
        name = str(Path(name).parent)
    base = find_base(ModelConfig(name=name, trust_remote_code=args.trust_code))
    machine = Machine.from_flags(args, TrainConfig())
    ways = list(ways_that_fit(name, base, machine))
    cards = f"{args.gpus} x {args.gpu:g} GB" + (f" with {args.host:g} GB of host memory" if args.host else "")
    if args.json:
        found = {"model": name, "gpu_gb": args.gpu, "gpus": args.gpus, "ways": list(map(asdict, ways))}
        show(json.dumps(found, indent=2))
    elif ways:
        _print(ways, f"{name} on {cards}", base.max_positions)
    if not ways:
        raise InputError(
            f"{name} does not fit on {cards} in any way. Choose a smaller model, or more memory."
        )
    return 0


def ways_that_fit(name: str, base: Base, machine: Machine) -> Iterator[Way]:
    """For each kind of tuning, the fastest way that fits, and each slower one that allows longer rows."""
    limit = base.max_positions or _LONGEST
    for tuning, settings in _tunings(base).items():
        config = build_config({"model": {"name": name}, "data": {"path": "any"}}, settings)
        footprint, reached = Footprint(config, base, machine), 0
        for of_weights in footprint.more_savings(Savings(), OF_WEIGHTS):
            for of_rows in _FOR_ROWS:
                savings = of_weights._replace(**dict.fromkeys(of_rows, True))
                length = _longest_row(footprint, savings, limit)
                if length >= min(limit, max(_SHORTEST, _WORTH_LISTING * reached)) and length > reached:
                    reached, needed = length, footprint.tensor_bytes(length, savings)
                    yield Way(
                        tuning,
                        savings.names,
                        length,
                        needed,
                        footprint.needed_bytes(length, savings) - needed,
                        (footprint.host_bytes(length, savings) + HOST_LIBRARY_BYTES) * machine.processes,
                        settings | savings.as_settings() | {"data.max_length": length},
                    )


def _tunings(base: Base) -> dict[str, dict[str, Any]]:
    """The kinds of tuning that this base allows, with their settings."""
    stored, tunings = stored_format(base.config), dict(_TUNINGS)
    if stored == "fp8":
        del tunings["QLoRA"]
    elif stored not in (None, *DEQUANTIZED_ON_LOAD):
        tunings = {"QLoRA": tunings["QLoRA"]}
    if fused_experts(skeleton(base)):  # an adapter on every expert is large
        for name in [name for name in tunings if name != "full"]:
            tunings[f"{name} without experts"] = tunings[name] | {"lora.targets": "all-linear"}
    return tunings


def _longest_row(footprint: Footprint, savings: Savings, limit: int) -> int:
    lengths = [*range(_STEP, limit, _STEP), limit]
    fitting = bisect_left(lengths, True, key=lambda length: not footprint.fits(length, savings))
    return lengths[fitting - 1] if fitting else 0


def _print(ways: list[Way], title: str, limit: int | None) -> None:
    table = Table(
        "Tuning", "Longest row", "Host memory", "Settings", box=None, pad_edge=False, padding=(1, 1, 0, 1)
    )
    for way in ways:
        settings = (f"{key} = {toml_value(value)}" for key, value in way.settings.items())
        length = f"{way.max_length:,}" + ("\nthe model's limit" if way.max_length == limit else "")
        table.add_row(way.tuning, length, gigabytes(way.host_bytes), "\n".join(settings))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(printable(title), table, "", sep="\n")
    console.print(
        "Within each kind of tuning, the fastest way comes first. These are estimates for supervised tuning "
        f"in bf16 with flash attention. Up to {gigabytes(max(way.allowance_bytes for way in ways))} of "
        "a card is set aside for the libraries, their kernels and the allocator. --host GB limits the host "
        "memory. A run also chooses the `train` settings by itself, when it needs them."
    )
