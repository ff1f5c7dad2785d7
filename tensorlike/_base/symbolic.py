"""Conditions on sizes, which are symbolic under compile, export and make_fx."""

import torch
from torch.compiler import is_dynamo_compiling

from tensorlike._base.onnx import refuse_onnx_export
from tensorlike._base.torch_private import is_jit_tracing
from tensorlike._base.types import Truth

# torch's module for symbolic shapes imports sympy, so it is imported only once something is symbolic.


def may_be_symbolic(condition: object) -> bool:
    """Whether a condition may be symbolic. Under dynamo any may, since it shows them as plain bools."""
    return is_dynamo_compiling() or isinstance(condition, torch.SymBool)


def refuted(condition: Truth) -> bool:
    """Whether the condition is false for the sizes at hand. One that depends on data is not."""
    if not may_be_symbolic(condition):
        return not condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    refuse_onnx_export("a guard on dynamic sizes")
    return not guard_or_true(condition)


def confirmed(condition: Truth) -> bool:
    """Whether the condition is true for the sizes at hand. One that depends on data is not."""
    if not may_be_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    refuse_onnx_export("a guard on dynamic sizes")
    return guard_or_false(condition)


def is_dynamic(value: object) -> bool:
    """Whether `value` is a symbolic integer that can still vary."""
    if not (isinstance(value, torch.SymInt) or (is_dynamo_compiling() and isinstance(value, int))):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def is_decided(condition: Truth) -> bool:
    """Whether the condition is a constant to whatever is capturing."""
    if not may_be_symbolic(condition):
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(condition)


def is_jit_size(value: object) -> bool:
    """Whether `value` is a size under `jit.trace`, which hands each out as a tensor."""
    return isinstance(value, torch.Tensor) and not is_dynamo_compiling() and is_jit_tracing()


def specialized(value: object) -> object:
    """Under dynamo, `value` with each number in it made a constant of the compiled code."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, (tuple, list)):
        return tuple([specialized(part) for part in value])
    return guard_scalar(value) if isinstance(value, (int, float)) and not isinstance(value, bool) else value
