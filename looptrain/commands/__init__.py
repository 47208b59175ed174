"""The sub-commands of `looptrain`, a file for each. `init` has two more, for choosing and for writing.

Each takes the parsed arguments, and gives an exit code.
"""
