"""Branches and loops on their way to a target.

`inlining` writes all blocks into one graph, between `markers`, so that every other step of lowering sees one
graph. `outlining` makes submodules of them again, for the targets that call their blocks. It imports
no target.
"""
