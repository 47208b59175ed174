"""Building a run, and the parts of a step that loop.py leaves to others.

Takes the config and the data. Gives a `Run` for the loop, and records how it ends.
"""
