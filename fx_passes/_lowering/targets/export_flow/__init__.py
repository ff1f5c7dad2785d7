"""Branches and loops under `torch.export` and `torch.compile`, as torch's operators `cond` and `while_loop`.

`planning` and `memory` read the graph while it is lowered. The module then calls `running` and `tensors`,
since only export knows which conditions are symbolic. It imports the markers, and no target.
"""
