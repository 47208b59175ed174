"""From files to examples: read/ -> formats/ -> render/ -> store/, chained in source.py.

Takes the `[data]` settings. Gives tokenized training and held-out rows and a report on them: see prepare.py.
"""
