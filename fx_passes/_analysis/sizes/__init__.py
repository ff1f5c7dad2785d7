"""Symbolic sizes, what is known about them, and the facts that stand for a tensor.

It is the lowest folder of `_analysis`, and the only one that imports sympy, through `algebra`.
"""
