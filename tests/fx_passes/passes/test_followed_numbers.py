"""A proof takes nothing from the current value of a number without guarding it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes._graph.rewrite import rewritten

X = torch.linspace(0, 1, 8).reshape(2, 4)


class Model(nn.Module):
    def __init__(self, body, value):
        super().__init__()
        self.body, self.first, self.second = body, value, value
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        tl.assert_matches(x, tl.Spec("batch 4", dtype=torch.float32))
        self.body(self, x)
        return x + 1


def optimized(body, value):
    model = Model(body, value)
    lean = fx_passes.optimize(fx_passes.trace(model, (X,)))
    assert_close(lean(X), X + 1)
    return model, lean


def for_both(check):
    return lambda model, x: [check(x, value) for value in (model.first, model.second)]


def enough_rows(x, least):
    assert x.shape[0] >= least


@pytest.mark.parametrize(
    ("check", "before", "after"),
    [
        (lambda x, k: tl.assert_matches(x.int() + k, tl.Spec(dtype=torch.int32)), 1, 1.5),
        (lambda x, k: tl.assert_matches(x.int() * k, tl.Spec(dtype="floating")), 1.5, 1),
        (lambda x, k: tl.assert_in_range(x, k, None), 0.0, 0.5),
        (lambda x, k: tl.assert_finite(x / k), 2.0, 0.0),
        (lambda x, k: tl.assert_shape(x, (None, k)), 4, 5),
        (enough_rows, 1, 3),
    ],
)
def test_a_guard_is_not_lost_to_a_number_that_changes(check, before, after):
    model, lean = optimized(for_both(check), before)
    model.second = after
    with pytest.raises(tl.GuardError):
        lean(X)


def test_two_answers_that_agree_are_no_repeat():
    def body(model, x):
        assert model.left(x).shape[1] == 4
        assert model.right(x).shape[1] == 4

    model, lean = optimized(body, 0)
    model.right = nn.Linear(4, 5)
    with pytest.raises(tl.GuardError):
        lean(X)


def test_what_no_proof_needs_may_change():
    def body(model, x):
        tl.assert_in_range(x, None, model.first)
        tl.assert_in_range(x, None, model.first)
        tl.assert_matches(model.left(x * model.second), tl.Spec("batch 4", dtype="floating"))

    model = Model(body, 1)
    model.left.updates = 0
    lean = fx_passes.optimize(fx_passes.trace(model, (X,)))
    assert len(lean.meta["optimize"].proved) == 2
    model.first, model.second, model.left.updates = 1.5, 0.5, 1
    assert_close(lean(X), X + 1)


class Cropping(nn.Module):
    width = 2

    def train(self, mode=True):
        self.width = 3 if mode else 2
        return super().train(mode)

    def forward(self, x):
        kept = tl.assert_shape(x, "batch 4").narrow(1, 0, self.width)
        return tl.assert_shape(kept, (None, 3 if self.training else 2))


def test_a_pass_works_out_the_other_mode_without_entering_it():
    model, seen = Cropping().eval(), set()
    traced = fx_passes.trace(model, (X,))
    rewritten(traced, lambda _: seen.add((model.training, model.width)))
    assert seen == {(False, 2)}
    lean = fx_passes.optimize(traced)
    assert [lean.train(mode)(X).shape[1] for mode in (True, False)] == [3, 2]
