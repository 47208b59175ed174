"""Reading files, folders and Hub data sets.

Takes a source's settings. Gives its rows as they were saved, each with its file and line.
"""
