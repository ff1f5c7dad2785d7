"""Finds each line that stops torch's own tracer or that it would get wrong, and then the shape bugs.

It records a run with our tracer and replays it with torch's Proxies. It imports the folders up to `_fix`.
"""
