"""What the parts of the zoo share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Call = tuple[tuple[Any, ...], dict[str, Any]]
Builder = Callable[[], tuple[nn.Module, Callable[..., Call]]]
Maker = Callable[[int, int], tuple[Any, ...] | dict[str, Any]]  # from batch and length: args, or kwargs


def case(construct: Callable[[], nn.Module], make: Maker) -> Builder:
    def inputs(batch: int = 2, length: int = 8) -> Call:
        made = make(batch, length)
        return ((), made) if isinstance(made, dict) else (made, {})

    def build() -> tuple[nn.Module, Callable[..., Call]]:
        torch.manual_seed(0)
        model = construct().eval()
        if any(map(nn.parameter.is_lazy, model.parameters())):
            args, kwargs = inputs()
            model(*args, **kwargs)
        return model, inputs

    return build


def floats(*shapes: tuple[int | None, ...]) -> Maker:
    """One tensor for each shape, after the batch axis. None stands for the length."""
    return lambda batch, length: tuple(
        torch.randn(batch, *(size or length for size in shape)) for shape in shapes
    )
