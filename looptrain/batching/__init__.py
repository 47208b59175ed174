"""From examples to tensors.

Takes the prepared examples. Gives each step's micro-batches for each rank, packed as prefix trees.
"""
