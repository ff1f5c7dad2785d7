"""The names that `_schemas` still imports."""

import sys
from types import FrameType

from tensorlike._guards.annotations.namespaces import KEPT_LOCALS, named_locals, visible_locals
from tensorlike._guards.annotations.namespaces import HintNamespace as Names

__all__ = ["KEPT_LOCALS", "Names", "defining_frame", "named_locals", "visible_locals"]


def defining_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("__init_subclass__", "__new__"):
        frame = frame.f_back
    return frame
