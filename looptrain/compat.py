"""What differs between the supported versions of our libraries. No other module looks at a version."""

from typing import Any


def reset_fsdp(root: Any) -> None:
    """Make a sharded model ready for a new forward pass, after an exception ended the last one."""
    root.reset_iter_state()
