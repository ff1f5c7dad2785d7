"""The static types that TorchScript gives to the values of a graph, as far as its blocks need them."""

import dataclasses
import operator
import typing
from collections.abc import Callable, Hashable, Iterator
from types import GenericAlias
from typing import Any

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
            if not (names := _names_tested(user)) <= SCALARS.keys():
                return None
            found.update(SCALARS[name] for name in names)
    if len(classes := sorted(each.__name__ for each in found - {type(None)})) > 1:
        problem = f"TorchScript needs one type for {value.target}, which may be {' or '.join(classes)}"
        raise NotLowerableError(f"{problem}; trace with examples of one type", value)
    return found


def may_be_none(value: Node) -> bool:
    return any(user.target is operator.is_ and user.args[1] is None for user in _users_of(value))


def annotation_of(value: Node) -> Any:
    """The type of an input, or of a part of one, by what the graph assumes of it. None if there is no one."""
    users = list(_users_of(value))
    names = {name for user in users if user.target is type for name in _names_tested(user)}
    if len(names) != 1:
        return None if names or not any(isinstance(view(user), HasType) for user in users) else Tensor
    picks = [user for user in users if user.target is operator.getitem]
    parts = {pick.args[1]: annotation_of(pick) for pick in picks if not isinstance(pick.args[1], slice)}
    (name,), (item, *others) = names, set(parts.values()) or {Tensor}
    lengths = {length for user in users if user.target is len for length in _compared_with(user)}
    if name in SCALARS or None in parts.values():
        return SCALARS.get(name)
    if name == "tuple" and len(lengths) == 1 and isinstance(length := lengths.pop(), int):
        return GenericAlias(tuple, tuple(parts.get(position, Tensor) for position in range(length)))
    if name == "dict" and not others and all(isinstance(key, str) for key in parts):
        return GenericAlias(dict, (str, item))
    return GenericAlias(list, (item,)) if name == "list" and not others else None


def kind_of_annotation(annotation: Any) -> Hashable:
    parts = tuple(map(kind_of_annotation, typing.get_args(annotation)))
    container = typing.get_origin(annotation)
    return (
        parts
        if container is tuple
        else ListOf(*parts)
        if container is list
        else OF_CLASS.get(annotation, OTHER)
    )


def _names_tested(kind: Node) -> set[str]:
    """Reads `type(x).__qualname__ == "float"`."""
    return {str(name) for read in _users_of(kind) for name in _compared_with(read)}


def _compared_with(value: Node) -> list[Argument]:
    return [test.args[1] for test in _users_of(value) if test.target is operator.eq]


def _users_of(value: Node) -> Iterator[Node]:
    """Those in blocks too."""
    for user in value.users:
        if (control := control_of(user)) is None:
            yield user
            continue
        for block in control.blocks:
            for operand, inner in zip(control.operands, control.operand_inputs(block), strict=True):
                yield from _users_of(inner) if operand is value else ()
