"""What a run stores: its folder, summary, signature, checkpoints and result, in every released format.

Takes a path. Gives the stored run, and its model loaded for inference.
"""
