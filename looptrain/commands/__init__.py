"""The sub-commands of `looptrain`, a file for each. init_settings.py has the choices that `init` makes.

Each takes the parsed arguments, and gives an exit code.
"""
