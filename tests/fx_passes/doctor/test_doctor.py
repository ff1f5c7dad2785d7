import math
import random
import sys
from typing import Annotated

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tensorlike as tl
from fx_passes._doctor.diagnose import diagnose
from tests.fx_passes.tracer.support import Net, each

X = torch.ones(4, 6)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Troubled(Net):
    steps = 0

    def forward(self, x, extras, mask=None, greedy=False):
        assert isinstance(x, Tensor), type(x)  # stops: type check
        assert x.dim() == 2  # stops: size decision
        if x.dim() != 2:  # stops: size decision
            raise ValueError
        assert x.dtype == torch.float32  # stops: dtype or device decision
        assert (x > 0).all()  # stops: value decision
        y = self.fc(x) / len(x)  # stops: len
        y = y.view(*y.shape)  # stops: iteration
        for _ in range(y.shape[1] // 6):  # stops: size as int
            y = y + torch.zeros(y.shape[0], 6)  # stops: factory
        for extra in extras.values():  # stops: iteration
            y = y + extra
        for half in y.chunk(2, 1):  # stops: iteration
            y = y + half.sum()
        y[0] = 0  # stops: setitem
        y = y + self.total[: y.shape[1]]  # stops: traced argument
        y = nn.Tanh()(y)  # stops: module built in forward
        y = einops.rearrange(y, "b n -> b n")  # stops: library
        y = y / np.sqrt(y.shape[0])  # stops: size as int
        y = y + torch.from_numpy(x.numpy())  # stops: leaves torch
        y = -y if greedy else y  # stops: flag
        y = y if mask is None else y * mask  # silent: None test
        y = y * 2 if torch.is_tensor(y) else y  # silent: isinstance
        y = y * 2 if y.dtype is torch.float32 else y  # silent: identity test
        y = y * {4: 2}.get(y.size(0), 1)  # silent: size as key
        y.clamp_(-9, 9)  # silent: unused in-place result
        row = y[0]
        row += 1  # silent: in-place operator
        table = torch.zeros(6)
        table += x[0]  # silent: constant overwritten
        self.total += 1  # silent: state update
        self.latest = y  # silent: state update
        self.steps += 1  # silent: Python state
        y = y + torch.rand(6)  # silent: random draw
        y = y + random.random()  # silent: Python random
        y = F.dropout(y, 0.5, self.training)  # silent: training flag
        with torch.no_grad():  # silent: grad or autocast region
            target = self.fc(y)
        return Rounded.apply(y) + target + table  # silent: autograd.Function


def test_one_run_lists_every_line_and_no_other():
    with open(__file__) as file:
        marks = {n: line.partition("  # ")[2].strip() for n, line in enumerate(file, 1) if line[:8].isspace()}
    faults = diagnose(Troubled(None), (X, {"a": X}))
    assert {fault.site.line: f"{fault.effect}: {fault.kind}" for fault in faults} == {
        line: mark for line, mark in marks.items() if mark.startswith(("stops:", "silent:"))
    }
    assert [fault.site.line for fault in faults] == sorted(fault.site.line for fault in faults)
    assert all(fault.site.file == __file__ and fault.kind in fault.site.source for fault in faults)
    assert all(fault.problem and fault.remedy and fault.site.function.endswith("forward") for fault in faults)


@torch.fx.wrap
def hidden(x):
    return x * len(x) if x.sum() > 0 else x


def guarded(self, x):
    tl.assert_shape(tl.assert_is_tensor_like(x), "batch 6")
    tl.check(x.shape[0] > 1, "got {}", x.shape)
    return x.view(*x.shape) + self.total[: x.size(1)] if len(x.shape) == 2 else x


def named(self, x):
    dims = tl.Dims()
    dims.check(x, "batch n")
    return x.view(dims["batch"] * dims["n"])


def residual(self, x):
    y = self.fc(x)
    y += x
    rows, columns = y.shape
    first, second = y.chunk(2, 1)
    return (first * second).view(rows, columns // 2)


@each(
    guarded,
    named,
    residual,
    lambda self, x: hidden(x),
    lambda self, x: x / math.sqrt(x.shape[0]) / math.prod(x.shape),
    lambda self, x: x.view((1,) * x.dim() + x.shape) + torch.randn_like(x),
    lambda self, x: x * 2 if self.total.dim() == 1 and not isinstance(x, (list, dict)) else x,
)
def test_what_the_stock_tracer_can_do_is_not_listed(function):
    assert diagnose(Net(function), (X,)) == []
    (fault,) = diagnose(Net(lambda self, x: function(self, x) * len(x[0] * 2)), (X,))
    assert fault.kind == "len"


class Box:
    def __init__(self, value):
        self.value = value


def annotated(x: Annotated[Tensor, tl.Spec("batch 6")]):
    return x


def hooked():
    model = nn.Tanh()
    model.register_forward_hook(lambda module, args, result: result)
    return model


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (lambda x: Box(x), "error"),
        pytest.param(
            annotated,
            "annotation",
            marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="FX's code never evaluates it"),
        ),
        (hooked(), "hook"),
        (Net(lambda self, x: torch.func.functional_call(self.fc, {"bias": X[0]}, x)), "wrong result"),
    ],
)
def test_faults_of_the_whole_model(model, kind):
    assert [fault.kind for fault in diagnose(model, (X,))] == [kind]


class Agent:
    def act(self, x):
        return -x


def test_a_decorator_and_a_method_are_reported_at_the_users_line():
    (region,) = diagnose(torch.no_grad()(lambda x: -x), (X,))
    assert (region.kind, region.site.file) == ("grad or autocast region", __file__)
    (method,) = diagnose(Agent().act, (X,))
    assert "takes no method" in method.problem and method.site.function.endswith("act")
