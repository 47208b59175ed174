"""The cache of tokenized rows, and the split into training and held-out rows.

Takes examples. Gives them back from memory-mapped files.
"""
