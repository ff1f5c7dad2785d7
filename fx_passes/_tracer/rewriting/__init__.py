"""Keeps a size dynamic through the builtins that insist on plain numbers, by running copies of functions.

Of the tracer it imports `values`.
"""
