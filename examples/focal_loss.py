"""A loss of your own for supervised tuning. In the config:

[method]
name = "examples/focal_loss.py:focal"
gamma = 2.0
"""


def focal(log_probs, gamma=2.0):
    """Cross-entropy that counts for less on tokens which the model already predicts well."""
    return -((1 - log_probs.exp()) ** gamma) * log_probs
