"""The few steps that need a branch or a loop. TorchScript and export compile them into the program."""

from collections.abc import Callable
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor, sym_not

from tensorlike._internal import is_dynamic


def is_none(value: Tensor | None) -> bool:
    return value is None


def is_same(first: Tensor, second: Tensor) -> bool:
    return first is second


def truth(value: Any) -> Any:
    """For export alone, where `bool` would fix a symbolic value and cannot read a tensor."""
    if isinstance(value, Tensor):
        return (value != 0).long().item() != 0  # torch 2.9 cannot save the `item` of a bool
    if isinstance(value, (bool, SymBool)):
        return value
    return value != 0 if isinstance(value, (int, float, SymInt, SymFloat)) else bool(value)


def negation(condition: Any) -> Any:
    """For export alone, where `not` would fix a symbolic condition and `sym_not` cannot take a plain one."""
    negate: Callable[[Any], Any] = sym_not  # which torch leaves untyped
    return negate(condition) if isinstance(condition, SymBool) or is_dynamic(condition) else not condition


def with_returns(parts: list[str]) -> str:
    return chr(13 + 0 * len(parts)).join(parts)  # a constant would be folded


def or_else(value: Tensor | None, other: Tensor) -> Tensor:
    return other if value is None else value


def same_sizes(first: list[int], second: list[int]) -> bool:
    same = len(first) == len(second)
    for axis in range(min(len(first), len(second))):
        same = same & (first[axis] == second[axis])
    return same


def broadcast(first: list[int], second: list[int]) -> tuple[bool, list[int]]:
    fits = True
    merged: list[int] = []
    for axis in range(-max(len(first), len(second)), 0):
        left = first[axis] if -axis <= len(first) else 1
        right = second[axis] if -axis <= len(second) else 1
        fits = fits & ((left == right) | (left == 1) | (right == 1))
        merged.append(right if left == 1 else left)
    return fits, merged
