"""Chat templates, tokenizing and the loss mask.

Takes records. Gives examples: token ids, and which of them are trained.
"""
