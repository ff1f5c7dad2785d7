"""Puts the user's line on nodes, which the stock tracer does not, so that `verify` can name it."""

import linecache
import os
import sys
from types import FrameType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.proxy import TracerBase

from tensorlike._base.origin import is_ours

_NOT_THE_USERS: tuple[str, ...] = (os.path.dirname(torch.__file__) + os.sep, "<checked", "<eval_with_key")


def record_source_lines(tracer: TracerBase) -> None:
    """torch's `record_stack_traces` would import dynamo, and works only below a frame called `forward`."""
    if "create_node" in vars(tracer):
        return
    create: Any = tracer.create_node

    def create_node(*args: Any, **kwargs: Any) -> Node:
        node: Node = create(*args, **kwargs)
        frame = _users_frame(sys._getframe(1))
        if frame is not None and node.op != "output" and not node.stack_trace:
            # On Python 3.10 the code that FX makes of a root with `*args` can lack a line.
            code, line = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
            function = getattr(code, "co_qualname", code.co_name)
            source = linecache.getline(code.co_filename, line).strip()
            node.stack_trace = f'  File "{code.co_filename}", line {line}, in {function}\n    {source}\n'
        return node

    vars(tracer)["create_node"] = create_node


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_ours(file) and not file.startswith(_NOT_THE_USERS):
            break
        frame = frame.f_back
    return frame
