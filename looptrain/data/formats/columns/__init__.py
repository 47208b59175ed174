"""Which column holds what: dotted paths, templates, detection, and the lines that are offered in a doubt.

Takes a file's first rows and the `[data]` settings. Gives a ColumnMapping, or the settings to choose from.
"""
