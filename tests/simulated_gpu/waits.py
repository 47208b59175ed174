"""The moments at which the host waits for the device, and the streams that it can wait for."""

import os
import sys
import warnings
from contextlib import nullcontext

import torch

from tests.simulated_gpu.state import card, counts, require, setting, thread

_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_NOT_THE_PROGRAM = os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep


def wait(*_):
    """A wait that PyTorch's debug mode sees. That raises before CUDA is called, so a capture stays valid."""
    require(card.sync_debug_mode != 2, "called a synchronizing CUDA operation")
    if card.sync_debug_mode == 1:
        warnings.warn("called a synchronizing CUDA operation (simulated)", stacklevel=2)
    synchronize()


def synchronize(*_, **__):
    """A wait for the whole device or for an event, which the debug mode does not see."""
    if thread.capture:
        thread.capture.is_spoiled = True
        require(False, "CUDA error: operation not permitted when stream is capturing")
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    counts.waits[f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-3:])}:{frame.f_lineno}"] += 1


def cross(non_blocking):
    """A copy between the host and the device. CUDA can capture one of pinned memory, but we want none."""
    if not non_blocking:
        wait()
    require(not thread.capture, "a copy between the host and the device while a graph is capturing")


def set_sync_debug_mode(debug_mode):
    mode = _DEBUG_MODES.get(debug_mode, debug_mode)
    require(mode in _DEBUG_MODES.values(), "invalid value of debug_mode")
    card.sync_debug_mode = mode


class Event:
    """Work is done at once, so an event has nothing to order."""

    def __init__(self, *_, **__):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        synchronize()


class Stream:
    def __init__(self, *_, **__):
        self._before, self.copies = [], []

    def __enter__(self):
        self._before.append(thread.stream)
        thread.stream = None if self is DEFAULT_STREAM else self
        return self

    def __exit__(self, *_):
        thread.stream = self._before.pop()

    def wait_stream(self, stream):
        """A copy on a side stream arrives as late as it may, so that a missing wait gives wrong numbers."""
        while stream.copies:
            stream.copies.pop(0)()

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True

    def synchronize(self):
        wait()


DEFAULT_STREAM = Stream()


def on_stream(stream):
    return nullcontext() if stream is None else setting(stream=None if stream is DEFAULT_STREAM else stream)
