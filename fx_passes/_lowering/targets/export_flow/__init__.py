"""Branches and loops under `torch.export` and `torch.compile`, as torch's operators `cond` and `while_loop`.

`inlining`, `planning` and `memory` work while it is lowered. The module then calls `running` and `tensors`,
since only export knows which conditions are symbolic. It imports the markers, and no target.
"""
