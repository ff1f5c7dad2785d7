"""`tensorlike check`: calls annotated functions on tiny tensors, and says which failures are bugs.

`session` is the way in. Its worker process imports the user's files (`discovery`), makes a call (`inputs`),
watches it (`running`), tries other calls if it fails (`search`), and judges (`examination`). It imports
`_sandbox`, and the walk over folders of `_fix`.
"""
