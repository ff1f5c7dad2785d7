"""What torch's own tools do to a traced module reaches the model, unless it is for the graph alone."""

import copy
import datetime
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes import trace
from tests.support import reloaded

X = torch.linspace(-2, 2, 12).reshape(4, 3)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.gain = nn.Parameter(torch.arange(9.0).reshape(3, 3)), 2.0
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.head, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        for norm in (self.body[1], self.norm):
            norm.running_mean += 1
        self.eval()

    def forward(self, x):
        return self.norm(self.head(self.body(x))) @ self.matrix * self.gain


def family(model):
    traced = trace(model, (X,))
    return model, traced, fx_passes.optimize(traced)


def negate(module, *arguments):
    return -arguments[-1]


def silence(module, *gradients):
    return (gradients[0][0] * 0,)


@pytest.mark.parametrize("side", range(3))
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_acts_on_all(register, side):
    modules = family(Affine())
    getattr(modules[side], register)(silence)
    for module in (*modules, copy.deepcopy(modules[1]), reloaded(modules[1])):
        x = X.clone().requires_grad_()
        module(x).sum().backward()
        assert not x.grad.any()


@pytest.mark.parametrize("side", [0, 1])
def test_the_graphs_of_a_method_share_their_hooks(side):
    modules = family(Affine().forward)[1:]
    modules[side].register_full_backward_hook(silence)
    x = X.clone().requires_grad_()
    modules[1 - side](x).sum().backward()
    assert not x.grad.any()


def test_a_hook_beside_one_that_is_in_the_graph():
    model = Affine()
    before = model(X)
    model.register_forward_hook(negate)
    traced = trace(model, (X,))
    with traced.register_forward_hook(negate):
        assert_close(model(X), before)
        with pytest.raises(tl.GuardError, match="hook"):
            traced(X)
    assert_close(traced(X), -before)


def test_a_hook_is_handed_the_model_and_is_saved():
    model, traced, lean = family(Affine())
    seen, before = [], model(X)
    with traced.register_forward_pre_hook(lambda module, args: seen.append(module)):
        for module in (traced, lean, torch.compile(traced, backend="eager")):
            module(X)
    assert seen == [model] * 3
    model.register_forward_hook(negate)
    assert_close(reloaded(traced)(X), -before)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("apply", "undo"),
    [
        (lambda module, name: prune.l1_unstructured(module, name, 4), prune.remove),
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.parametrizations.weight_norm, parametrize.remove_parametrizations),
        (
            lambda m, name: parametrize.register_parametrization(m, name, nn.Tanh()),
            parametrize.remove_parametrizations,
        ),
    ],
)
def test_remaking_a_parameter_through_the_traced_module(apply, undo):
    model = Affine()
    twin, traced = copy.deepcopy(model), trace(model, (X,))
    for step in (apply, undo):
        step(traced, "matrix"), step(twin, "matrix")
        for module in (model, traced):
            assert_close((module(X), module.state_dict()), (twin(X), twin.state_dict()))
    assert type(model) is Affine


def test_a_new_attribute_is_the_models():
    model, traced, lean = family(Affine())
    lean.steps, traced.offset = 1, nn.Parameter(torch.ones(1))
    model.steps += 1
    assert (traced.steps, lean.steps) == (2, 2)
    assert "offset" in model.state_dict()


def test_a_nested_layer_for_the_graph():
    model = Affine()
    traced, before, keys = trace(model, (X,)), model(X), set(model.state_dict())
    assert traced.add_submodule("body.spare", nn.Linear(3, 3))
    assert not traced.add_submodule("gain.spare", nn.Tanh())
    traced.graph.find_nodes(op="call_module", target="body.0")[0].target = "body.spare"
    traced.recompile()
    assert_close(model(X), before)
    assert set(model.state_dict()) == keys
    model.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval())
    expected = model.norm(model.head(model.body[1](traced.body.spare(X)))) @ model.matrix * 2
    lowered = reloaded(fx_passes.lower_guards(traced))
    for module in (traced, copy.deepcopy(traced), reloaded(traced), fx_passes.optimize(traced), lowered):
        assert_close(module(X), expected)
    zeros = {key: value * 0 for key, value in traced.state_dict().items()}
    assert zeros.keys() - keys == {"body.spare.weight", "body.spare.bias"}
    traced.load_state_dict(zeros)
    assert_close(traced.double().body.spare.bias, model.head.bias)
    assert traced.delete_submodule("body.spare")
    assert set(traced.state_dict()) == keys


def test_fusing_in_place_leaves_the_model_alone():
    model = Affine()
    before = model(X)
    fused = fuse(trace(model, (X,)), inplace=True, no_trace=True)
    assert len(fused.graph.find_nodes(op="call_module")) == 2
    assert_close((fused(X), model(X)), (before, before))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.latest, self.calls, self.sums = nn.Linear(3, 3), None, 0, []
        self.register_buffer("total", torch.zeros(3))

    def reset(self):
        self.total = torch.zeros(3)

    def forward(self, x):
        self.latest, self.calls, self.total = self.fc(x), self.calls + 1, self.total + x[0]
        self.sums.append(x.sum())
        return self.latest + self.total


