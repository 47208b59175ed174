"""Moved to tree_recurrence.py."""

from looptrain.kernels.recurrence.tree_recurrence import without_gpu_kernels

__all__ = ["without_gpu_kernels"]
