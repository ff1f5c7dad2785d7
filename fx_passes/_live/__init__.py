"""What ties a graph to the model as it is at each call. Saved modules name these classes and functions.

Of this package it imports only `_torch_private`.
"""
