"""Runs copies of functions, which call twins of the builtins and report their loops and statements.

Of the tracer it imports `values`.
"""
