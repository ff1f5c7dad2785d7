"""Reads annotations, ours and jaxtyping's, into patterns.

`hints` gives every annotation one form, `resolver` opens its quotes, aliases and records with the names of
`namespaces`, and `reader` makes the pattern. It imports nothing else of `_guards`.
"""
