"""The types of the values that every folder passes around.

An array of any library is an `object`, which `describe` or an adapter tells apart.
"""

from typing import TypeAlias

import torch

# A size under `jit.trace` is a tensor, and one under an FX tracer a Proxy. Both pass for what they stand for.
Size: TypeAlias = int | torch.SymInt
Sizes: TypeAlias = Size | tuple[Size, ...]  # what a name such as `n` or `*batch` is bound to
Truth: TypeAlias = bool | torch.SymBool
