"""Attention over a prefix tree.

Takes queries, keys, values and a tree. Gives what causal attention would give for each example alone.
"""
