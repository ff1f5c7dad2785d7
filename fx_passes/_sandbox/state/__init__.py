"""Reads, snapshots and restores what a model holds: objects, tensors and random generators.

Of `_sandbox` it imports `code`.
"""
