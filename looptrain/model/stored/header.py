"""Moved to files.py."""

from looptrain.model.stored.files import DTYPES, lay_out

__all__ = ["DTYPES", "lay_out"]
