"""What the parts of the simulator share: the card, the counts, and what each thread is doing."""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

CARDS = {"h100": ((9, 0), 80), "t4": ((7, 5), 15)}  # compute capability, GB
CUDA = torch.device("cuda", 0)
HALF = (torch.float16, torch.bfloat16)


@dataclass
class Card:
    capability: tuple = (9, 0)
    memory: int = 80 * 2**30
    fraction: float = 1.0  # of the memory, that the process may take
    sync_debug_mode: int = 0


@dataclass
class Counts:
    launches: int = 0  # a graph's replay is one, and what it captured is counted once, during the capture
    operators: Counter = field(default_factory=Counter)  # the launches by name, such as "mm" and "replay"
    waits: Counter = field(default_factory=Counter)  # by source line
    allocated: int = 0
    peak: int = 0  # since the program last reset it
    highest: int = 0
    flash_calls: int = 0  # forward calls, those within replays too
    efficient_calls: int = 0
    emulated_bf16: int = 0  # matrix products in bf16, on a card that has no hardware for them
    captures: int = 0  # that ended well
    replays: int = 0

    def launch(self, name, times=1):
        self.launches += times
        self.operators[name] += times


class Thread(threading.local):
    target = None  # True or False while a call that names its device runs
    on_device = False  # whether the running call works on the device
    capture = None
    stream = None  # None is the default stream


card, counts, thread = Card(), Counts(), Thread()


@contextmanager
def setting(**values):
    """Changes the thread's state for a while."""
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def require(holds, message):
    if not holds:
        raise RuntimeError(f"{message} (simulated)")
