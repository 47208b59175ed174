"""Every setting, with its type, default and meaning.

Takes a TOML file and overrides. Gives a checked `Config`.
"""
