"""Files that survive a kill, claims on output paths, locks between processes, and downloads from the Hub.

Takes paths and repository names. Gives files that are complete or absent.
"""
