"""What the tracer's tests share."""

import inspect
import warnings

import pytest
import torch
from torch import nn

from fx_passes import list_guards, trace
from fx_passes.testing import assert_traceable


def strict_trace(model, args):
    """Fails if a size is pinned."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tracing pins")
        return trace(model, args)


def agrees(model, *examples, rejects=()):
    assert_traceable(model, *examples, rejects=rejects, tracer=strict_trace)


def sequences():
    """The first is traced; the others have another batch size and length."""
    return [(torch.randn(*sizes, 6),) for sizes in ((4, 5), (7, 3), (2, 9))]


def assumptions(traced):
    """All but those on the types of the inputs."""
    return [guard.description for guard in list_guards(traced) if guard.assumed and guard.kind != "type"]


def each(*functions):
    """Runs a test for each function, under the text of its first line."""
    names = [inspect.getsource(f).strip().splitlines()[0].rstrip(",:")[:70] for f in functions]
    return pytest.mark.parametrize("function", functions, ids=names)


class Net(nn.Module):
    """A module whose forward is `body(self, x)`, with a layer, a buffer and whatever else is given."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        self.fc = nn.Linear(6, 6)
        self.register_buffer("total", torch.zeros(6))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)
