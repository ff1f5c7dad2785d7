"""The few steps that need a branch or a loop, in the subset of Python that TorchScript and export compile."""

from torch import Tensor


def is_none(value: Tensor | None) -> bool:
    return value is None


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
