"""Moved to write.py."""

from looptrain.model.stored.write import fetch_processor, save_tokenizer

__all__ = ["fetch_processor", "save_tokenizer"]
