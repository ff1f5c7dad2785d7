"""Reads the whole program around a check, without running it, to see what depends on that check as it is.

Of `_fix` it imports only `kinds`, `names` and `syntax`.
"""
