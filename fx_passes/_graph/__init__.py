"""Reads and edits a graph: typed views of its guards, facts about torch's operations, aliases and removal.

It imports the folders up to `_runtime`.
"""
