"""Reads the code that a model runs: its bytecode and source, whose it is, and the line to blame.

It imports nothing else of `_sandbox`.
"""
