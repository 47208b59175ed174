"""Experiment trackers: W&B, TensorBoard and MLflow.

Takes a run's settings, metrics and sample answers. Gives nothing back, and never holds up the training.
"""
