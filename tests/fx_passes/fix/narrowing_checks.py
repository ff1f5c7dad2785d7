"""Checks on which type checkers rely: fix/narrowing_checks.py before `fix`, cases/converted.py after."""

from typing import Any

import torch
from torch import Tensor, nn

import tensorlike as tl


def guarded_already(x: object) -> Tensor:
    return tl.assert_is_tensor_like(x)


def anything(x: object) -> Tensor:
    assert isinstance(x, Tensor)
    return x.relu()


def untyped(x: Any) -> Tensor:
    assert isinstance(x, Tensor), "a tensor"
    return x


def union(x: Tensor | list[int] | None) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() != 2:
        raise TypeError("a matrix")
    return x


def optional(x: Tensor | None, mask: Tensor | None) -> Tensor:
    assert x is not None and x.ndim == 2
    assert mask is None or mask.shape == x.shape
    return x


def local(values: dict[str, object]) -> Tensor:
    value = values["state"]
    if not isinstance(value, Tensor):
        raise TypeError(f"got {type(value)}")
    assert value.dtype == torch.float32
    return value


def subclass(weight: nn.Parameter | None) -> nn.Parameter:
    assert isinstance(weight, Tensor)
    return weight


def either(x: Tensor | float) -> float:
    if isinstance(x, Tensor) and x.numel() != 1:
        raise ValueError("one number")
    return float(x)


class Holder:
    def __init__(self, held: object, bias: Tensor | None) -> None:
        self.held = held
        self.bias = bias

    def attribute(self) -> Tensor:
        assert isinstance(self.held, Tensor)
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
        assert x.ndim == 2
        assert self.bias is not None
        return self.bias

    def two_attributes(self) -> tuple[Tensor, Tensor]:
        assert isinstance(self.held, Tensor)
        assert isinstance(self.bias, Tensor)
        return self.held, self.bias

    def attribute_narrowed_before_a_choice(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        assert x.ndim in (2, 3)
        return self.bias
