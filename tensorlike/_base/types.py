"""The types of the values that every folder passes around."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch

# A size under `jit.trace` is a tensor, and one under an FX tracer a Proxy. Both pass for what they stand for.
Size: TypeAlias = int | torch.SymInt
Sizes: TypeAlias = Size | tuple[Size, ...]  # what a name such as `n` or `*batch` is bound to
Truth: TypeAlias = bool | torch.SymBool


class Array(Protocol):
    """A tensor or an array of torch, NumPy, JAX or MLX."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> object: ...
