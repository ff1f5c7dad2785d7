"""The recorder, and the function mode and patches through which it sees what a model does.

Of the tracer it imports `values` and `rewriting`.
"""
