"""Follows the Python state that a recorded run reads and changes, so that the graph does the same.

Of the tracer it imports `values`, `rewriting` and `recording`.
"""
