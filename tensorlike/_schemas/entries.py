"""A container as a schema sees it: entries under text keys, with a lazy stack's members put side by side."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlike._trees.containers import LAZY_STACK, TENSORCLASS, TENSORDICT, kind_of


class Stack(NamedTuple):
    """What the members of a lazy stack hold under one key. None stands where a member lacks the key."""

    members: tuple[Any, ...]
    dim: int


class StackMember(NamedTuple):
    """One member's tensor in a stack whose members differ."""

    member: tuple[int, ...]
    value: Any
    stacked: Any  # a view with the shape that the stack would have if every member were like this one


def entries(node: Any) -> Any:
    """The entries of a container by key, or None if it is none."""
    kind = kind_of(node)
    if kind is None:
        return None
    if kind is LAZY_STACK:
        return entries(Stack(tuple(node.tensordicts), node.stack_dim))
    if type(node) is Stack:
        members: list[Any] = [{} if member is None else entries(member) for member in node.members]
        if any(member is None for member in members):
            return None
        keys = {key: None for member in members for key in member}
        return {key: Stack(tuple(member.get(key) for member in members), node.dim) for key in keys}
    return {text_key(key): child for key, child in kind.children(node).items() if child is not None}


def text_key(key: Any) -> Any:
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


def pieces(node: Any) -> list[StackMember]:
    """A piece for each member of a stack, and one for any other value. Nothing is copied."""
    if type(node) is not Stack:
        return [StackMember((), node, node)]
    return [
        StackMember(
            (index, *piece.member), piece.value, _repeated(piece.stacked, node.dim, len(node.members))
        )
        for index, member in enumerate(node.members)
        for piece in pieces(member)
    ]


def are_alike(parts: list[StackMember]) -> bool:
    """Whether stacking would neither fail nor change a dtype."""
    first = parts[0].stacked
    return all(
        isinstance(part.stacked, Tensor)
        and (part.stacked.shape, part.stacked.dtype, part.stacked.device)
        == (first.shape, first.dtype, first.device)
        for part in parts
    )


def joined(node: Any) -> list[Any]:
    """What users would get for this entry: one value, or else the values of members that cannot be joined."""
    if type(node) is not Stack:
        return [] if node is None else [node]
    parts = pieces(node)
    tensors = are_alike(parts)
    if not tensors and not all([batch_size_of(part.value) is not None for part in parts]):
        return [part.value for part in parts if part.value is not None]
    members = [joined(member)[0] for member in node.members]
    return [(torch.stack if tensors else sys.modules["tensordict"].lazy_stack)(members, node.dim)]


def _repeated(value: Any, dim: int, times: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.unsqueeze(dim).expand(*value.shape[:dim], times, *value.shape[dim:])
