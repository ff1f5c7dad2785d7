"""What is behind `Schema`: its contents, validation, coercion, examples, inference and files.

It imports the folders up to `storage`, and loads on first use.
"""
