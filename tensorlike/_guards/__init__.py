"""What model code calls: the `assert_` functions, `Dims`, and `@checked` with its reader of annotations.

It imports the folders up to `_proxies`.
"""
