"""The one matcher, which holds a value against a Spec or a pattern of Specs, and its generated fast path.

It imports the folders up to `_trees`.
"""
