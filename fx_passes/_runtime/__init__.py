"""All that a saved module needs when it runs: the traced module, its node targets and the passes' reports.

Of this package it imports `_torch_private` and `_live`.
"""
