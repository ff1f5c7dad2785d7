import collections
import gc
import pickle
import subprocess
import sys
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from fx_passes import list_guards, lower_guards
from tensorlike import Spec, SpecError
from tests.fx_passes.lowering.forms import (
    REJECTED,
    quiet_torchscript,
    reloaded,
    scripted,
    through_folder,
)

pytestmark = quiet_torchscript

FORMS = ("folder", "save", "script", "strict", "loose")
OFFSET = torch.arange(3.0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("scale", torch.ones(3))

    @tl.checked
    def forward(
        self,
        state: Annotated[Tensor, Spec("batch 4", finite=True)],
        weight: Annotated[Tensor, Spec("batch", dtype=torch.float32, low=0, high=1)],
    ) -> Annotated[Tensor, Spec("batch 3")]:
        tl.check(state.shape[0] < 100, "too many: {}", state.shape[0])
        tl.assert_broadcastable(state[:, 0], weight)
        return tl.assert_probabilities(self.layer(state).softmax(-1)) * self.scale * weight.sum()


class Unguarded(nn.Module):
    """Only `trace` can take this, and all of its guards are assumptions."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("scale", torch.full((3,), 2.0), persistent=False)

    def forward(self, state, weight):
        if weight.dim() != 1 or weight.dtype != torch.float32 or len(state) >= 100:
            return state
        if len(weight) != len(state) or state.isnan().any() or not (weight <= 1).all():
            return state
        result = self.layer(state) * self.scale + OFFSET + torch.ones(len(state), 3)
        result[:, 0] = 0
        return result if self.training else result * weight.sum()


def test_lowered_guards_ignore_the_level_and_leave_the_input_alone():
    traced = symbolic_trace(Policy())
    code = traced.code
    with tl.set_level("off"):
        lowered = lower_guards(traced)
        with pytest.raises(AssertionError, match=r"state: expected \[batch, 4\]"):
            lowered(torch.ones(2, 5), torch.ones(2))
    assert traced.code == code and list_guards(lowered) == []
    assert lowered.meta["lower_guards"] == [str(guard) for guard in list_guards(traced)]
    assert lowered.layer.weight is traced.layer.weight
    assert list(lowered.state_dict()) == list(traced.state_dict())
    assert not hasattr(traced, "lowered_functions")


ELSEWHERE = """
import importlib, sys, warnings
warnings.simplefilter("ignore")
sys.modules["tensorlike"] = sys.modules["fx_passes"] = None  # importing them now fails
import torch

good, expected, bad = torch.load("cases.pt")
for tracer in expected:
    modules = {
        "folder": importlib.import_module(tracer).FxModule(),
        "save": torch.load(f"{tracer}.pt", weights_only=False),
        "script": torch.jit.load(f"{tracer}.script"),
        **{name: torch.export.load(f"{tracer}_{name}.pt2").module() for name in ("strict", "loose")},
    }
    for name, module in modules.items():
        torch.testing.assert_close(module(*good), expected[tracer])
        for why, arguments in bad.items():
            try:
                module(*arguments)
            except Exception as error:
                print(tracer, name, why, "test_lower_saved.py" in str(error))
"""


def save_in_every_form(traced, stem):
    torch.save(lower_guards(traced), f"{stem}.pt")
    lower_guards(traced).to_folder(stem)
    scripted(traced).save(f"{stem}.script")
    for name in ("strict", "loose"):
        program = torch.export.export(
            lower_guards(traced, "export"),
            (torch.ones(5, 4), torch.ones(5)),
            dynamic_shapes=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),
            strict=name == "strict",
        )
        torch.export.save(program, f"{stem}_{name}.pt2")


def test_saved_modules_reject_where_our_packages_cannot_be_imported(tmp_path):
    state, weight = good = torch.randn(7, 4), torch.rand(7)
    bad = {
        "nan": (state * torch.nan, weight),
        "range": (state, weight + 1),
        "batch": (state, weight[:3]),
        "rank": (state, weight[:, None]),
        "dtype": (state, weight.double()),
        "check": (torch.ones(100, 4), torch.ones(100)),
    }
    model, unguarded, example = Policy(), Unguarded().eval(), (state[:3], weight[:3])
    graphs = {
        "stock": (model, symbolic_trace(model)),
        "ours": (model, fx_passes.trace(model, example)),
        "assumed": (unguarded, fx_passes.trace(unguarded, example)),
    }
    for name, (_, traced) in graphs.items():
        save_in_every_form(traced, tmp_path / name)
        for arguments in bad.values():  # torch itself objects to none of them
            fx_passes.strip_guards(traced, assumptions=True)(*arguments)
    expected = {name: eager(*good) for name, (eager, _) in graphs.items()}
    torch.save((good, expected, bad), tmp_path / "cases.pt")
    options = "-Oc" if torch.__version__ >= "2.13" else "-c"  # an older torch asserts with Python's `assert`
    run = subprocess.run([sys.executable, options, ELSEWHERE], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    names_line = {tuple(line.split()[:3]): line.endswith("True") for line in run.stdout.splitlines()}
    assert names_line.keys() == {(tracer, form, why) for tracer in graphs for form in FORMS for why in bad}
    for (tracer, form, why), named in names_line.items():
        # Export keeps our words only for conditions on whole tensors.
        on_tensor = why in ("nan", "range") and tracer != "assumed"
        assert named or (form in ("strict", "loose") and not on_tensor)


each_form = pytest.mark.parametrize("deploy", [lower_guards, reloaded, scripted])


@each_form
def test_only_the_current_mode_is_kept_and_the_other_is_rejected(deploy):
    model, inputs = Unguarded().eval(), (torch.ones(2, 4), torch.ones(2))
    traced = fx_passes.trace(model, inputs)
    module = deploy(traced)
    assert torch.equal(module(*inputs), model(*inputs))
    with pytest.raises(REJECTED, match="not training"):
        module.train()(*inputs)
    assert torch.equal(traced(*inputs), model(*inputs))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2).eval()

    def train(self, mode=True):
        super().train(mode).norm.eval()
        return self

    def forward(self, x):
        return self.norm(x)


@each_form
def test_a_layer_that_the_model_keeps_frozen_is_never_trained(deploy):
    model, x = Frozen(), torch.randn(3, 2)
    module = deploy(fx_passes.trace(model, (x,)))
    assert torch.equal(module(x), model(x))
    if deploy is lower_guards:  # which follows the model's own train()
        assert torch.equal(module.train()(x), model(x))
    else:
        with pytest.raises(REJECTED, match=r"not norm\.training"):
            module.train()(x)
    assert module.norm.running_mean.tolist() == [0, 0]


def test_reflected_operators_are_scripted():
    def function(x):
        return 1 - x, 1 / x, 2**x, 3 % x, ~x.bool()

    x = torch.tensor([0.5, 2.0])
    torch.testing.assert_close(scripted(fx_passes.trace(function, (x,)))(x), function(x))


@each_form
def test_arguments_that_are_not_tensors(deploy):
    def function(x, mask=None, *, scale=2.0, flip=True):
        x = x if mask is None else x * mask
        return -x * scale if flip else x

    x = torch.ones(2)
    module = deploy(fx_passes.trace(function, (x,)))
    assert module(x, scale=3.0).tolist() == [-3, -3]
    for options in ({"mask": x}, {"flip": False}):
        with pytest.raises(REJECTED, match="holds only if"):
            module(x, **options)
    assert deploy(fx_passes.trace(function, (x, x + 1)))(x, x * 4).tolist() == [-8, -8]


@each_form
def test_a_rejection_does_not_leave_a_region_open(deploy):
    def function(x):
        with torch.no_grad():
            return tl.assert_finite(x) * 2

    module = deploy(fx_passes.trace(function, (torch.ones(1),)))
    assert not module(torch.ones(1, requires_grad=True)).requires_grad
    with torch.enable_grad():
        with pytest.raises(REJECTED, match="finite"):
            module(torch.ones(1) / 0)
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("deploy", [lower_guards, reloaded])
def test_an_assumption_inside_vmap(deploy):
    def function(x):
        return torch.vmap(lambda row: row * 2 if len(row) > 1 else row)(x)

    module = deploy(fx_passes.trace(function, (torch.ones(2, 3),)))
    assert module(torch.ones(1, 2)).tolist() == [[2, 2]]
    with pytest.raises(AssertionError, match="holds only if"):
        module(torch.ones(2, 1))
    gc.collect()
    assert torch.ones(1, requires_grad=True).requires_grad_().sum().backward() is None


def test_reloading_keeps_what_the_stock_tracer_would_change():
    def function(x):
        y = torch.ops.aten.detach.default(x * 2)
        shape = y.shape
        y.unsqueeze_(0)
        y += torch.rand(1)
        return collections.OrderedDict(y=y, z=y.new_ones(shape))

    module = reloaded(fx_passes.trace(function, (torch.ones(2),)))
    first, second = module(torch.ones(3)), module(torch.ones(3))
    assert type(first) is collections.OrderedDict
    assert first["z"].shape == (3,)
    assert not torch.equal(first["y"], second["y"])


def exported(traced):
    return torch.export.export(lower_guards(traced, "export"), (torch.ones(2, 4),), strict=True).module()


class Proved(nn.Linear):
    def forward(self, x):
        return tl.assert_matches(
            super().forward(tl.assert_matches(x, Spec("b 4", dtype="f32"))), Spec("b 3", dtype="f32")
        )


@pytest.mark.parametrize("deploy", [lower_guards, reloaded, scripted, exported])
def test_what_a_proof_rests_on_is_lowered_too(deploy):
    model, x = Proved(4, 3), torch.ones(2, 4)
    module = deploy(fx_passes.optimize(symbolic_trace(model)))
    assert torch.equal(module(x), model(x))
    with pytest.raises(REJECTED):
        module(x[None])
    with torch.autocast("cpu"), pytest.raises(REJECTED, match=r"no autocast|dtype mismatch"):
        module(x)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1))

    def forward(self, x):
        self.mean = (self.mean + x) / 2
        return x - self.mean


def test_what_saving_would_change_is_refused():
    x = torch.ones(1)
    for traced, target, words in [
        (fx_passes.trace(Average(), (x,)), "fx", r"(?s)assignment to 'mean'.*test_lower_saved"),
        (fx_passes.trace(lambda *xs, k=1: xs[0] * k, (x,)), "fx", "keyword-only"),
        (fx_passes.trace(lambda batch: batch[0], ({0: x},)), "script", "no type for batch"),
        (fx_passes.trace(lambda x: torch.autocast("cpu")(torch.dot)(x, x), (x,)), "script", "autocast"),
        (fx_passes.trace(lambda x: torch.inference_mode()(torch.exp)(x), (x,)), "export", "inference_mode"),
        (fx_passes.reuse_storage(symbolic_trace(lambda x: torch.exp(x) + 1)), "fx", "the pass was given"),
    ]:
        with pytest.raises(SpecError, match=words):
            lower_guards(traced, target)


def test_a_folder_keeps_the_mode(tmp_path):
    model, x = nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(2))).eval(), torch.randn(3, 2)
    saved = through_folder(lower_guards(fx_passes.trace(model, (x,))), tmp_path, "Saved")
    assert torch.equal(saved(x), model(x))


class Remembering(nn.Module):
    def forward(self, x):
        self.latest = x * 2
        return x


def test_a_store_on_the_model_survives_dead_code_elimination():
    model = Remembering()
    lowered = lower_guards(fx_passes.trace(model, (torch.ones(1),)))
    lowered.graph.eliminate_dead_code()
    lowered.recompile()
    lowered(torch.tensor([5.0]))
    assert model.latest.tolist() == [10]


# What the pickle of a module for a compiler may name, by module of `fx_passes._lowering`.
STORED = {
    "module": "restore",
    "scriptable": "broadcast is_none is_same negation or_else same_sizes truth with_returns",
    "elements": "exported_tensor scripted_tensor",
    "export_arithmetic": "counted decided exact_floordiv extreme",
    "script_source": "_Default",
    "script_numbers": """absolute add and_ ceil defined floor floordiv index invert is_finite is_inf is_nan
        larger log2 lshift mod mul neg of_bool or_ plain power product real rounded rshift smaller sub
        truediv trunc truth type_name xor""",
}


@pytest.mark.parametrize("module", STORED)
def test_what_nodes_call_keeps_its_stored_name(module):
    for name in STORED[module].split():
        found = pickle.loads(f"cfx_passes._lowering.{module}\n{name}\n.".encode())
        assert (found.__module__, found.__name__) == (f"fx_passes._lowering.{module}", name)


class Pooling(Tensor):
    def tanh(self):
        return self.as_subclass(Tensor)[:, :1]


@pytest.mark.parametrize("is_field", [False, True])
def test_a_lowered_proof_rejects_a_tensor_with_operations_of_its_own(is_field, tmp_path):
    def function(given):
        x = tl.assert_is_tensor_like(given["x"] if is_field else given)
        return tl.assert_shape(tl.assert_shape(x, "batch 3").tanh(), "batch 3")

    def given(x):
        return {"x": x} if is_field else x

    lean, x = fx_passes.optimize(symbolic_trace(function)), torch.ones(2, 3)
    lowered = lower_guards(lean)
    compiled = torch.compile(lower_guards(lean), backend="eager", fullgraph=True)
    for module in (lowered, reloaded(lean), through_folder(lowered, tmp_path), lower_guards(lean, "export")):
        assert torch.equal(module(given(x)), x.tanh())
        assert torch.equal(module(given(nn.Parameter(x))), x.tanh())
        with pytest.raises(REJECTED, match="no subclass"):
            module(given(x.as_subclass(Pooling)))
        with pytest.raises(REJECTED, match="expected a tensor"):
            module(given(1.0))
    assert torch.equal(compiled(given(x)), x.tanh())
