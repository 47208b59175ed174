"""Showing a run: the console, metrics.jsonl, trackers such as W&B, and the HTML report.

Takes metrics and samples. Gives nothing back, and never changes the training.
"""
