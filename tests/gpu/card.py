"""The card that a test runs on, real or simulated, and what is expected of it."""

import sys
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

WITHOUT_FLASH = "efficient"  # the attention kernel that CUDA gets wherever flash attention does not apply
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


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
        return [
            sys.executable,
            *(["-m", "tests.simulated_gpu", "--card", self.simulated] * bool(self.simulated)),
        ]


def stock_on_card(folder, **options):
    """Transformers' own model. On a GPU it would otherwise fetch kernels from the Hub."""
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", use_kernels=False, **options)


def present_card(config):
    """None where there is no GPU and pytest was not asked to simulate one."""
    return Card(config.getoption("simulate")) if torch.cuda.is_available() else None
