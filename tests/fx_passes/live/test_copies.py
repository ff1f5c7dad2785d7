"""What copying, saving and compiling make of the state that a traced module shares."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, trace
from tests.fx_passes.tracer.support import Net
from tests.support import reloaded

X = torch.linspace(-2, 2, 24).reshape(4, 6)


class Explorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise, self.options, self.shift = 1.0, {"gain": 2.0}, nn.Linear(6, 6)
        self.register_buffer("mean", torch.zeros(6))
        self.squash = torch.tanh

    @property
    def gain(self):
        return self.options["gain"]

    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)

    def forward(self, x):
        self.mean = (self.mean + x.mean(0)) / 2
        return self.squash(self.shift(x)) + self.noise

    def value(self, x):
        return (x - self.mean) * self.gain


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_is_saved_with_its_traced_module_has_one_state_with_it_again(order):
    model = Explorer()
    model, traced = reloaded([model, trace(model, (X,))][::order])[::order]
    twin = copy.deepcopy(model)
    model.noise = twin.noise = 5.0
    assert_close((traced(X), model.mean), (twin(X), twin.mean))
    model.squash = torch.relu
    with pytest.raises(tl.GuardError, match="squash"):
        traced(X)


def test_two_traces_that_are_saved_together_have_one_state_again():
    model = Explorer()
    act, value = reloaded((trace(model, (X,)), trace(model.value, (X,))))
    act.options["gain"] = model.options["gain"] = 3.0
    assert_close((act(X), value(X)), (model(X), model.value(X)))


@pytest.mark.parametrize("order", [1, -1])
def test_traces_with_other_leaves_are_saved_together(order):
    model = nn.Sequential(Explorer())
    first, second = reloaded([trace(model, (X,)), trace(model, (X,), leaves=[Explorer])][::order])
    assert_close((first(X), second(X)), (model(X), model(X)))
    first.get_submodule("0").options["gain"] = model[0].options["gain"] = 3.0
    assert_close((first(X), second(X)), (model(X), model(X)))


def test_a_loaded_module_has_what_eval_sets_and_refuses_a_lost_property():
    model = Explorer()
    loaded = reloaded(trace(model, (X,)))
    assert_close(loaded.eval()(X), model.eval()(X))
    with pytest.raises(AttributeError, match="gain is a property"):
        loaded.gain = 1.0


class Settings:
    def __init__(self):
        self.half = 1.0

    @property
    def rate(self):
        return self.half * 2

    @rate.setter
    def rate(self, rate):
        self.half = rate / 2


class Amplifier(Settings, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.half, self.settings = 1.0, Settings()

    def forward(self, x):
        return x * self.rate * self.settings.rate


@pytest.mark.parametrize("again", [lambda loaded: loaded, reloaded, copy.deepcopy])
def test_a_loaded_module_refuses_the_lost_property_of_a_submodule_or_an_object(again):
    loaded = again(reloaded(trace(Net(lambda self, x: self.amplifier(x), amplifier=Amplifier()), (X,))))
    for holder in (loaded.amplifier, loaded.amplifier.settings):
        with pytest.raises(AttributeError, match="rate is a property"):
            holder.rate = 1.0
        holder.half = 2.0
    assert_close(loaded(X), X * 16)
    assert type(reloaded(lower_guards(loaded)).amplifier) is nn.Module  # which loads without this library


def test_a_compiled_module_follows_a_rate_with_two_compilations_and_its_copies_are_their_own():
    torch.compiler.reset()
    model, graphs = Net(lambda self, x: self.fc(x) * self.rate, rate=0.5), []
    traced = trace(model, (X,))
    traced.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    copies, before = [copy.deepcopy(traced), reloaded(traced)], model(X)
    for model.rate in (0.4, 0.3, 0.2, 0.1):
        assert_close(traced(X), model(X))
    assert len(graphs) <= 2
    assert_close([each(X) for each in copies], [before, before])


def test_a_gradient_hook_of_a_deep_copy_reads_that_copy():
    def body(self, x):
        y = self.fc(x)
        y.register_hook(lambda gradient: gradient * self.strength)
        return y

    copied = copy.deepcopy(trace(Net(body, strength=1.0), (X,)))
    copied.strength = 0.5
    copied(X).sum().backward()
    assert_close(copied.fc.bias.grad, torch.full((6,), len(X) / 2))


def test_traced_modules_share_no_limit_of_recompilations():
    torch.compiler.reset()
    for power in range(10):
        traced = trace(Net(lambda self, x: self.fc(x) ** self.power, power=power), (X,))
        assert_close(torch.compile(traced, backend="eager", fullgraph=True)(X), traced(X))


def test_a_deep_copy_leaves_no_dead_objects_id_in_the_memo():
    """`copy` lists the originals under a memo's id. A later dict with that id would become the list."""
    model, memo = Explorer(), {}
    copy.deepcopy(trace(model, (X,)), memo)
    keys = {
        key for key, value in memo.items() if type(value) is list and any(each is model for each in value)
    }
    assert keys <= {id(memo)}
