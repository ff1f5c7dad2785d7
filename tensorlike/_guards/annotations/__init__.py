"""Reads annotations, ours and jaxtyping's, into patterns.

It imports nothing else of `_guards`.
"""
