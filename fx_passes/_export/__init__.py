"""`export`: from a traced module to a file that has been held against it.

`example` makes the inputs, `axes` finds their dynamic sizes, `formats` writes and loads each kind of file,
`trials` compares the file with the module, and `failures` words what goes wrong.
It imports the folders up to `_lowering`.
"""
