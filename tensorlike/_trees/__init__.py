"""Nested containers of tensors: their kinds, walks and layouts, and who shares a tensor's memory.

Dynamo traces the walks, so they keep to plain Python. It imports the folders up to `_spec`.
"""
