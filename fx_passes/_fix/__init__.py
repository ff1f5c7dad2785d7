"""`tensorlike fix`: Python's own parser decides what to convert, and LibCST makes the edit.

It runs none of the code that it reads. Of this package it imports only `_graph`.
"""
