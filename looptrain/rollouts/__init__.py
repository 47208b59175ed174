"""Generating text with the model, in training and after it.

Takes prompts as token ids. Gives answers as token ids, with their log-probabilities.
"""
