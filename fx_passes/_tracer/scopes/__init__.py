"""Records a loop once for all its rounds, and a statement so that two paths through it can join after it.

Both are *scopes*. Of the tracer it imports the folders up to `following`.
"""
