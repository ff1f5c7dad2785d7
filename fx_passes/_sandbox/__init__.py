"""Runs a model so that it leaves no mark, notes what it did, and compares two runs.

It records no graph. It imports the folders up to `_graph`.
"""
