"""Prints the table of docs/memory.md: `plan`'s longest rows for common models and cards."""

from argparse import Namespace

from benchmarks.synthetic import REAL_MODELS, model_config
from looptrain.commands.plan import ways_that_fit
from looptrain.config.schema import TrainConfig
from looptrain.model.base import Base
from looptrain.training.tuning.machine import Machine

CARDS = [(1, 16), (1, 24), (2, 24), (1, 80), (8, 80)]
HOST_GB_FOR_A_CARD = 64


def cell(ways):
    """The longest row with the weights on the cards. If they do not fit there, that with them offloaded."""
    on_cards = [way.max_length for way in ways if "offload_weights" not in way.savings]
    if not ways:
        return ""
    return f"{max(on_cards):,}" if on_cards else f"{ways[-1].max_length:,} †"


def table():
    names = [f"{count} × {size} GB".removeprefix("1 × ") for count, size in CARDS]
    rows = [["Estimated", *names], ["---"] * (1 + len(CARDS))]
    flags = [Namespace(gpus=count, gpu=size, host=count * HOST_GB_FOR_A_CARD) for count, size in CARDS]
    for name, shape in REAL_MODELS.items():
        base = Base(name, {"trust_remote_code": False}, model_config(shape))
        found = [list(ways_that_fit(name, base, Machine.from_flags(each, TrainConfig()))) for each in flags]
        for tuning in "full", "LoRA", "QLoRA":
            cells = [cell([way for way in ways if way.tuning == tuning]) for ways in found]
            if any(cells):
                rows.append([f"{name}, {tuning}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
