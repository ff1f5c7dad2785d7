"""The static types that TorchScript gives to the values of a graph, as far as its blocks need them."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import control_of
from fx_passes._graph.guard_nodes import HasType, view
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.targets.number_types import BOOL, FLOAT, INT, Types
from fx_passes._lowering.targets.script import numbers
from fx_passes._runtime.control_flow import meets

# A kind is one of these, a `Constant`, a `ListOf`, a tuple of kinds, or the `Types` of a number.
TENSOR, SHAPE, TEXT = (
    "a tensor",
    "a shape",
    "a string",
)  # a value of which nothing is known counts as a tensor
OTHER = "a dict or a slice"
NUMBER: Types = BOOL | INT | FLOAT  # TorchScript has one type for all numbers whose type the data decides
SCALARS: dict[str, type[object]] = {kind.__name__: kind for kind in (bool, int, float, str)}
OF_CLASS: dict[type[object], Hashable] = {Tensor: TENSOR, str: TEXT, bool: BOOL, int: INT, float: FLOAT}
_SAMPLES: dict[Hashable, Argument] = {TEXT: "", BOOL: False, INT: 0, FLOAT: 0.0}


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that needs no variable, such as None."""

    value: Argument


@dataclasses.dataclass(frozen=True)
class ListOf:
    item: Hashable


def class_of(kind: Hashable) -> type[object] | None:
    """None if only the data decides it."""
    if isinstance(kind, Constant):
        return type(kind.value)
    if isinstance(kind, (tuple, ListOf)):
        return tuple if isinstance(kind, tuple) else list
    return torch.Size if kind == SHAPE else next((each for each in OF_CLASS if OF_CLASS[each] == kind), None)


def sample_of(kind: Hashable, call: Callable[..., Node]) -> Argument:
    """Any value of this kind, made with `call(function, *args)`."""
    if isinstance(kind, Constant):
        return kind.value
    if isinstance(kind, tuple):
        return tuple(sample_of(part, call) for part in kind)
    if isinstance(kind, ListOf):  # TorchScript takes `[]` for a list of tensors
        return call(operator.getitem, call(list, [sample_of(kind.item, call)]), slice(0, 0))
    if kind in (TENSOR, SHAPE):
        return call(torch.empty, [0]) if kind == TENSOR else call(getattr, call(torch.empty, [0]), "shape")
    if kind not in (NUMBER, *OF_CLASS.values()):
        problem = "TorchScript cannot have a dict, or an input that may be None, in a loop's variable or list"
        raise NotLowerableError(problem, call(tuple))
    return call(numbers.number, 0) if kind == NUMBER else _SAMPLES[kind]


def classes_tested(value: Node) -> set[type[object]] | None:
    """The classes for which the graph tests an input; None if one of them is a container's."""
    found: set[type[object]] = set()
    for user in _users_of(value):
        if user.target is operator.is_ and isinstance(user.args[1], bool | None):
            found.add(type(user.args[1]))
        elif user.target is meets or (isinstance(guard := view(user), HasType) and guard.wants_tensor):
            found.add(Tensor)
        elif user.target is type:
            names = {
                str(test.args[1]) for name in _users_of(user) for test in _users_of(name) if _is_test(test)
            }
            if not names <= SCALARS.keys():
                return None
            found.update(SCALARS[name] for name in names)
    if len(classes := sorted(each.__name__ for each in found - {type(None)})) > 1:
        problem = f"TorchScript needs one type for {value.target}, which may be {' or '.join(classes)}"
        raise NotLowerableError(f"{problem}; trace with examples of one type", value)
    return found


def _is_test(node: Node) -> bool:
    return node.target is operator.eq


def _users_of(value: Node) -> Iterator[Node]:
    """Those in blocks too."""
    for user in value.users:
        if (control := control_of(user)) is None:
            yield user
            continue
        for block in control.blocks:
            for operand, inner in zip(control.operands, control.operand_inputs(block), strict=True):
                yield from _users_of(inner) if operand is value else ()
