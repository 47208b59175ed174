"""Moved to architecture.py and quantization.py."""

from looptrain.model.architecture import fused_experts
from looptrain.model.quantization import FOUR_BIT, as_trained

__all__ = ["FOUR_BIT", "as_trained", "fused_experts"]
