"""Choosing how a loaded model runs here: micro-batch size, gradient checkpointing and compilation.

Takes a policy and the data's lengths. Gives the fastest setting that fits in memory.
"""
