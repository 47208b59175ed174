"""The failures that end in a message and not in a traceback."""

import errno

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class LooptrainError(Exception):
    """A failure that is shown as a message, without a traceback."""

    exit_code = EXIT_FAILED
    on_every_rank = False  # all ranks raise it at the same point, so they can still save together


class InputError(LooptrainError):
    """An error in the user's input. The message names the file, row or key, and how to fix it."""

    exit_code = EXIT_BAD_INPUT


def cause_of(error: BaseException) -> str:
    """An exception's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class NotFiniteError(LooptrainError):
    """The model's logits were NaN or infinite, so it has no answer."""


class Fp16OverflowError(InputError, NotFiniteError):
    """A check before the work began found that the model overflows in fp16."""
