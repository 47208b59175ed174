"""Showing a run: the console, metrics.jsonl, trackers such as W&B, and the HTML report.

The loop calls only reporter.py. Nothing here changes the training.
"""
