"""The passes that infer, verify, prove, hoist, optimize, strip and reuse storage, a file each.

`layers` makes a result raise once the model has changed under it. It imports the folders up to `_analysis`.
"""
