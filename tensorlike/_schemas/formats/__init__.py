"""Schema files: JSON and YAML, ours and pandera's, read within limits and never half-written.

Of `_schemas` it imports only `outline`.
"""
