"""Faster forms of attention, the loss and common layers, and compilation.

Each takes the same inputs as the code that it replaces, and gives the same result.
"""
