"""What lets values pass into torch's operators for control flow, and out of them. Only tensors can."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from fx_passes._live.nodes import is_fake_run
from fx_passes._torch_private.execution import ASSERT_SCALAR, ASSERT_TENSOR
from tensorlike._internal import compile_time, stored_in

scalar: Callable[..., Tensor] = torch.scalar_tensor  # whose annotation lacks the symbolic numbers
_AS_INT: Callable[[object], object] = torch.sym_int
_AS_FLOAT: Callable[[object], object] = torch.sym_float
larger: Callable[[Any, Any], Any] = torch.sym_max
smaller: Callable[[Any, Any], Any] = torch.sym_min
FLOW = "fx_passes._lowering.exported_flow"  # a stored path


@stored_in(FLOW)
def assert_tensor(verdict: Tensor, message: str) -> None:
    """Inductor writes the message into its code as it is, so compiled code gets only what is safe there."""
    is_compiled = torch.compiler.is_dynamo_compiling() and not is_fake_run()
    ASSERT_TENSOR(verdict, _fit_for_code(message) if is_compiled else message)


@stored_in(FLOW)
def assert_on_path(verdict: Any, message: str) -> None:
    """For a block. Export would take an assertion on symbols for a fact of the whole program."""
    if isinstance(verdict, SymBool):
        assert_tensor(scalar(verdict, dtype=torch.bool), message.replace("\n  ", "; "))
    else:
        ASSERT_SCALAR(verdict, message)


@compile_time()
def _fit_for_code(message: str) -> str:
    return re.sub(r"[^ -~]|['\"\\?]", " ", message)


def packed(value: Any) -> Any:
    """A tree of new tensors, whose keys say what `unpacked` is to make of them."""
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    if isinstance(value, (bool, SymBool)):
        return {"bool": scalar(value, dtype=torch.bool).float()}  # else `cond` has no gradients
    if isinstance(value, (int, SymInt)):
        return {"int": scalar(value, dtype=torch.int64)}
    if isinstance(value, (float, SymFloat)):
        return {"float": scalar(value, dtype=torch.float64)}
    if isinstance(value, tuple):
        return {"shape" if isinstance(value, torch.Size) else "tuple": [packed(part) for part in value]}
    if value is None or value is ...:
        return {"None" if value is None else "...": []}
    raise TypeError(f"it hands on a {type(value).__name__}")


def unpacked(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree
    ((kind, content),) = tree.items()
    if kind == "bool":
        return content.long().item() != 0  # torch 2.9 cannot save the `item` of a bool
    if kind in ("int", "float"):
        return content.item()
    if kind in ("tuple", "shape"):
        parts = tuple([unpacked(part) for part in content])
        return torch.Size(parts) if kind == "shape" else parts
    return None if kind == "None" else ...


@stored_in(FLOW)
def tensor_of(copies: bool, data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`torch.tensor` or `torch.as_tensor`, which leaves no constant in an exported program."""
    if not torch.compiler.is_compiling() or isinstance(data, Tensor):
        return (torch.tensor if copies else torch.as_tensor)(data, dtype=dtype, device=device)
    if not isinstance(data, (tuple, list)):
        is_float = isinstance(data, (float, SymFloat))
        own = torch.bool if isinstance(data, (bool, SymBool)) else None if is_float else torch.int64
        return scalar(data, dtype=dtype or own, device=device)
    parts = [tensor_of(False, part, dtype, device) for part in data]
    return torch.stack(parts).detach() if parts else torch.empty(0, dtype=dtype, device=device)


@stored_in(FLOW)
def whole_number(value: Any) -> Any:
    """`operator.index`, which would fix the value. `item` fails on a view at a symbolic place."""
    return value.clone().item() if isinstance(value, Tensor) else value


@stored_in(FLOW)
def number_of(kind: str, value: Any) -> Any:
    """`int`, `float` or `operator.index` by name, for what may be a tensor. Each would fix the value."""
    if not (isinstance(value, (Tensor, SymInt, SymFloat)) and torch.compiler.is_compiling()):
        return operator.index(value) if kind == "index" else int(value) if kind == "int" else float(value)
    if isinstance(value, Tensor):
        value = whole_number(value.reshape([]) if value.is_floating_point() else value.reshape([]).long())
    if kind == "index" and isinstance(value, (float, SymFloat)):
        raise TypeError("an index must be an integer")
    return _AS_FLOAT(value) if kind == "float" else _AS_INT(value)


@stored_in(FLOW)
def type_of(value: object) -> type[object]:
    """`type`, where a symbolic number counts as a plain one."""
    if isinstance(value, (SymBool, SymInt, SymFloat)):
        return bool if isinstance(value, SymBool) else int if isinstance(value, SymInt) else float
    return type(value)


@stored_in(FLOW)
def item_of(holder: Any, index: object) -> object:
    view, rest = _selected(holder, index)
    return view[rest]


@stored_in(FLOW)
def set_item(holder: Any, index: object, value: object) -> object:
    view, rest = _selected(holder, index)
    is_number = isinstance(view, Tensor) and isinstance(value, (int, float)) and torch.compiler.is_compiling()
    view[rest] = scalar(value, dtype=view.dtype, device=view.device) if is_number else value
    return holder


def _selected(holder: Any, index: Any) -> tuple[Any, object]:
    """Applies the numbers and slices of an index. Inside its operators, torch can take only plain ones."""
    if not (isinstance(holder, Tensor) and torch.compiler.is_compiling()):
        return holder, index
    parts = index if isinstance(index, tuple) else (index,)
    rest, axis = [], 0
    for position, part in enumerate(parts):
        if _is_whole_number(part):
            holder = holder.select(axis, whole_number(part))
            continue
        if isinstance(part, slice):
            holder = _sliced(holder, axis, whole_number(part.start), whole_number(part.stop), part.step)
        part = tensor_of(False, part) if isinstance(part, list) else part
        rest.append(slice(None) if isinstance(part, slice) else part)
        later = sum([_axes_taken_by(each) for each in parts[position + 1 :]])
        axis = holder.dim() - later if part is ... else axis + _axes_taken_by(part)
    return holder, tuple(rest)


def _sliced(tensor: Tensor, axis: int, start: Any, stop: Any, step: int | None) -> Any:
    """Export knows nothing of the length of a slice at a symbolic place, so `x[t:t + 1]` must have a row."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which loads sympy

    if isinstance(start, SymInt) and stop is not None and statically_known_true(stop - start == 1):
        if not statically_known_true(start >= 0):  # `x[-1:0]` is empty, so it gets an index that fails
            start = start - 2**40 * (1 - smaller(larger(start + 1, -start - 1), 1))
        return tensor.select(axis, start).unsqueeze(axis)
    return torch.ops.aten.slice.Tensor(tensor, axis, start, stop, 1 if step is None else step)


def _is_whole_number(part: object) -> bool:
    if isinstance(part, Tensor):
        return part.dim() == 0 and part.dtype in (torch.int64, torch.int32)
    return isinstance(part, (int, SymInt)) and not isinstance(part, bool)


def _axes_taken_by(part: object) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is ... or isinstance(part, (bool, SymBool)) else 1
