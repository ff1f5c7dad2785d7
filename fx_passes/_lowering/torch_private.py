"""The private torch APIs that only lowering uses."""

from collections.abc import Callable

import torch
from torch.utils._contextlib import context_decorator

# What `set_grad_enabled` calls when it is used as a decorator, which a graph then holds.
SET_GRAD_MODE: object = torch._C._set_grad_enabled
# `within(manager, function)` runs `function` in `with manager`. No public function does, and a saved module
# can call nothing of ours.
within: Callable[..., object] = context_decorator


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """`torch.compiler.disable` would give a wrapper, whose globals TorchScript takes for the function's."""
    from torch._dynamo.decorators import skip  # dynamo takes seconds to load

    skip(function)
