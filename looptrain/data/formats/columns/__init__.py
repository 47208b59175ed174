"""Which column holds what: dotted paths, templates, detection, and the rule for columns that are left out.

Takes a file's first rows and the `[data]` settings. Gives a ColumnMapping, or a message that asks for one.
"""
