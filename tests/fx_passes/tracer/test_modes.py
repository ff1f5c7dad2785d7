import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlike as tl
from fx_passes import list_guards, strip_guards, trace
from tests.fx_passes.tracer.support import Net, agrees, each, sequences

X = torch.ones(4, 6)


def two_ways(self, x):
    return tl.assert_finite(x).sin() if self.training else tl.assert_finite(x).cos()


def briefly_in_eval(self, x):
    was_training = self.drop.training
    self.drop.eval()
    y = self.drop(x)
    self.drop.train(was_training)
    return y + self.drop(x)


@pytest.mark.parametrize("training", [True, False])
@each(
    two_ways,
    briefly_in_eval,
    lambda self, x: self.drop(x),
    lambda self, x: F.dropout(x, 0.5, self.training),
    lambda self, x: x * 2 if self.drop.training is True else x,
    lambda self, x: F.batch_norm(x.mT, self.total, self.total + 1, training=self.training),
)
def test_both_modes_work_whichever_was_traced(function, training):
    agrees(Net(function, drop=nn.Dropout()).train(training), *sequences()[:2])


class Frozen(Net):
    def train(self, mode=True):
        super().train(mode)
        self.inner.eval()
        return self


def test_a_models_own_train_is_followed():
    agrees(Frozen(lambda self, x: two_ways(self, self.inner(x)), inner=Net(two_ways)), (X,))


def test_a_mixture_of_modes_that_was_not_traced_raises():
    traced = trace(Net(lambda self, x: two_ways(self, self.inner(x)), inner=Net(two_ways)), (X,))
    traced.inner.eval()
    with pytest.raises(tl.GuardError, match=r"inner\.training"):
        traced(X)


def test_a_mode_that_cannot_be_traced_raises_only_when_it_is_used():
    traced = trace(Net(lambda self, x: x * x.numpy().sum() if self.training else x + 1).eval(), (X,))
    with pytest.raises(tl.GuardError, match=r"no graph for train\(\).*numpy"):
        traced.train()(X)
    assert traced.eval()(X).equal(X + 1)


def test_our_passes_transform_both_graphs():
    traced = trace(Net(two_ways), (X,))
    stripped = strip_guards(traced)
    for mode, expected in ((False, X.cos()), (True, X.sin())):
        assert stripped.train(mode)(X).equal(expected)
        assert all(guard.assumed for guard in list_guards(stripped))
        assert not all(guard.assumed for guard in list_guards(traced.train(mode)))


def with_tanh(traced):
    for node in traced.graph.nodes:
        if node.target in ("sin", "cos"):
            node.target = "tanh"
    traced.recompile()
    return traced


@pytest.mark.parametrize(
    "then", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), strip_guards]
)
def test_an_outside_edit_of_one_graph_is_not_lost(then):
    traced = then(with_tanh(trace(Net(two_ways), (X,))))
    with pytest.raises(tl.GuardError, match="only the other one has been edited"):
        traced.eval()(X)
    assert traced.train()(X).equal(X.tanh())
    assert with_tanh(traced.eval())(X).equal(X.tanh())
    assert traced.train()(X).equal(X.tanh())


def test_an_edit_serves_both_modes_where_one_graph_does():
    traced = with_tanh(trace(Net(lambda self, x: x.sin()), (X,)))
    assert traced.eval()(X).equal(X.tanh())


def test_a_stock_tools_copy_of_one_graph_raises_in_the_other_mode():
    traced = trace(Net(two_ways), (X,))
    for other in (torch.fx.Transformer(traced).transform(), torch.fx.symbolic_trace(traced)):
        assert other(X).equal(X.sin())
        with pytest.raises(tl.GuardError, match="training"):
            other.eval()(X)
