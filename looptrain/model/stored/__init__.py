"""A model's files, read and written a tensor at a time, so that memory does not grow with the model.

Takes a Transformers folder. Gives a model that reads each weight as it is used, and writes one back.
"""
