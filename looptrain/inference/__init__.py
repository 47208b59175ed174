"""Answering a user's prompts with a trained model, for `chat` and `predict`.

Takes a finished run and a user's text. Gives its prompts and its answers.
"""
