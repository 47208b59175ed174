"""Choosing how a loaded model runs here: the micro-batch size, recomputation and compilation.

Takes a policy and the data's lengths. Gives the fastest setting that fits in memory.
"""
