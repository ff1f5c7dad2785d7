"""Code that a leaf gains after tracing, and that changes the model's state in the middle of a call."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, optimize, strip_guards, trace
from tests.fx_passes.tracer.support import Net
from tests.support import reloaded

X = torch.linspace(-2, 2, 24).reshape(4, 6)
GAIN = 1.0


def configuration(rate):
    return types.SimpleNamespace(rate=rate)


def net(body, **members):
    return Net(body, scale=1.0, is_on=True, shift=torch.ones(6), config=configuration(1.0), **members)


def scaled(self, x):
    return self.fc(x) * self.scale


def scaled_twice(self, x):
    return self.fc(x * self.scale) * self.scale


def double(model):
    model.scale *= 2


class Acting(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        self.act()
        return x


def assign_forward(layer, act):
    forward = layer.forward
    layer.forward = lambda x: (act(), forward(x))[1]


WAYS = {
    "hook": lambda model, act: model.fc.register_forward_hook(lambda *_: act()),
    "pre-hook": lambda model, act: model.fc.register_forward_pre_hook(lambda *_: act()),
    "swap": lambda model, act: setattr(model, "fc", nn.Sequential(model.fc, Acting(act))),
    "forward": lambda model, act: assign_forward(model.fc, act),
    "parametrization": lambda model, act: parametrize.register_parametrization(model.fc, "bias", Acting(act)),
}
FORMS = {
    "traced": lambda traced: traced,
    "optimized": optimize,
    "stripped": strip_guards,
    "lowered": lower_guards,
    "copied": copy.deepcopy,
    "reloaded": lambda traced: pickle.loads(pickle.dumps(traced)),
}


def refusal(label, layer="fc"):
    return pytest.raises(tl.GuardError, match=rf"(?s){label} changed .* of self\.{layer},.*trace it again")


def assert_follows(module, model, change, run=None):
    twin = copy.deepcopy(model)
    for _ in range(3):
        module(X), twin(X)
    change(module), change(twin)
    for _ in range(3):
        assert_close((run or module)(X), twin(X))


@pytest.mark.parametrize("way", WAYS)
def test_a_number_that_is_first_read_after_the_layer_is_followed(way):
    model = net(scaled)
    assert_follows(trace(model, (X,)), model, lambda each: WAYS[way](each, lambda: double(each)))


@pytest.mark.parametrize("way", WAYS)
def test_a_number_that_was_read_before_the_layer_raises(way):
    model = net(scaled_twice)
    traced = trace(model, (X,))
    traced(X)
    WAYS[way](model, lambda: double(model))
    with refusal(r"self\.scale"):
        traced(X)


@pytest.mark.parametrize("form", FORMS)
def test_passes_and_copies_follow_a_number(form):
    model = net(scaled)
    module = FORMS[form](trace(model, (X,)))
    assert_follows(module, model, lambda each: WAYS["hook"](each, lambda: double(each)))


def test_an_expired_pass_whose_checks_are_off_still_watches_the_layer():
    def body(self, x):
        return tl.assert_shape(self.fc(tl.assert_shape(x, "n 6")), "n 6") * self.scale

    model = net(body)
    lean = optimize(trace(model, (X,)))
    with tl.set_level("off"):
        assert_follows(lean, model, lambda each: WAYS["hook"](each, lambda: double(each)))


def keeps_a_tensor(self, x):
    return self.shift + self.fc(x)


def keeps_the_config(self, x):
    config = self.config
    return self.fc(x) * config.rate


def stores_first(self, x):
    self.latest = x * 2
    return self.fc(x) + self.latest


def switched(self, x):
    y = self.fc(x)
    return y if self.is_on else -y


def buffered(self, x):
    return self.fc(x + self.total) + self.total


def amplified(self, x):
    return self.fc(x) * GAIN


def configured(self, x):
    return self.fc(x * self.config.rate) * self.config.rate


def moody(self, x):
    return self.fc(x * self.training) * (2 if self.training else 3)


CHANGES = {
    "is_on": (switched, lambda model: setattr(model, "is_on", False)),
    "scale": (scaled, lambda model: setattr(model, "scale", None)),
    "shift": (keeps_a_tensor, lambda model: setattr(model, "shift", model.shift + 1)),
    "total": (buffered, lambda model: setattr(model, "total", model.total + 1)),
    "config.rate": (configured, lambda model: setattr(model.config, "rate", 2.0)),
    "config(.rate)?": (keeps_the_config, lambda model: setattr(model, "config", configuration(2.0))),
    "latest": (stores_first, lambda model: setattr(model, "latest", X)),
    "training": (moody, lambda model: model.eval()),
}


@pytest.mark.parametrize("form", ["traced", "lowered", "reloaded"])
@pytest.mark.parametrize("name", CHANGES)
def test_what_the_graph_cannot_follow_is_named(name, form):
    body, change = CHANGES[name]
    module = FORMS[form](trace(net(body), (X,)))
    module.fc.register_forward_hook(lambda *_: (change(module), None)[1])
    with refusal(rf"self\.{name}"):
        module(X)


@pytest.mark.parametrize("form", ["traced", "lowered", "copied"])
def test_a_global(form, monkeypatch):
    module = FORMS[form](trace(net(amplified), (X,)))
    module.fc.register_forward_hook(lambda *_: monkeypatch.setitem(globals(), "GAIN", 2.5))
    with refusal("GAIN"):
        module(X)


def in_a_region(self, x):
    with torch.no_grad():
        return self.fc(x) * self.scale


@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_in_a_lowered_region(nested):
    model = net(in_a_region)
    lowered = lower_guards(trace(nn.Sequential(model) if nested else model, (X,)))
    with model.fc.register_forward_hook(lambda layer, args, result: -result):
        assert_close(lowered(X), model(X))
    WAYS["hook"](model, lambda: double(model))
    with pytest.raises(tl.GuardError, match=r"\.scale changed during the call of self(\[0\])?\.fc"):
        lowered(X)


def test_a_hook_that_was_traced_changes_a_number_in_a_lowered_region():
    model = net(in_a_region)
    WAYS["hook"](model, lambda: double(model))
    expected = model(X)
    model.scale /= 2
    assert_close(lower_guards(trace(nn.Sequential(model), (X,)))(X), expected)
    with pytest.raises(AssertionError, match=r"a hook changed self\.scale inside a region"):
        lower_guards(trace(model, (X,)))(X)


@pytest.mark.parametrize("target", ["fx", "export"])
def test_a_hook_that_changes_nothing_in_a_lowered_region(target):
    model = net(in_a_region)
    model.fc.register_forward_hook(negate)
    lowered = lower_guards(trace(model, (X,)), target=target)
    saved = reloaded(lowered) if target == "fx" else torch.export.export(lowered, (X,)).module()
    for module in (lowered, saved):
        assert_close(module(X), model(X))


def negate(layer, args, result):
    return -result


def test_a_layer_in_a_region_that_is_lowered_for_a_script():
    model = net(in_a_region)
    lowered = lower_guards(trace(model, (X,)), target="script")
    assert_follows(lowered, model, lambda each: WAYS["hook"](each, lambda: double(each)))


def test_a_layer_whose_node_has_a_type():
    model = net(scaled)
    traced = trace(model, (X,))
    traced.graph.find_nodes(op="call_module")[0].type = torch.Tensor
    traced.recompile()
    assert_follows(traced, model, lambda each: WAYS["hook"](each, lambda: double(each)))


def test_a_submodules_state_in_a_lowered_module():
    model = net(lambda self, x: buffered(self, x) * self.scale)
    lowered = lower_guards(trace(nn.Sequential(model), (X,)))
    with WAYS["hook"](model, lambda: double(model)):
        assert_close(lowered(X), buffered(model, X) * 2)
    WAYS["hook"](model, lambda: setattr(model, "total", model.total + 1))
    with pytest.raises(tl.GuardError, match=r"self\[0\]\.total changed"):
        lowered(X)


def test_a_layer_that_is_replaced_while_it_waits_for_its_input():
    model = net(lambda self, x: self.act(self.fc(x)), act=nn.ReLU())
    traced = trace(model, (X,))
    WAYS["hook"](model, lambda: setattr(model, "act", nn.Tanh()))
    with refusal(r"self\.act"):
        traced(X)


@pytest.mark.parametrize("way", ["hook", "swap", "forward"])
def test_code_inside_a_leaf(way):
    model = net(lambda self, x: self.block(x) * self.is_on, block=Net(lambda self, x: self.fc(x)))
    traced = trace(model, (X,), leaves="block")
    traced(X)
    WAYS[way](model.block, lambda: setattr(model, "is_on", False))
    with refusal(r"self\.is_on", "block"):
        traced(X)


def test_a_global_hook():
    model = net(switched)
    traced = trace(model, (X,))
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: setattr(model, "is_on", False)),
        pytest.raises(tl.GuardError, match=r"is_on|global"),
    ):
        traced(X)


def test_a_copy_knows_that_a_hook_came_after_tracing():
    traced = trace(net(lambda self, x: self.fc(x) + self.fc.weight.sum()), (X,))
    prune.identity(traced.fc, "weight")
    with refusal(r"self\.fc\.weight"):
        copy.copy(traced)(X)


def test_tracing_again_is_a_remedy():
    model = net(scaled_twice)
    WAYS["hook"](model, lambda: double(model))
    result = trace(model, (X,))(X)
    model.scale = 1.0
    assert_close(result, model(X))


def harmless(model):
    def hook(layer, args, result):
        model.calls, model.scale, model.is_on = getattr(model, "calls", 0) + 1, model.scale + 0.0, True
        model.total.add_(1)
        return result * 2

    model.fc.register_forward_hook(hook)


@pytest.mark.parametrize("body", [scaled_twice, switched, buffered, stores_first, keeps_the_config])
def test_a_hook_that_changes_nothing_which_was_read(body):
    model = net(body)
    assert_follows(trace(model, (X,)), model, harmless)


def test_a_tensor_that_is_done_with_may_be_replaced():
    model = net(lambda self, x: self.fc(x.to(self.fc.weight.dtype)))
    assert_follows(trace(model, (X,)), model, lambda each: prune.l1_unstructured(each.fc, "weight", 0.5))


class Cell(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.state = config, torch.zeros(4, 6)

    def forward(self, x):
        self.config.rate += 1
        self.state = self.state + x
        return self.state


def test_a_logger_on_a_leaf_that_changed_the_state_when_it_was_traced():
    def body(self, x):
        rate, state = self.config.rate, self.cell.state
        return self.cell(x) * rate * self.config.rate - state

    model = net(body)
    model.cell = Cell(model.config)
    traced = trace(model, (X,), leaves=Cell)
    assert_follows(traced, model, lambda each: each.cell.register_forward_hook(lambda *_: None))


@pytest.mark.parametrize("change", [harmless, lambda each: WAYS["hook"](each, lambda: double(each))])
def test_compiling(change):
    torch.compiler.reset()
    model = net(scaled)
    twin, traced = copy.deepcopy(model), trace(model, (X,))
    change(model), change(twin)
    compiled = torch.compile(traced, backend="eager", fullgraph=True)
    for _ in range(3):
        assert_close(compiled(X), twin(X))


def test_a_compiled_module_raises_too():
    torch.compiler.reset()
    model = net(scaled_twice)
    traced = trace(model, (X,))
    WAYS["hook"](model, lambda: double(model))
    with refusal(r"self\.scale"):
        torch.compile(traced, backend="eager")(X)


@pytest.mark.parametrize("strict", [False, True])
def test_exporting(strict):
    model = net(scaled_twice)
    traced = trace(model, (X,))
    model.fc.register_forward_hook(lambda layer, args, result: -result)
    assert_close(torch.export.export(traced, (X,), strict=strict).module()(X), model(X))


@pytest.mark.parametrize("wrap", [lambda traced: traced, nn.Sequential])
def test_tracing_the_traced_module(wrap):
    model = net(scaled_twice)
    traced = trace(model, (X,))
    model.fc.register_forward_hook(
        lambda layer, args, result: double(model) if args[0].max() > 9 else -result
    )
    again = trace(wrap(traced), (X,))
    model.scale = 3.0
    assert_close(again(X), model(X))
    with pytest.raises(tl.GuardError, match=r"self\.scale changed"):
        again(X * 9)
