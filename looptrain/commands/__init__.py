"""The sub-commands of `looptrain`, one file each.

Each takes the parsed arguments, and gives an exit code.
"""
