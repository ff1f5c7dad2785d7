"""`install_import_hook`: applies `@checked` to the modules of a package as they are imported.

It imports `_base` and `_guards`.
"""
