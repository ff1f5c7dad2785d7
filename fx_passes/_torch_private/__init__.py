"""Every use of a private torch API in this package, each with its reason: what a new release may break.

It imports nothing else of this package.
"""
