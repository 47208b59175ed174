"""Measuring a model on held-out rows, and comparing two such measurements.

Takes a policy and the rows. Gives the loss, generated answers, scores, and a verdict on their change.
"""
