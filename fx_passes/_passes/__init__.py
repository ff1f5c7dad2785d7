"""The passes that infer, verify, prove, hoist, strip and reuse storage, a file each, and what they share.

It imports the folders up to `_analysis`.
"""
