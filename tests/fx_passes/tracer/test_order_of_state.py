"""State passes between `forward`, its leaves and their hooks in the order that it has in the model."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError
from torch.nn.utils import prune
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, optimize, reuse_storage, trace
from tests.fx_passes.tracer.support import Net, each

X = torch.linspace(-2, 2, 24).reshape(4, 6)


class Meter(nn.Module):
    """Writes to an object that it shares with its parent, and reads from it."""

    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        self.shared.peak = x.max().item()
        if self.shared.peak > 5:
            self.shared.is_hot = True
        return x * self.shared.gain


def metered(body):
    shared = types.SimpleNamespace(peak=0.0, gain=1.0, is_hot=False)
    return Net(body, shared=shared, meter=Meter(shared))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@each(
    lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    lambda layer: nn.utils.weight_norm(layer),
    lambda layer: nn.utils.spectral_norm(layer),
)
def test_a_weight_that_a_hook_computes_is_read_after_the_layer_has_run(function):
    model = Net(lambda self, x: self.fc(x) + self.fc.weight.abs().sum()).eval()
    function(model.fc)
    traced = trace(model, (X,))
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert_close(traced(X), model(X))


@pytest.mark.parametrize("finish", [lambda traced: traced, optimize, lower_guards])
def test_the_features_that_a_hook_collects_are_those_of_this_call(finish):
    model = Net(lambda self, x: self.fc(x) + self.features["fc"], features={})
    model.fc.register_forward_hook(lambda layer, args, result: model.features.update(fc=result.relu()))
    model(X)
    assert_close(finish(trace(model, (X,)))(X * 3), model(X * 3))


def test_a_number_is_read_on_each_side_of_the_leaf_that_sets_it():
    model = metered(lambda self, x: x * self.shared.peak + self.meter(x) + self.shared.peak)
    twin, traced = copy.deepcopy(model), trace(model, (X,), leaves=Meter)
    for x in (X, X * 2, X / 2):
        assert_close(traced(x), twin(x))
        assert model.shared == twin.shared


def test_a_leaf_sees_what_forward_has_just_stored():
    def body(self, x):
        self.shared.gain = x.min().item()
        return self.meter(x)

    assert_close(trace(metered(body), (X,), leaves=Meter)(X * 2), X * -8)


def test_a_flag_that_a_leaf_sets_only_for_other_inputs_is_noticed_in_that_call():
    def body(self, x):
        y = self.meter(x)
        return y * 0 if self.shared.is_hot else y

    traced = trace(metered(body), (X,), leaves=Meter)
    with pytest.raises(tl.GuardError, match="is_hot is False"):
        traced(X * 9)


def test_what_a_hook_keeps_on_the_model_is_not_overwritten_by_the_graph():
    model = Net(lambda self, x: self.fc(x), peak=0.0)
    model.fc.register_forward_hook(lambda layer, args, result: setattr(model, "peak", args[0].max().item()))
    trace(model, (X,))(X * 2)
    assert model.peak == 4.0


def test_a_list_that_both_add_to_is_refused():
    model = Net(lambda self, x: (self.log.append(1), self.fc(x))[1], log=[])
    model.fc.register_forward_hook(lambda *_: model.log.append(2))
    with pytest.raises(TraceError, match=r"both the model and a leaf or hook .* change self\.log"):
        trace(model, (X,))


def keeps_its_input(self, x):
    self.before, self.latest = self.latest, x * 2
    return tl.assert_in_range(self.fc(self.latest.neg().relu()) * 0 + x, -2, 2)


def test_a_later_hook_and_a_failing_check_find_the_stores_before_them_made():
    model = Net(keeps_its_input, before=X, latest=X)
    traced, seen = trace(model, (X,)), []
    model.fc.register_forward_hook(lambda *_: seen.append(model.latest))
    with pytest.raises(tl.GuardError):
        traced(X * 5)
    assert_close((seen, model.before), ([X * 10], X))


def test_the_memory_of_a_stored_tensor_is_not_reused():
    model = Net(keeps_its_input, before=X, latest=X).requires_grad_(False)
    with torch.no_grad():
        reuse_storage(trace(model, (X,)))(X)
    assert_close(model.latest, X * 2)


def test_a_temporary_value_is_not_left_behind_by_an_error():
    def body(self, x):
        self.is_busy = True
        try:
            return tl.assert_in_range(x, -2, 2)
        finally:
            self.is_busy = False

    model = Net(body, is_busy=False)
    with pytest.raises(tl.GuardError):
        trace(model, (X,))(X * 5)
    assert not model.is_busy


def keeps_books(self, x):
    self.frozen.eval()
    self.calls += 1
    self.log.append(x.sum().item())
    return self.frozen(x) * self.calls


def test_a_module_that_stores_can_be_traced_as_part_of_another():
    model = Net(keeps_books, frozen=nn.Dropout(), calls=0, log=[])
    twin, again = copy.deepcopy(model), trace(nn.Sequential(trace(model, (X,))), (X,))
    for x in (X, X + 1):
        assert_close(again(x), twin(x))
    assert (model.calls, model.log, model.frozen.training) == (2, twin.log, False)


def test_a_float_that_is_only_stored_does_not_stop_a_scripted_module():
    model = Net(lambda self, x: (self.log.append(x.sum().item()), x * 2)[1], log=[])
    assert_close(torch.jit.script(lower_guards(trace(model, (X,)), target="script"))(X + 0.1), (X + 0.1) * 2)
