"""Watches the calls of a package, and writes the shapes that it saw as annotations.

The pytest plugin drives it. It imports `_fix`, for reading the names of a file.
"""
