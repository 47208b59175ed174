"""Reading files, folders and Hub data sets.

Takes a source's path. Gives its rows as they were saved, each with its file and line.
"""
