"""Chat templates, tokenizing and the loss mask.

Takes records. Gives examples: token ids, which of them are trained, and their weights. Start at renderer.py.
"""
