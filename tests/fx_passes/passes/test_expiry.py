"""A proof stays true, or says that it has expired."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fx_passes
import tensorlike as tl

X = torch.linspace(-2, 2, 24).reshape(2, 3, 4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv1d(3, 2, 1), nn.LeakyReLU(0.1)
        self.table = nn.Parameter(torch.ones(4, 5))

    def forward(self, x):
        tl.assert_matches(x, tl.Spec("batch 3 4", dtype=torch.float32))
        return tl.assert_shape(self.act(self.conv(x)) @ self.table, "batch 2 5") * 2


def resize(parameter, *shape):
    parameter.data = torch.ones(shape)


BREAKING = {
    "another width": lambda m: setattr(m, "conv", nn.Conv1d(3, 7, 1)),
    "another class": lambda m: setattr(m, "act", nn.Flatten(0, 1)),
    "a setting": lambda m: setattr(m.conv, "stride", (2,)),
    "a weight's shape": lambda m: (resize(m.conv.weight, 7, 3, 1), resize(m.conv.bias, 7)),
    "a parameter's shape": lambda m: resize(m.table, 4, 6),
    "a hook": lambda m: m.conv.register_forward_hook(lambda module, args, result: result[:, :1]),
    "a pre-hook": lambda m: m.act.register_forward_pre_hook(lambda module, args: args[0][:, :1]),
    "forward": lambda m: setattr(m.act, "forward", lambda x: x[:, :1]),
}
TRACERS = pytest.mark.parametrize(
    "tracer", [fx.symbolic_trace, lambda model: fx_passes.trace(model, (X,))], ids=["stock", "ours"]
)
COPIES = [lambda module: module, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]


@TRACERS
@pytest.mark.parametrize("transform", [fx_passes.prove_guards, fx_passes.hoist_guards, fx_passes.optimize])
def test_a_change_that_a_proof_did_not_foresee(transform, tracer):
    for change in BREAKING.values():
        for duplicate in COPIES:
            lean = duplicate(transform(tracer(Encoder())))
            assert len([guard for guard in fx_passes.list_guards(lean) if not guard.assumed]) == 1
            assert [lean(X).shape for _ in range(3)] == [(2, 2, 5)] * 3
            change(lean)
            with pytest.raises(
                tl.GuardError, match=r"a proof has expired: it holds only if self\..*\n.*run the pass again"
            ):
                lean(X)


@TRACERS
def test_an_equal_layer_and_new_weights_keep_the_proof(tracer):
    traced = tracer(Encoder())
    lean = fx_passes.optimize(traced)
    traced.conv = nn.Conv1d(3, 2, 1, bias=False)
    traced.load_state_dict({key: value + 1 for key, value in traced.state_dict().items()}, assign=True)
    assert_close(lean(X), traced(X))


def test_a_proof_of_a_check_obeys_the_level_and_is_stripped_with_the_checks():
    lean = fx_passes.prove_guards(fx.symbolic_trace(Encoder()))
    BREAKING["a hook"](lean)
    assert fx_passes.strip_guards(lean)(X).shape == (2, 1, 5)
    with tl.set_level("off"):
        assert lean(X).shape == (2, 1, 5)


def test_a_repeated_guard_on_values_minds_the_layer_between():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Threshold(0, -9)

        def forward(self, x):
            y = self.act(tl.assert_in_range(tl.assert_is_tensor_like(x), -2, 2))
            return y + tl.assert_in_range(x, -2, 2)

    lean = fx_passes.prove_guards(fx.symbolic_trace(Model()))
    assert len(lean.meta["prove_guards"].proved) == 1
    lean.act.inplace = True
    with pytest.raises(tl.GuardError, match="inplace"):
        lean(X.clone())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.temperature, self.steps = 2, 1, 0

    def forward(self, x):
        tl.assert_shape(x, "batch 3 4")
        self.steps += 1
        y = (x / self.temperature + self.steps).view(len(x), 3, self.heads, 4 // self.heads)
        return tl.assert_shape(y, "batch 3 2 2")


def test_a_proof_rests_on_a_size_of_the_model_but_not_on_a_rate():
    model = Tempered()
    lean = fx_passes.optimize(fx_passes.trace(model, (X,)))
    assert any("batch 3 2 2" in text for text in lean.meta["optimize"].proved)
    for model.temperature in (1, 0.5, 0.25):
        assert_close(lean(X).flatten(2), X / model.temperature + model.steps)
    model.heads = 4
    with pytest.raises(tl.GuardError, match=r"self\.heads is 2, but it is 4"):
        lean(X)


@TRACERS
@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.act, "negative_slope", 0.9),
        lambda m: setattr(m, "act", nn.Tanh()),
        lambda m: setattr(m, "conv", nn.Identity()),
        lambda m: m.conv.register_forward_hook(lambda *args: None),
    ],
)
@torch.no_grad()
def test_reuse_of_storage_expires_too(tracer, change):
    traced, x = tracer(Encoder()), X.clone()
    reusing = fx_passes.reuse_storage(traced)
    assert_close(reusing(x), traced(x))
    change(traced)
    with tl.set_level("off"), pytest.raises(tl.GuardError, match="reuse of storage has expired"):
        reusing(x)
    assert_close(x, X)


class Tagged(torch.Tensor):
    tag = "plain"


class Pooling(torch.Tensor):
    def tanh(self):
        return self.as_subclass(torch.Tensor)[:, :1]


class Pools:
    tanh = Pooling.tanh


class PoolingByMixin(Pools, torch.Tensor):
    pass


@pytest.mark.parametrize("is_field", [False, True])
def test_a_proof_does_not_hold_for_a_tensor_with_operations_of_its_own(is_field):
    def function(given):
        x = tl.assert_is_tensor_like(given["x"] if is_field else given)
        return tl.assert_shape(tl.assert_shape(x, "batch 3 4").tanh(), "batch 3 4")

    def given(kind):
        return {"x": X.as_subclass(kind)} if is_field else X.as_subclass(kind)

    lean = fx_passes.optimize(fx.symbolic_trace(function))
    assert len(lean.meta["optimize"].proved) == 1 and lean(given(Tagged)).shape == X.shape
    with pytest.raises(tl.GuardError, match="Pooling has operations of its own"):
        lean(given(Pooling))
    with pytest.raises(tl.GuardError, match="PoolingByMixin has operations of its own"):
        lean(given(PoolingByMixin))


def test_a_module_that_has_run_often_still_calls_each_later_hook():
    model, seen = Encoder(), []
    lean = fx_passes.optimize(fx_passes.trace(model, (X,)))
    for _ in range(4):
        assert_close(lean(X), model(X))
    with FlopCounterMode(display=False) as counter:  # whose hooks are global
        lean(X)
    assert any(name.endswith("conv") or name == "Conv1d" for name in counter.get_flop_counts())
    model.conv.register_forward_hook(lambda *_: seen.append("conv"))
    with tl.set_level("off"):
        lean(X)
    assert seen == ["conv"]
