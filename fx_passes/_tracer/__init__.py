"""The tracer behind `fx_passes.trace`. docs/architecture.md follows the path of one trace.

Its own files are the driver, above the four subfolders. It imports the folders up to `_sandbox`.
"""
