"""Merges the recordings of several runs into one tree, and turns that into steps with branches and loops.

It sees only steps, and of the tracer it imports `values`.
"""
