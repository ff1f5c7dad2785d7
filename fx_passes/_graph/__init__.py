"""Reads and edits a graph: its guards, what each operation does, aliases, and the removal of nodes.

It imports the folders up to `_runtime`.
"""
