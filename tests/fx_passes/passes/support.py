import inspect

import pytest
import torch
from torch import nn

import fx_passes
import tensorlike as tl

F32 = tl.Spec("batch 4", dtype=torch.float32)


def model(forward, **members):
    """A module with this `forward`, which takes `self` first, and these layers and tensors."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        (module.register_buffer if is_buffer else module.__setattr__)(name, member)
    return module


def stock(forward, **members):
    return torch.fx.symbolic_trace(model(forward, **members))


def guarded(traced):
    """The source text of what each guard is about, leaving out the one for the premises of proofs."""
    texts = [guard.description for guard in fx_passes.list_guards(traced)]
    return [text.partition(":")[0] for text in texts if "proofs" not in text]


def rejects(module, *arguments, match=None):
    with pytest.raises(tl.GuardError, match=match):
        module(*arguments)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@torch.fx.wrap
def _unseen(x, method):
    return getattr(x, method[0])(*method[1:])


def opaque(x):
    return _unseen(x, ("contiguous",))


def unsqueeze_unseen(x):
    _unseen(x, ("unsqueeze_", 0))
