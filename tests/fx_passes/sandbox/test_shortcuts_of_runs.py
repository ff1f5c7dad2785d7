"""What a trace leaves out for speed changes neither its result nor the model."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError
from torch.overrides import TorchFunctionMode

from fx_passes import trace
from fx_passes.testing import assert_traceable


class Around(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.Dropout(inplace=True),
        nn.ReLU(inplace=True),
        nn.BatchNorm1d(6),
        nn.Identity(),
        nn.Flatten(),
        nn.Linear(6, 6),
    ],
    ids=repr,
)
def test_a_layer_that_writes_draws_or_gives_its_input_leaves_no_mark(layer, training, is_named):
    model, x = Around(lambda self, x: self.layer(x).add_(1), layer=layer).train(training), torch.randn(4, 6)
    before = copy.deepcopy([x, torch.get_rng_state(), model.state_dict()])
    trace(model, (x,), leaves=["layer"] * is_named)
    torch.testing.assert_close([x, torch.get_rng_state(), model.state_dict()], before, rtol=0, atol=0)


def test_an_embedding_that_renormalises_keeps_its_weights():
    model = nn.Sequential(nn.Embedding(4, 6, max_norm=0.1))
    before = model[0].weight.detach().clone()
    trace(model, (torch.arange(4),))
    assert torch.equal(model[0].weight, before)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.linear else result


def test_the_callers_function_mode_sees_inside_layers():
    model, x = Around(lambda self, x: x + 1 if self.fc(x) > 1.5 else x, fc=nn.Linear(1, 1)), torch.zeros(1)
    nn.init.ones_(model.fc.bias)
    with Doubling():
        assert trace(model, (x,))(x) == 1


class Plain(nn.Module):
    def forward(self, x):
        self.last = 1
        return x * self.last


class Tenfold(nn.Module):
    def __setattr__(self, name, value):
        super().__setattr__(name, value * 10 if name == "last" else value)


class Mixed(Plain, Tenfold):
    pass


def test_watching_one_class_hides_no_method_from_its_subclass():
    assert_traceable(nn.Sequential(Plain(), Mixed(), Plain()), (torch.ones(2),), tracer=trace)
    assert_traceable(nn.Sequential(Mixed(), Plain()), (torch.ones(2),), tracer=trace)


def test_an_assignment_of_the_same_value_past_the_class_is_kept():
    model = Around(lambda self, x: nn.Module.__setattr__(self, "count", 0) or x + 1, count=0)
    traced = trace(model, (torch.ones(2),))
    model.count = 5
    traced(torch.ones(2))
    assert model.count == 0


def test_a_function_that_is_replaced_between_traces_is_the_one_that_runs(monkeypatch):
    model, x = Around(lambda self, x: x * random.randint(2, 9)), torch.ones(2)
    trace(model, (x,))
    monkeypatch.setattr(random, "randint", lambda low, high: high)
    assert trace(model, (x,))(x).tolist() == [9, 9]


def convolved(body):
    return Around(body, conv=nn.Conv2d(4, 4, 3)), torch.randn(2, 4, 5, 5)


def test_a_convolution_is_computed_once():
    model, x = convolved(lambda self, x: self.conv(self.conv(x).relu_()))
    with torch.profiler.profile() as profile:
        trace(model, (x,))
    assert [event.name for event in profile.events()].count("aten::conv2d") == 2


def penalty(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.conv(x).square().sum(), x, create_graph=True)[0]


def in_half_precision(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.conv(x)


def without_gradients(self, x):
    with torch.no_grad():
        target = self.conv(x)
    return self.conv(x), target


def mapped(self, x):
    return torch.vmap(lambda each: self.conv(each))(x)


@pytest.mark.parametrize("body", [penalty, in_half_precision, without_gradients, mapped])
def test_a_convolution_is_right_in_any_setting(body):
    model, x = convolved(body)
    assert_traceable(model, (x,), tracer=trace)


@pytest.mark.parametrize("changed", ["input", "weight", "its memory"])
def test_the_comparison_sees_hidden_state_through_a_convolution(changed):
    calls = functools.lru_cache(lambda _: None)  # whose count no snapshot reaches

    def body(self, x):
        calls(0)
        scale = 1.0 + calls.cache_info().hits
        if changed == "weight":
            self.conv.weight.data.mul_(scale)
        elif changed == "its memory":
            self.conv.weight.data = self.conv.weight.data * scale
        return self.conv(x * scale if changed == "input" else x)

    model, x = convolved(body)
    with pytest.raises(TraceError, match="does not do what the model does"):
        trace(model, (x,))
