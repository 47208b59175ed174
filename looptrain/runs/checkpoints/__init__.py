"""Saving and loading checkpoints.

Takes the weights, the optimizers and the run's progress. Gives folders that are complete or absent.
"""
