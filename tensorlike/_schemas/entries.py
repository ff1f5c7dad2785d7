"""A container as a schema sees it: entries under text keys, with a lazy stack's members put side by side."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlike._trees.containers import LAZY_STACK, TENSORCLASS, TENSORDICT, kind_of


class Stack(NamedTuple):
    """What the members of a lazy stack hold under one key. None stands where a member lacks the key."""

    members: tuple[object, ...]
    dim: int


class StackMember(NamedTuple):
    """One member's tensor in a stack whose members differ."""

    position: tuple[int, ...]  # an index for each of the nested stacks
    value: object
    stacked: object  # a view with the shape that the stack would have if every member were like this one


def entries(node: Any) -> dict[Hashable, object] | None:
    """The entries of a container by key, or None if it is none."""
    kind = kind_of(node)
    if kind is None:
        return None
    if kind is LAZY_STACK:
        return entries(Stack(tuple(node.tensordicts), node.stack_dim))
    if type(node) is Stack:
        tables = [{} if member is None else entries(member) for member in node.members]
        members = [table for table in tables if table is not None]
        if len(members) < len(tables):
            return None
        keys = {key: None for member in members for key in member}
        return {key: Stack(tuple(member.get(key) for member in members), node.dim) for key in keys}
    return {text_key(key): child for key, child in kind.children(node).items() if child is not None}


def text_key(key: object) -> Hashable:
    return str(key) if type(key) is int else key


def batch_size_of(node: Any) -> tuple[int, ...] | None:
    """The batch size of a container that has one."""
    if type(node) is Stack:
        inner = batch_size_of(next(member for member in node.members if member is not None))
        sizes = list(inner or ())
        sizes.insert(node.dim, len(node.members))
        return None if inner is None else tuple(sizes)
    kind = kind_of(node)
    return tuple(node.batch_size) if kind is TENSORDICT or kind is TENSORCLASS or kind is LAZY_STACK else None


def stack_members(node: object) -> list[StackMember]:
    """Each member of a stack. Any other value is its own only member. Nothing is copied."""
    if type(node) is not Stack:
        return [StackMember((), node, node)]
    return [
        StackMember((index, *position), value, _repeated(stacked, node.dim, len(node.members)))
        for index, member in enumerate(node.members)
        for position, value, stacked in stack_members(member)
    ]


def are_alike(members: list[StackMember]) -> bool:
    """Whether stacking would neither fail nor change a dtype."""
    first = members[0].stacked
    return isinstance(first, Tensor) and all(
        isinstance(other, Tensor)
        and (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device)
        for _, _, other in members
    )


def joined(node: object) -> list[object]:
    """What users would get for this entry: one value, or else the values of members that cannot be joined."""
    if type(node) is not Stack:
        return [] if node is None else [node]
    members = stack_members(node)
    are_tensors = are_alike(members)
    if not are_tensors and not all([batch_size_of(member.value) is not None for member in members]):
        return [member.value for member in members if member.value is not None]
    stack: Callable[..., object] = torch.stack if are_tensors else sys.modules["tensordict"].lazy_stack
    return [stack([joined(member)[0] for member in node.members], node.dim)]


def _repeated(value: object, dim: int, times: int) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.unsqueeze(dim).expand(*value.shape[:dim], times, *value.shape[dim:])