@pytest.mark.parametrize(
    "run",
    [
        lambda traced: torch.export.export(traced, (X,)),
        lambda traced: FakeTensorProp(
            traced, torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        ).propagate(X),
    ],
)
def test_a_run_on_fake_tensors_stores_nothing(run):
    model = Counting()
    run(trace(model, (X,)))
    assert (model.latest, model.calls, model.sums, model.total.tolist()) == (None, 0, [], [0, 0, 0])


def test_an_exported_program_updates_its_buffer():
    program = torch.export.export(trace(Counting(), (X,)), (X,)).module()
    assert_close(-program(X) + program(X), X[0].expand(4, 3))


def test_a_saved_lowered_module_ignores_no_number():
    model = Affine()
    loaded = reloaded(fx_passes.lower_guards(trace(model, (X,))))
    with pytest.raises(TypeError, match="gain"):
        loaded.gain = 5.0
    loaded.gain.value = model.gain = 5.0
    assert_close(loaded(X), model(X))
    scripted = torch.jit.script(fx_passes.lower_guards(trace(model, (X,)), "script"))
    scripted.gain = model.gain = 7.0
    assert_close(scripted(X), model(X))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("to", ("cpu",)),
        ("double", ()),
        ("requires_grad_", ()),
        ("zero_grad", ()),
        ("state_dict", ()),
        ("apply", (id,)),
    ],
)
def test_the_models_own_methods_run(name, arguments):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(self)
        return getattr(nn.Module, name)(self, *args, **kwargs)

    model, _, lean = family(type("Overriding", (Affine,), {name: override})())
    calls.clear()
    assert getattr(lean, name)(*arguments) is not model
    assert calls == [model]


@pytest.mark.parametrize("side", [0, 1])
def test_a_recurrent_root_takes_assigned_weights(side):
    other, pair = nn.GRU(3, 2), family(nn.GRU(3, 2))
    pair[side].load_state_dict(other.state_dict(), assign=True)
    assert_close(pair[1](X), other(X))


def test_a_model_that_holds_its_traced_modules():
    model = Affine()
    _, model.fast, model.faster = family(model)
    assert model.train().fast.training
    assert not model.faster.eval().body.training
    model.load_state_dict(model.double().float().state_dict())
    assert "fast" in repr(model)
    assert len(list(model.parameters())) == len(list(model.fast.parameters())) == 9
    assert_close(trace(model, (X,))(X), model(X))
    twin = copy.deepcopy(model)
    twin.gain = 3.0
    assert_close((twin.fast(X), reloaded(model.fast)(X)), (twin(X), model(X)))


@pytest.mark.parametrize("extra", [None, threading.Lock()])
def test_a_deep_copy_keeps_the_classes(extra):
    model = nn.Sequential(Counting())
    model[0].extra = extra
    traced = trace(model, (X,))
    first = traced(X)
    twin = copy.deepcopy(traced)
    twin.get_submodule("0").reset()
    assert_close(twin(X), first)
    assert model[0].calls == 1


class Options(dict):
    __getattr__ = dict.__getitem__


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.spec, self.act = Options(gain=2.0), tl.Spec("batch 3"), torch.tanh
        self.start = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.timezone.utc)

    def forward(self, x):
        return self.act(tl.assert_matches(x, self.spec)) * self.options.gain + self.start.hour


def test_an_attribute_dict_is_copied():
    model = Configured()
    twin, before = copy.deepcopy(trace(model, (X,))), model(X)
    model.options["gain"] = 0.0
    assert_close(twin(X), before)


def test_an_immutable_value_may_be_replaced_by_its_like():
    model = Configured()
    traced = trace(model, (X,))
    model.spec = tl.Spec("batch 3")
    assert_close(traced(X), model(X))
    model.start = model.start.astimezone(datetime.timezone(datetime.timedelta(hours=1)))
    with pytest.raises(tl.GuardError, match=r"self\.start"):
        traced(X)


def test_a_copy_whose_closure_reads_the_original():
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.shift, self.scale = 2.0, 0.0, lambda x: x.tanh() * self.rate

        def forward(self, x):
            return self.scale(x) + self.shift

    model = Closing()
    twin, traced_twin = copy.deepcopy((model, trace(model, (X,))))
    twin.shift = 1.0
    assert_close(traced_twin(X), twin(X))
    twin.rate = 3.0
    with pytest.raises(tl.GuardError, match=r"self\.rate is as in the model that this one was copied from"):
        traced_twin(X)


def test_the_words_for_a_replaced_object():
    model = Configured()
    traced = trace(model, (X,))
    model.act = torch.relu
    with pytest.raises(
        tl.GuardError, match=r"self\.act is .*tanh.*, but it is .*relu.* \(when it was saved\)"
    ):
        reloaded(traced)(X)
    layers = nn.Sequential(nn.Tanh(), nn.ReLU())
    traced = trace(layers, (X,))
    del layers[1]
    with pytest.raises(tl.GuardError, match="table of layers is the same object, but it has been replaced"):
        traced(X)
