"""Internal: `looptrain doctor`. It takes this machine, and perhaps a run's config, and gives checks.

Each check is a function that returns what it saw, or raises `Skipped` or `Failed`.
"""
