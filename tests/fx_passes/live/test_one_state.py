"""A model, its traced module and the results of passes have one state, whichever of them is changed."""

import copy
import pickle
import types

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes import trace

X = torch.linspace(-2, 2, 12).reshape(4, 3)


class Block(nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.fc, self.drop, self.gain = nn.Linear(3, 3), nn.Dropout(1.0), gain
        self.register_buffer("trail", torch.ones(3))

    def reset(self):
        self.trail = torch.zeros(3)

    def forward(self, x):
        y = self.fc(x) * self.gain + self.trail
        return y + self.drop(y)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(3, 2)
        self.scale = nn.Parameter(torch.ones(2))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        tl.assert_shape(x, "batch 3")
        return self.head(self.block(x - self.mean)).tanh() * self.scale


def others_weights(module):
    return {key: value + 1 for key, value in module.state_dict().items()}


CHANGES = {
    "eval": lambda module: module.eval(),
    "eval of a part": lambda module: module.block.eval(),
    "cast": lambda module: module.double(),
    "buffer": lambda module: setattr(module, "mean", torch.ones(3)),
    "parameter": lambda module: setattr(module, "scale", nn.Parameter(torch.full((2,), 3.0))),
    "inner buffer": lambda module: setattr(module.block, "trail", torch.arange(3.0)),
    "assigned weights": lambda module: module.load_state_dict(others_weights(module), assign=True),
    "copied weights": lambda module: module.load_state_dict(others_weights(module)),
    "layer": lambda module: setattr(module, "head", nn.Linear(3, 2)),
    "inner layer": lambda module: setattr(module.block, "fc", nn.Linear(3, 3)),
    "hook": lambda module: module.register_forward_hook(lambda _, args, result: result * 2),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: (args[0] + 1,)),
    "hook on a layer": lambda module: module.head.register_forward_hook(lambda _, args, result: -result),
}
PASSES = {
    "prove_guards": fx_passes.prove_guards,
    "optimize": fx_passes.optimize,
    "strip_guards": fx_passes.strip_guards,
    "lower_guards": fx_passes.lower_guards,
    "lowered for export": lambda traced: fx_passes.lower_guards(traced, "export"),
    "two passes": lambda traced: fx_passes.strip_guards(fx_passes.hoist_guards(traced)),
}


def agree(first, second):
    x = X.to(first.mean.dtype)
    assert_close((second(x), second.state_dict()), (first(x), first.state_dict()))
    assert first.training == second.training


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_and_its_traced_module(change, side):
    model = Policy()
    pair, before = (model, trace(model, (X,))), model(X)
    CHANGES[change](pair[side])
    agree(*pair)
    assert change == "cast" or not model(X).equal(before)


@pytest.mark.parametrize(
    "tracer", [fx.symbolic_trace, lambda model: trace(model, (X,))], ids=["stock", "ours"]
)
@pytest.mark.parametrize("name", PASSES)
def test_the_input_and_the_result_of_a_pass(name, tracer):
    for change in CHANGES.values():
        for side in (0, 1):
            traced = tracer(Policy())
            pair = traced, PASSES[name](traced)
            change(pair[side])
            agree(*pair)


def test_methods_and_a_swapped_block():
    model = Policy()
    traced = trace(model, (X,))
    traced.block.reset()
    agree(model, traced)
    model.block = Block(gain=5.0)
    agree(model, traced)
    model.block = nn.Tanh()
    with pytest.raises(tl.GuardError, match=r"self\.block is of class Block, but it is a Tanh"):
        traced(X)


@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
def test_a_hook_that_the_graph_cannot_run_raises_until_it_is_removed(register):
    model = Policy()
    traced = trace(model, (X,))
    with (
        getattr(model.block, register)(lambda *args: None),
        pytest.raises(tl.GuardError, match=r"self\.block.* hook"),
    ):
        traced(X)
    agree(model, traced)


def test_a_hook_that_was_traced_and_a_global_one():
    model = Policy()
    handle = model.register_forward_hook(lambda module, args, result: result * 2)
    traced = trace(model, (X,))
    agree(model, traced)
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        with pytest.raises(tl.GuardError, match="global forward hooks"):
            traced(X)
        with pytest.raises(fx.proxy.TraceError, match="global module hook"):
            trace(model, (X,))
    handle.remove()
    with pytest.raises(tl.GuardError, match="hook"):
        traced(X)


