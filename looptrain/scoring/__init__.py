"""Judging one answer against its reference, for evaluation and for rewards.

Takes an answer's text. Gives a number.
"""
