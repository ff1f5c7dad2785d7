"""What torch's compilers would change without a word: draws, identity, gradients, and guards in ONNX."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import export, lower_guards, trace
from tests.fx_passes.lowering.forms import quiet_torchscript, reloaded, saved_program, saved_script, scripted

pytestmark = [
    quiet_torchscript,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*training mode"),
]
X = torch.ones(3)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        torch.rand(2)
        self.drop(x)
        first, second = torch.randn_like(x), torch.rand_like(x)
        return (second * 2).tanh() + x * first


@pytest.mark.parametrize("form", [saved_script, lambda traced: saved_program(traced, X)])
def test_draws_that_nothing_uses_are_kept_in_their_places(form):
    model, x = Noisy(), X.clone().requires_grad_()
    module = form(trace(model, (X,)))
    for seed in range(3):  # TorchScript optimises after the first calls
        torch.manual_seed(seed)
        expected = model(x), torch.rand(1)
        torch.manual_seed(seed)
        assert_close((module(x), torch.rand(1)), expected)


def test_equal_tensors_are_not_one_object_to_torchscript():
    def twice(x):
        first, second = x * 2, x * 2
        return first + 1 if first is second else second

    assert_close(saved_script(trace(twice, (X,)))(X), twice(X))


def test_torchscript_sums_a_generator():
    def total(x):
        return sum(row * 2 for row in x)

    assert_close(saved_script(trace(total, (torch.ones(3, 2),)))(x := torch.rand(5, 2)), total(x))


def test_a_program_asks_for_gradients_on_each_call():
    def loss(x):
        return tl.assert_requires_grad(x * 2).sum()

    x = X.clone().requires_grad_()
    program = saved_program(trace(loss, (x,)), x)
    assert program(x).requires_grad
    with pytest.raises(RuntimeError, match="expected a tensor that requires grad"):
        program(X)
    with torch.no_grad():
        assert_close(program(X), loss(X))


class Stepping(nn.Module):
    def forward(self, x):
        total = x[0] * 0
        for row in x:
            total = total + tl.assert_detached(row)
        return total


def test_a_guard_on_gradients_stays_outside_torchs_loop():
    with pytest.warns(UserWarning, match="pins this loop.*guard on gradients"):
        program = saved_program(trace(Stepping(), (X,)), X)
    with pytest.raises(RuntimeError):
        program(X.clone().requires_grad_())


def test_a_program_with_a_guard_on_values_can_be_decomposed():
    program = torch.export.export(lower_guards(FINITE, "export"), (X, X + 1)).run_decompositions({})
    with pytest.raises(RuntimeError, match="expected finite"):
        program.module()(X / 0, X)


FINITE = symbolic_trace(lambda x, y: tl.assert_finite(x) + y.sum())
SAME_SIZES = symbolic_trace(lambda x, y: (tl.assert_same_shape(x, y), x + y.sum())[1])


@pytest.mark.parametrize("traced", [FINITE, SAME_SIZES], ids=["values", "sizes"])
def test_the_onnx_exporter_stops_at_a_program_that_has_guards(traced):
    free = ({0: torch.export.Dim.AUTO},) * 2
    program = torch.export.export(lower_guards(traced, "export"), (X, X + 1), dynamic_shapes=free)
    torch.export.save(program, file := io.BytesIO())
    with pytest.raises(torch.onnx.OnnxExporterError, match="ONNX would drop"):
        torch.onnx.export(torch.export.load(io.BytesIO(file.getvalue())), verbose=False)


def test_a_program_whose_guards_export_has_decided_has_no_further_step():
    program = torch.export.export(lower_guards(SAME_SIZES, "export"), (X, X + 1))
    assert "ONNX" not in str(program.graph)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_onnx_exporter_stops_at_a_script_that_has_guards(capfd):
    for module in (scripted(FINITE), pickle.loads(pickle.dumps(lower_guards(FINITE, "export")))):
        with pytest.raises(tl.SpecError, match="ONNX would drop"):
            torch.onnx.export(module, (X, X), io.BytesIO(), dynamo=False)
    with pytest.raises(RuntimeError, match="non-constant index"):  # a loaded one has none of our code
        torch.onnx.export(saved_script(FINITE), (X, X), io.BytesIO(), dynamo=False)
    assert "ONNX would drop this guard" in "".join(capfd.readouterr())


class Collecting(nn.Module):
    last = None

    def forward(self, x):
        with torch.no_grad():
            self.last = doubled = x * 2
            return doubled + 1


def test_a_store_inside_a_region_is_made_until_the_module_is_saved(tmp_path):
    traced = trace(model := Collecting(), (X,))
    lower_guards(traced)(X * 3)
    export(traced, tmp_path / "model.pt2")
    for saved in (reloaded(traced), torch.export.load(tmp_path / "model.pt2").module()):
        assert_close(saved(X), X * 3)
    assert_close(model.last, X * 6)


def guards_the_last_round(x):
    for t in range(len(x)):
        if t == len(x) - 1:
            tl.assert_finite(x)
    return x * 2


def test_a_program_keeps_a_loop_and_a_branch_that_only_guard():
    program = saved_program(trace(guards_the_last_round, (X,)), X)
    assert_close(program(X), X * 2)
    with pytest.raises(RuntimeError, match="expected finite"):
        program(torch.tensor([1, 1, 1, torch.inf]))
