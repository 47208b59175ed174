"""The card that a test runs on, real or simulated, and what is expected of it."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.simulated_gpu import suspended

WITHOUT_FLASH = "efficient"  # the attention kernel that CUDA gets wherever flash attention does not apply
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Which simulated cards run a test. Without a mark, the H100 does. A real GPU runs every test.
BOTH, T4, REAL_ONLY = pytest.mark.cards("h100", "t4"), pytest.mark.cards("t4"), pytest.mark.cards()


def grid(cells, h100=(), t4=()):
    """Parameters, of which each simulated card runs only those listed for it."""
    assert {*h100, *t4} <= set(cells := list(cells))
    cards = {cell: [name for name, own in (("h100", h100), ("t4", t4)) if cell in own] for cell in cells}
    return [
        pytest.param(*(cell if isinstance(cell, tuple) else [cell]), marks=pytest.mark.cards(*names))
        for cell, names in cards.items()
    ]


@dataclass(frozen=True)
class Card:
    simulated: str | None  # "h100" or "t4"

    @property
    def name(self):
        return torch.cuda.get_device_name().lower().replace(" ", "-")

    @property
    def scale(self):
        """How many times longer rows are than on a simulated card."""
        return 1 if self.simulated else 30

    @property
    def is_ampere(self):
        """Whether it has bf16 and flash attention."""
        return torch.cuda.get_device_capability() >= (8, 0)

    @property
    def precision(self):
        return "bf16" if self.is_ampere else "fp16"

    @property
    def dtype(self):
        return DTYPES[self.precision]

    def kernel(self, dtype=None):
        """The attention kernel that a run should take in that dtype, or in the card's own."""
        return "flash" if self.is_ampere and dtype != torch.float32 else WITHOUT_FLASH

    @property
    def python(self):
        """The start of a command whose process has this card. `-m` and a module follow."""
        if self.simulated:
            return [sys.executable, "-m", "tests.simulated_gpu", "--card", self.simulated]
        return [sys.executable]

    def on_the_host(self):
        """A block that never touches the card, and that a simulator therefore need not watch."""
        return suspended() if self.simulated else nullcontext()

    def stock_model(self, folder, **options):
        """Transformers' own model, as a reference. Load and run it inside `on_the_host`."""
        device = "cpu" if self.simulated else "cuda"  # where it would fetch kernels from the Hub, unless told
        return AutoModelForCausalLM.from_pretrained(folder, device_map=device, use_kernels=False, **options)


def present_card(config):
    """None where there is no GPU and pytest was not asked to simulate one."""
    return Card(config.getoption("simulate")) if torch.cuda.is_available() else None
