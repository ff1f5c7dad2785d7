"""What a graph computes, as far as guards and fake tensors can tell without data.

It imports the folders up to `_graph`.
"""
