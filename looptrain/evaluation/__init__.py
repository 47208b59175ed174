"""Measuring a model on held-out rows.

Takes a policy and the rows. Gives the loss, generated answers and task scores.
"""
