"""A number that is annealed through NumPy or a legacy constructor is followed."""

import pickle

import numpy as np
import pytest
import torch
from numpy import mean
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, optimize, trace
from tests.fx_passes.tracer.support import Net, agrees, each

X = torch.ones(4, 6)
KNOTS = np.array([0.0, 0.4, 1.0])


def scheduled(function):
    return Net(lambda self, x: tl.assert_shape(x * function(self.rate), "b 6"), rate=0.5)


@each(
    lambda v: np.clip(v, 0, 1),
    lambda v: np.clip(v, a_min=0.4, a_max=None),
    lambda v: np.minimum(v, 1) + np.maximum(0.4, v),
    lambda v: np.interp(v, KNOTS, [3, 4, 0]),
    lambda v: np.mean([v, 2 * v, 1]),
    lambda v: mean((v, 1)),
    lambda v: np.log1p(v) + np.abs(v - 1),
    lambda v: np.float32(v),
    lambda v: torch.FloatTensor([v]),
    lambda v: torch.Tensor([[v, 1, 2, 3, 4, v]]),
)
def test_a_schedule_is_followed(function):
    model = scheduled(function)
    traced = trace(model, (X,))
    lean, loaded = optimize(traced), pickle.loads(pickle.dumps(traced))
    again = torch.fx.Transformer(traced).transform()
    for model.rate in (0.3, 2.0, 1):
        loaded.rate = model.rate
        assert_close([traced(X), lean(X), loaded(X), again(X)], [model(X)] * 4)


@each(
    lambda v: np.clip(v, 0, 1),
    lambda v: np.interp(v, KNOTS, [3, 4, 0]),
    lambda v: np.float32(v) * np.log1p(v),
)
def test_a_schedule_can_be_deployed(function):
    model = scheduled(function)
    traced = trace(model, (X,))
    assert_close(pickle.loads(pickle.dumps(lower_guards(traced)))(X), model(X))
    assert_close(torch.export.export(lower_guards(traced, "export"), (X,)).module()(X), model(X))


def test_torchscript_takes_a_bound_and_no_other_function():
    traced = trace(scheduled(lambda v: np.clip(v, 0, 1)), (X,))
    assert_close(torch.jit.script(lower_guards(traced, "script"))(X), X / 2)
    with pytest.raises(tl.SpecError, match=r"numpy\.log1p"):
        lower_guards(trace(scheduled(np.log1p), (X,)), "script")


def test_a_bounded_count_keeps_its_type():
    model = Net(lambda self, x: x.long() * np.minimum(self.steps, 10), steps=3)
    traced = trace(model, (X,))
    model.steps = 20
    assert_close(traced(X), model(X))
    model.steps = 20.0
    with pytest.raises(tl.GuardError, match="steps"):
        traced(X)


def test_a_size_in_a_legacy_constructor_stays_dynamic():
    agrees(lambda x: x + torch.Tensor([x.shape[0]]), (X,), (X[:2],))


def test_an_array_is_still_assumed():
    model = scheduled(lambda v: torch.as_tensor(np.linspace(0, v, 6)))
    traced = trace(model, (X,))
    assert_close(traced(X), model(X))
    model.rate = 0.3
    with pytest.raises(tl.GuardError, match="rate"):
        traced(X)
