"""Whether two things are one object is assumed, however the model asks."""

import copy
import operator
import pickle
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import trace
from tests.fx_passes.tracer.support import Net, assumptions, each

X = torch.ones(4, 6)
DEFAULT = torch.zeros(4, 6)


def in_a_dict(x):
    batch = {"inner": {"state": x.float()}}
    return x + (batch["inner"]["state"] is x)


def in_a_list(x):
    pair = [x, x.float()]
    return x + (pair[0] is pair[1])


def in_a_namespace(x):
    step = types.SimpleNamespace(state=x.float())
    return x + (step.state is x)


def in_a_loop(x):
    candidates = [x + 1, x.float()]
    return x + any(each is x for each in candidates)


def by_ids_on_two_lines(x):
    first = id(x)
    second = id(x.float())
    return x + (first == second)


def as_a_key(x):
    bonus = {x: 1}
    return x + bonus.get(x.float(), 0)


@each(
    in_a_dict,
    in_a_list,
    in_a_namespace,
    in_a_loop,
    by_ids_on_two_lines,
    as_a_key,
    lambda x: x + (x.float() is x) * len(x),
    lambda x: x + operator.is_(x, x.float()),
    lambda x: x + len({x, x.float()}),
    lambda x: x + len({x, *[x + n for n in range(10)], x.float()}),
)
@pytest.mark.parametrize("inputs", [(X, X.long()), (X.long(), X)])
def test_tensors(function, inputs):
    traced = trace(function, inputs[:1])
    assert_close(traced(inputs[0] * 2), function(inputs[0] * 2))
    with pytest.raises(tl.GuardError):
        traced(inputs[1])


def test_a_global_tensor():
    traced = trace(lambda x: x + (x is DEFAULT), (X,))
    assert_close(traced(X), X)
    with pytest.raises(tl.GuardError):
        traced(DEFAULT)


def test_a_marker_costs_no_assumption():
    assert not assumptions(trace(lambda x, y: x + y if x is not Ellipsis else y, (X, X + 1)))


@each(
    lambda self, x: self.other(x) + (self.fc is self.other),
    lambda self, x: self.other(x) + (self.fc != self.other),
    lambda self, x: self.other(x) + (self.other in [self.fc]),
    lambda self, x: self.other(x) + len({self.fc, self.other}),
    lambda self, x: self.other(x) + (id(self.fc) == id(self.other)),
)
def test_two_layers_become_one(function):
    model = Net(function, other=nn.Linear(6, 6))
    traced = trace(model, (X,))
    model.other = nn.Tanh()
    for each_copy in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_close([each_copy(X) for _ in range(3)], [model(X)] * 3)
        each_copy.other, before = each_copy.fc, each_copy.other
        with pytest.raises(tl.GuardError, match="is another object than"):
            each_copy(X)
        each_copy.other = before


def test_two_configs_become_one():
    model = Net(lambda self, x: x + (self.ours is self.theirs), ours={}, theirs={})
    traced = trace(model, (X,))
    assert_close(pickle.loads(pickle.dumps(traced))(X), X)
    model.theirs = model.ours
    with pytest.raises(tl.GuardError, match="is another object than"):
        traced(X)
