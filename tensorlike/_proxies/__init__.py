"""Guards under torch's own tracer: what a guarded Proxy knows, and guards on the real tensors of a trace.

It imports the folders up to `_nodes`.
"""
