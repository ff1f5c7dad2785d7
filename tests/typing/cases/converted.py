"""Checks on which type checkers rely: fix/narrowing_checks.py before `fix`, cases/converted.py after."""

from typing import Any

import torch
from torch import Tensor, nn

import tensorlike as tl


def guarded_already(x: object) -> Tensor:
    return tl.assert_is_tensor_like(x)


def anything(x: object) -> Tensor:
    x = tl.assert_is_tensor_like(x)
    return x.relu()


def untyped(x: Any) -> Tensor:
    assert tl.is_tensor_like(x), "a tensor"
    return x


def union(x: Tensor | list[int] | None) -> Tensor:
    x = tl.assert_is_tensor_like(x, message="a matrix", error=TypeError)
    tl.assert_rank(x, 2, message="a matrix", error=TypeError)
    return x


def optional(x: Tensor | None, mask: Tensor | None) -> Tensor:
    assert x is not None
    tl.assert_rank(x, 2)
    if mask is not None:
        tl.assert_same_shape(mask, x)
    return x


def local(values: dict[str, object]) -> Tensor:
    value = values["state"]
    if not tl.is_tensor_like(value):
        raise TypeError(f"got {type(value)}")
    tl.assert_dtype(value, torch.float32)
    return value


def subclass(weight: nn.Parameter | None) -> nn.Parameter:
    assert isinstance(weight, Tensor)
    return weight


def either(x: Tensor | float) -> float:
    if tl.is_tensor_like(x):
        tl.check(x.numel() == 1, message="one number", error=ValueError)
    return float(x)


class Holder:
    def __init__(self, held: object, bias: Tensor | None) -> None:
        self.held = held
        self.bias = bias

    def attribute(self) -> Tensor:
        assert tl.is_tensor_like(self.held)
        return self.held

    def attribute_narrowed_earlier(self, x: object) -> Tensor:
        assert self.bias is not None
        assert isinstance(x, Tensor)
        return self.bias

    def attribute_narrowed_before_a_comparison(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        assert x.dtype is torch.bool
        return self.bias

    def attribute_narrowed_anew(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        tl.assert_rank(x, 2)
        assert self.bias is not None
        return self.bias

    def two_attributes(self) -> tuple[Tensor, Tensor]:
        assert tl.is_tensor_like(self.held)
        assert isinstance(self.bias, Tensor)
        return self.held, self.bias

    def attribute_narrowed_before_a_choice(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        assert x.ndim in (2, 3)
        return self.bias
