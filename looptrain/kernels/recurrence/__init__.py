"""The recurrent layers of hybrid models, along a prefix tree.

Takes a layer's states for the tree's nodes. Gives what each node would get in a row of its own.
"""