def test_torchs_own_global_hooks_may_watch():
    from torch.utils.flop_counter import FlopCounterMode

    traced = trace(Policy(), (X,))
    with FlopCounterMode(display=False) as counter:
        traced(X)
    assert counter.get_total_flops() == 2 * 4 * (9 + 6)


def test_a_container_that_grows_or_shrinks():
    for change in (lambda model: model.append(nn.Tanh()), lambda model: model.append(model.pop(0))):
        model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
        traced = trace(model, (X,))
        change(model)
        with pytest.raises(tl.GuardError, match=r"keys|layers"):
            traced(X)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise, self.act = 3.0, nn.Tanh()

    def train(self, mode=True):
        self.noise = 3.0 if mode else 0.0
        return super().train(mode)

    def forward(self, x):
        return self.act(x) + self.noise + self.training


@pytest.mark.parametrize(
    "then", [lambda m: m, fx_passes.optimize, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_the_graph_follows_the_mode_and_what_train_sets(then):
    model = Noisy()
    traced = then(trace(model, (X,)))
    for mode in (False, True, False):
        assert_close(traced.train(mode)(X), X.tanh() + 4 * mode)
    direct = trace(model.train(), (X,))
    code = direct.code
    model.eval()
    assert direct.code != code
    assert_close(fx.Interpreter(direct).run(X), X.tanh())


def test_copied_together_they_stay_together_and_apart_from_the_originals():
    model = Policy()
    traced, before = trace(model, (X,)), model(X)
    twin, traced_twin = copy.deepcopy((model, traced))
    twin.block.gain, twin.mean = 7.0, torch.ones(3)
    agree(twin, traced_twin)
    assert_close(traced(X), before)


def test_what_is_added_or_deleted_for_the_graph_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    traced, before = trace(model, (X,)), model(X)
    traced.add_submodule("extra", nn.Linear(3, 3))
    traced.register_buffer("shift", torch.ones(3))
    (node,) = traced.graph.find_nodes(op="call_module", target="1")
    node.target = "extra"
    traced.delete_all_unused_submodules()
    traced.recompile()
    assert_close(model(X), before)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    for module in (
        traced,
        copy.deepcopy(traced),
        pickle.loads(pickle.dumps(traced)),
        fx_passes.optimize(traced),
    ):
        assert_close(module(X), traced.extra(model[0](X)))
        assert set(module.state_dict()) == {"shift", "0.weight", "0.bias", "extra.weight", "extra.bias"}
    assert traced.double().shift.dtype == traced.extra.weight.dtype == model[0].weight.dtype == torch.float64


def test_a_module_that_is_traced_again_still_follows():
    model = Noisy()
    again = trace(nn.Sequential(trace(model, (X,))), (X,))
    model.noise = 7.0
    assert_close(again(X), model(X))
    assert_close(again.eval()(X), X.tanh())
    assert not model.training


def test_functional_call():
    model = Policy()
    traced, weights = trace(model, (X,)), others_weights(model)
    assert_close(*(torch.func.functional_call(module, weights, X) for module in (traced, model)))


def test_a_lowered_module_follows_numbers_and_is_saved_with_them():
    model = Policy().eval()
    lowered = {
        target: fx_passes.lower_guards(trace(model, (X,)), target) for target in ("fx", "script", "export")
    }
    model.block.gain = 0.5
    expected = model(X)
    assert_close([module(X) for module in lowered.values()], [expected] * 3)
    saved = [
        pickle.loads(pickle.dumps(lowered["fx"])),
        torch.jit.script(lowered["script"]),
        torch.export.export(lowered["export"], (X,)).module(),
    ]
    model.block.gain = 9.0
    assert_close([module(X) for module in saved], [expected] * 3)
    model.block.register_forward_hook(lambda *args: None)
    for use in (lambda module: module(X), pickle.dumps):
        with pytest.raises(AssertionError, match="hook"):
            use(lowered["fx"])


class Powered(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(power=2, table=torch.arange(3))

    def forward(self, x):
        return x.long() * 2**self.config.power + self.config.table


def test_a_script_is_made_with_the_values_and_types_of_a_config_object():
    model = Powered()
    lowered = fx_passes.lower_guards(trace(model, (X,)), "script")
    model.config.power = 3
    assert_close(torch.jit.script(lowered)(X), model(X))
    model.config.power = 0.5
    with pytest.raises(tl.GuardError, match=r"(?s)config\.power.*lower the module again"):
        torch.jit.script(lowered)
