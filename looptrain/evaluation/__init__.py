"""Measuring a model on the eval rows, and judging whether it got better.

evaluate.py measures during training, and after_training.py for `looptrain eval`. Each gives a `Measurement`.
compare.py sets two of those side by side, and verdict.py judges the comparison.
"""
