import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes import lower_guards
from tests.fx_passes.lowering.forms import quiet_torchscript, scripted, through_folder

pytestmark = quiet_torchscript

X, ROWS = torch.arange(6.0).reshape(2, 3), torch.tensor([1, 0])


def as_statements(work, x):
    torch.set_grad_enabled(False)
    y = work(x)
    torch.set_grad_enabled(True)
    return y


def nested(work, x):
    with torch.no_grad():
        y = work(x)
        with torch.enable_grad(), torch.autocast("cpu"):
            y = y + work(x)
    with torch.no_grad():
        return y + work(x)


REGIONS = {
    "no_grad": lambda work, x: torch.no_grad()(work)(x),
    "set_grad_enabled": lambda work, x: torch.set_grad_enabled(False)(work)(x),
    "statements": as_statements,
    "autocast": lambda work, x: torch.autocast("cpu")(work)(x),
    "inference_mode": lambda work, x: torch.inference_mode()(work)(x),
    "vmap": lambda work, x: torch.vmap(work)(x.expand(2, 2, 3)),
    "grad": lambda work, x: torch.func.grad(lambda y: work(y).square().sum())(x),
    "nested": nested,
}
CASES = [
    *(("fx", region) for region in REGIONS),
    *(("export", region) for region in ("no_grad", "statements", "autocast", "nested")),
    ("script", "no_grad"),
]


class Target(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.region = REGIONS[region]
        self.layer = nn.Linear(3, 3)
        self.register_buffer("shift", torch.ones(3))

    def forward(self, x, rows):
        inner = self.region(lambda y: self.layer(tl.assert_finite(y)[rows] + self.shift), x)
        return inner, self.layer(x)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._functorch.maybe_current_level(),
    )


BAD = {"finite": (X / 0, ROWS), "out of bounds": (X, ROWS + 5)}


def behaves_like(module, model, failures=tuple(BAD)):
    before = modes()
    with torch.enable_grad():  # so that a failure here spares the other tests
        for result, expected in zip(module(X, ROWS), model(X, ROWS), strict=True):
            assert_close(result, expected)
            assert result.requires_grad == expected.requires_grad
        assert modes() == before
        for words in failures:
            with pytest.raises(Exception, match=words) as caught:
                module(*BAD[words])
            assert modes() == before, caught  # while the exception, and so each frame, is alive


def lowered(target, region):
    model = Target(region)
    return lower_guards(fx_passes.trace(model, (X, ROWS)), target), model


@pytest.mark.parametrize(("target", "region"), CASES)
def test_a_region_closes_in_every_copy(target, region, tmp_path, request):
    if "vmap" in request.node.name and torch.__version__ < "2.10":
        pytest.skip("this torch cannot pickle a graph that calls a method of its C classes as a function")
    module, model = lowered(target, region)
    assert list(module.state_dict()) == list(model.state_dict())
    loaded = pickle.loads(pickle.dumps(module))
    for each in (module, copy.copy(module), copy.deepcopy(module), loaded, through_folder(module, tmp_path)):
        behaves_like(each, model)


@pytest.mark.parametrize(
    ("target", "region"), [("fx", "nested"), ("fx", "vmap"), ("export", "statements"), ("script", "no_grad")]
)
def test_a_region_closes_when_compiled(target, region):
    module, model = lowered(target, region)
    torch.compiler.reset()
    behaves_like(torch.compile(copy.deepcopy(module), backend="eager"), model)


def test_a_region_survives_torchs_passes():
    module, model = lowered("fx", "nested")
    module = torch.fx.Transformer(torch.fx.symbolic_trace(module)).transform()
    module.graph.eliminate_dead_code()
    module.recompile()
    behaves_like(module, model)


def test_a_region_closes_in_a_saved_script():
    module, model = lowered("script", "no_grad")
    script = torch.jit.script(pickle.loads(pickle.dumps(module)))
    behaves_like(script, model)
    behaves_like(torch.jit.load(io.BytesIO(script.save_to_buffer())), model)


@pytest.mark.parametrize("region", ["no_grad", "statements", "autocast", "nested"])
def test_a_guard_fails_outside_the_regions_of_an_exported_program(region):
    module, model = lowered("export", region)
    behaves_like(torch.export.export(module, (X, ROWS)).module(), model, ["finite"])


def test_a_script_does_not_merge_equal_operations_across_a_region():
    def function(x):
        before = x.exp()
        with torch.no_grad():
            inside = x.exp().view(x.shape) + x.sin() * len(x)
        return before * inside * x.sin()

    script = scripted(fx_passes.trace(function, (X,)))
    x = X.clone().requires_grad_()
    for _ in range(4):  # it optimises again after the first calls
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (script, function)))
