"""Showing images to a model.

Takes an example's images. Gives their features, from the tower or from a cache, and puts them into the model.
"""
