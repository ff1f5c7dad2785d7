"""Shows a graph as a table or a picture, with all that the passes can tell of it.

It imports the folders up to `_passes`.
"""
