"""A model's files, read and written a tensor at a time, so that memory does not grow with the model."""
