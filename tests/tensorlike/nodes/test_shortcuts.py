"""A guarded graph from the stock tracer takes shortcuts, and still behaves as FX's own code would."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

import fx_passes
import tensorlike as tl

X = torch.tensor([[-1.0, 2.0]])


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.ReLU())

    def forward(self, state):
        dims = tl.Dims()
        dims.check(state, "batch 2")
        return dims.check(self.body(state), "batch 2")


class Doubling(nn.Module):
    def forward(self, x):
        return torch.cat([x, x])


@pytest.fixture(
    params=[lambda module: module, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def traced(request):
    return request.param(fx.symbolic_trace(Policy()))


def test_a_call_needs_neither_a_search_for_a_layer_nor_the_matcher(traced, monkeypatch):
    assert "_tl_" not in traced.code
    monkeypatch.delattr(nn.Module, "__getattr__")
    monkeypatch.delitem(type(traced).forward.__globals__, "tensorlike__nodes_match")
    assert traced(X).tolist() == [[0.0, 2.0]]


def test_the_guards_judge_a_layer_that_is_swapped_in(traced):
    traced.body.add_module("0", Doubling())
    with pytest.raises(tl.GuardError, match=r"batch is 1, set by state"):
        traced(X)
    with tl.set_level("off"):
        assert len(traced(X)) == 2


def test_a_function_or_a_wrapper_can_take_the_place_of_a_layer(traced):
    delattr(traced.body, "0")
    setattr(traced.body, "0", torch.neg)
    assert torch.equal(traced(X), -X)
    traced.body = torch.compile(nn.Sequential(nn.Identity()), backend="eager")  # which forwards attributes
    assert torch.equal(traced(X), X)


def test_our_own_tracer_takes_it_as_a_model(traced):
    for model in (traced, fx_passes.lower_guards(traced)):
        again = fx_passes.trace(model, (X,))
        assert again(X.repeat(2, 1)).tolist() == [[0.0, 2.0]] * 2
        with pytest.raises(AssertionError, match="batch, 2"):
            again(X.t())


def test_hooks_run(traced):
    traced.get_submodule("body.0").register_forward_hook(lambda _, __, result: result + 1)
    assert traced(X).tolist() == [[1.0, 3.0]]


def test_an_edit_keeps_the_shortcuts_and_a_graph_is_saved_as_a_plain_one(traced):
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert "_tl_is_unwatched" in type(traced).forward.__code__.co_names
    saved = pickle.dumps(fx.symbolic_trace(lambda x: tl.assert_rank(x, 1)).graph)
    assert type(pickle.loads(saved)) is fx.Graph


def test_a_graph_without_guards_is_left_alone():
    assert fx.GraphModule.recompile.__code__.co_filename == fx.graph_module.__file__
    plain = fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    assert not [name for name in type(plain).forward.__globals__ if name.startswith("_tl_")]
    assert type(plain.graph) is fx.Graph and type(plain).recompile is fx.GraphModule.recompile
