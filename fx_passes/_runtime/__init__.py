"""All that a saved module needs when it runs: the traced module, its node targets and the passes' reports.

It imports `_live`.
"""
