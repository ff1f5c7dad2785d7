"""Runs a model so that it leaves no mark, notes what it did, and compares two runs.

It also makes example inputs, and holds the record for a diagnostic. It imports the folders up to `_graph`.
"""
