"""The uses of private torch APIs in this package, each with its reason: what a new release may break.

Those that only they need are in `_analysis/sizes/torch_private.py` and `_lowering/torch_private.py`.
It imports nothing else of this package.
"""
