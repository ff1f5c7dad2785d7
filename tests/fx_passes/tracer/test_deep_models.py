"""What every layer of a deep model does is not paid for once for each pair of layers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx_passes import trace
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.scope import Scope
from tensorlike import GuardError


class Checks(nn.Module):
    def forward(self, x):
        assert x.dim() == 2
        torch._assert(x.shape[1] == 3, "three columns")
        if x.shape[0] > 100:
            raise ValueError("too many rows")
        return x + 1


class Clips(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x / 2
        return x - 1


class Returns(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x / 2 - 1
        return x + 1


class EitherWay(nn.Module):
    def forward(self, x):
        assert x.sum() > 0 or x.abs().sum() < 100
        return x - 1


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))
    return calls


def layers(kind, depth):
    return nn.Sequential(*(kind() for _ in range(depth)))


def test_a_check_in_every_layer_takes_no_more_runs_in_a_deeper_model(monkeypatch):
    runs, scopes = counted(monkeypatch, PathRecorder, "execute"), counted(monkeypatch, Scope, "open")
    trace(layers(Checks, 4), (torch.ones(2, 3),), paths="all")
    few = len(runs)
    traced = trace(layers(Checks, 12), (torch.ones(2, 3),), paths="all")
    assert len(runs) == 2 * few
    assert scopes == []
    assert "it raises ValueError: too many rows" in traced.meta["unexplored"].values()
    with pytest.raises(GuardError, match="101"):
        traced(torch.ones(101, 3))


@pytest.mark.parametrize("kind", [Clips, Returns, EitherWay])
def test_a_side_that_gives_a_result_is_followed_in_every_layer(kind):
    model = layers(kind, 7)
    traced = trace(model, (torch.full((2, 3), 10.0),), paths="all")
    for value in (-2.0, 0.5, 4.5, 60.0):
        assert_close(traced(x := torch.full((2, 3), value)), model(x))


def test_the_model_is_walked_no_more_often_for_a_branch_in_every_layer(monkeypatch):
    visits, counts = counted(monkeypatch, Snapshot, "_visit_module"), []
    for depth in (3, 9):
        trace(layers(Clips, depth), (torch.full((2, 3), 1e4),), also=[(-torch.ones(2, 3),)])
        counts.append(len(visits) / (depth + 1))
        visits.clear()
    assert counts[0] == counts[1]


class Replaces(nn.Module):
    def forward(self, x):
        if x[0] > 0:
            x = x * 2
        self.latest = {"count": 0}
        if x[1] > 0:
            self.latest["count"] += 1
        return x + self.latest["count"]


def test_a_branch_sees_what_the_model_has_gained_since_the_one_before():
    model = Replaces()
    model.latest = {"count": 0}
    eager, traced = copy.deepcopy(model), trace(model, (torch.ones(2),), paths="all")
    for x in torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]]):
        assert_close(traced(x), eager(x))
        assert model.latest == eager.latest
