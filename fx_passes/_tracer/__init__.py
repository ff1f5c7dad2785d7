"""The tracer behind `fx_passes.trace`. docs/tracing.md says what it promises, and how it works.

Its own files are the driver, above the four subfolders. It imports the folders up to `_sandbox`.
"""
