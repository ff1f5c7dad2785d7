"""Branches and loops under `torch.export` and `torch.compile`, as torch's operators `cond` and `while_loop`.

`inlining`, `planning` and `memory` work while it is lowered. The module then calls `running`, since only
export knows which conditions are symbolic. That goes on to `operating`, whose values `tensors`, `rows`,
`pieces` and `buffers` make fit. It imports the markers, and no target.
"""
