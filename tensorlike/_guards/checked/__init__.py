"""`@checked`: enforces the annotations of a function, or of a class's fields and methods.

Of `_guards` it imports `annotations`, `bindings` and `dims`.
"""

import sys
from typing import TypeVar, cast

from tensorlike._guards.annotations.namespaces import visible_locals
from tensorlike._guards.checked.classes import check_class
from tensorlike._guards.checked.contract import contract_of
from tensorlike._guards.checked.decorated import checked_callable, replace_in_dispatchers

__all__ = ["checked", "contract_of"]

_Checked = TypeVar("_Checked")


def checked(target: _Checked) -> _Checked:
    """Enforces `Annotated[Tensor, Spec(...)]` and jaxtyping annotations on every call.

    Arguments and the result share their names. It may stand above or below other decorators. On a class,
    it checks the fields of each new instance and the methods that have Specs, those of subclasses too.

    >>> @tl.checked
    ... def values(state: Annotated[Tensor, tl.Spec("batch obs")]) -> Annotated[Tensor, tl.Spec("batch")]:
    ...     return state.sum(0)  # the wrong axis
    >>> values(torch.zeros(32, 8))
    Traceback (most recent call last):
    tensorlike.GuardError: result: expected [batch], got f32[8]
      batch is 32, set by state (f32[32, 8])
      guard at ...
    """
    frame = sys._getframe(1)
    locals_ = visible_locals(frame)
    if isinstance(target, type):
        check_class(target, frame, locals_)
        return target
    result = checked_callable(target, locals_)
    replace_in_dispatchers(target, result, [*locals_.values(), *frame.f_globals.values()])
    return cast(_Checked, result)
