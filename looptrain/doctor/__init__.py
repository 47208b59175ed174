"""`looptrain doctor`: testing this machine on tiny models.

Takes the machine, and perhaps a run's config. Gives a line for each check: passed, skipped or failed.
"""
