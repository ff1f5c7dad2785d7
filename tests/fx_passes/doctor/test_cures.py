"""Each cure works when it is followed: the edit that it describes, and `fx_passes.trace` if it names that."""

import functools
import math
import random
import sys
from typing import Annotated

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from fx_passes._doctor import faults
from fx_passes._doctor.diagnose import diagnose
from fx_passes.testing import assert_traceable
from tests.fx_passes.tracer.support import Net

X = torch.rand(4, 6)
SOURCE = """\
class Model(Net):
    steps = 0
    def __init__(self):
        super().__init__(None, tanh=nn.Tanh(), drop=nn.Dropout(), leaf=Leaf())
    {decorator}
    def forward(self, {parameters}):
        {body}
"""


class Leaf(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


TRY = "try: y = x.view(5, -1)\n        except RuntimeError: y = x\n        return y"
# The kind of fault, a body that has it, and that body with the cure's edit, if the cure has one.
CASES = [
    ("size decision", "assert x.dim() == 2; return x", "tl.assert_rank(x, 2); return x"),
    ("size decision", "return x if x.dim() == 2 else -x",
     "tl.assert_rank(x, 2); return x if x.dim() == 2 else 0"),
    ("value decision", "assert (x >= 0).all(); return x", "tl.check((x >= 0).all(), 'sign'); return x"),
    ("value decision", "return x if x.sum() > 0 else -x", "return torch.where(x.sum() > 0, x, -x)"),
    ("dtype or device decision", "return x if x.dtype == torch.float32 else -x",
     "tl.assert_dtype(x, torch.float32); return x if x.dtype == torch.float32 else -x"),
    ("dtype or device decision", "return x if x.is_floating_point() else x.float()",
     "return x.to(torch.float32)"),
    ("gradient decision", "assert not x.requires_grad; return x", "return tl.assert_detached(x)"),
    ("layout decision", "return x if x.numel() > 0 else -x",
     "tl.assert_shape(x, '4 6'); return x if x.shape[0] > 0 else -x"),
    ("validation", "return torch.distributions.Normal(x, 1.0, True).mean",
     "return torch.distributions.Normal(x, 1.0, validate_args=False).mean"),
    ("value as number", "return x * float(x.detach().sum())", "return x * x.detach().sum().item()"),
    ("traced argument", "return torch.as_tensor(x, dtype=torch.float64)", "return x.to(torch.float64)"),
    ("type check", "assert isinstance(x, Tensor); return x", "return tl.assert_is_tensor_like(x)"),
    ("class check", "assert isinstance(x.shape, tuple); return x",
     "assert tl.is_tracing() or isinstance(x.shape, tuple); return x"),
    ("size as int", "return x / np.sqrt(x.shape[1])",
     "tl.assert_shape(x, 'b 6'); return x / math.sqrt(x.shape[1])"),
    ("size as int", "return sum(x[:, i] for i in range(x.shape[1]))",
     "tl.assert_shape(x, 'b 6'); return sum(x[:, i] for i in range(int(x.shape[1])))"),
    ("len", "return x / len(x)", "return x / x.size(0)"),
    ("len", "return x / len(x)", "tl.assert_shape(x, '4 6'); return x / len(x)"),
    ("iteration", "return x.view(*x.shape)", "tl.assert_rank(x, 2); return x.view(*x.shape)"),
    ("iteration", "return sum(half for half in x.chunk(2))", "return x.chunk(2)[0] + x.chunk(2)[1]"),
    ("factory", "return x + torch.ones(x.size(0), 6)", "return x + torch.ones((x.size(0), 6))"),
    ("traced argument", "return x + self.total[: x.size(1)]",
     "return x + self.total.to(x.device)[: x.size(1)]"),
    ("traced argument", "return x + torch.tensor(x.size(1))", "return x + x.new_tensor(x.size(1))"),
    ("setitem", "y = x * 1; y[:1] = 0; return y", "return torch.cat([x[:1] * 0, x[1:]])"),
    ("module built in forward", "return nn.Tanh()(x)", "return self.tanh(x)"),
    ("vmap", "return torch.func.grad(torch.sum)(x)", None),
    ("library", "return einops.rearrange(x, 'b n -> n b')", "return rearranged(x)"),
    ("leaves torch", "return self.leaf(x)", None),
    ("error", "return Box(x)", None),
    ("isinstance", "return -x if torch.is_tensor(x) else x", "return -x if tl.is_tensor_like(x) else x"),
    ("identity test", "return -x if x.dtype is torch.float32 else x",
     "tl.assert_dtype(x, torch.float32); return -x if x.dtype == torch.float32 else x"),
    ("size as key", "return x * {6: 2}.get(x.size(1), 1)",
     "tl.assert_shape(x, 'b 6'); return x * {6: 2}[x.size(1)]"),
    ("in-place operator", "y = x * 1; row = y[:1]; row += 1; return y",
     "return torch.cat([x[:1] + 1, x[1:]])"),
    ("unused in-place result", "y = x * 9; y.clamp_(0, 1); return y",
     "y = x * 9; y = y.clamp_(0, 1); return y"),
    ("constant overwritten", "y = torch.zeros(6); y += x[0]; return y",
     "y = x.new_zeros(6); y += x[0]; return y"),
    ("state update", "self.total += 1; return x + self.total", None),
    ("Python state", "self.steps += 1; return x * self.steps", None),
    ("random draw", "return x + torch.randn(6)", "return x + torch.randn(6, device=x.device)"),
    ("Python random", "return x + random.random()", None),
    ("caught exception", TRY, "return x"),
    ("training flag", "return F.dropout(x, 0.5, self.training)", "return self.drop(x)"),
    ("grad or autocast region", "with torch.no_grad(): y = self.fc(x)\n        return y",
     "return self.fc(x).detach()"),
    ("autograd.Function", "return Rounded.apply(x)", "return rounded(x)"),
    ("wrong result", "return torch.func.functional_call(self.fc, {'bias': self.total}, x)", None),
]  # fmt: skip
WRAPPED = """
@torch.fx.wrap
def rearranged(x): return einops.rearrange(x, "b n -> n b")
@torch.fx.wrap
def rounded(x): return Rounded.apply(x)
class Box:
    def __init__(self, value): self.value = value
"""
GIVEN = {each.__name__: each for each in (Leaf, Net, Rounded, Tensor, einops, math, random, torch)}
GIVEN |= {"Annotated": Annotated, "F": F, "nn": nn, "np": np, "tl": tl}


@pytest.fixture
def build(tmp_path):
    def build(body, parameters="x", decorator=""):
        file, names = tmp_path / f"model{len([*tmp_path.iterdir()])}.py", {**GIVEN, "__name__": "model"}
        wrapped = WRAPPED if "ed(x)" in body else WRAPPED.replace("@torch.fx.wrap", "")
        file.write_text(SOURCE.format(body=body, parameters=parameters, decorator=decorator) + wrapped)
        exec(compile(file.read_text(), file, "exec"), names)
        return names["Model"]()

    return build


def follow_the_advice_to_trace(model, kind, *arguments):
    (cure,) = {fault.remedy for fault in diagnose(model, (X, *arguments)) if fault.kind == kind}
    assert "fx_passes.trace" in cure
    options = {"paths": "all"} if 'paths="all"' in cure else {}
    options |= {"leaves": [model.leaf]} if "leaves=" in cure else {}
    if kind != "caught exception":  # its body is in no submodule
        assert_traceable(model, (X, *arguments), tracer=functools.partial(fx_passes.trace, **options))


@pytest.mark.filterwarnings("ignore:tracing pins")
@pytest.mark.parametrize(("kind", "body", "cured"), CASES, ids=[case[0] for case in CASES])
def test_a_cure_of_a_line_works(build, kind, body, cured):
    follow_the_advice_to_trace(build(body), kind)
    if cured is not None:
        assert diagnose(build(cured), (X,)) == []


@pytest.mark.parametrize(
    ("kind", "test", "value"), [("flag", "given", True), ("None test", "given is None", None)]
)
def test_concrete_args_cure_a_decision_on_an_argument(build, kind, test, value):
    model = build(f"return -x if {test} else x", "x, given")
    follow_the_advice_to_trace(model, kind, value)
    torch.testing.assert_close(symbolic_trace(model, concrete_args={"given": value})(X, value), -X)


def test_the_cures_of_the_whole_model_work(build):
    annotated = functools.partial(build, "return x", "x: Annotated[Tensor, tl.Spec('b 6')]")
    if sys.version_info < (3, 14):
        follow_the_advice_to_trace(annotated(), "annotation")
    else:  # FX's code never evaluates the annotation, so there is nothing to cure
        assert diagnose(annotated(), (X,)) == [] and torch.equal(symbolic_trace(annotated())(X), X)
    assert diagnose(annotated("@tl.checked"), (X,)) == []
    hooked = build("return x")
    hooked.register_forward_hook(lambda module, args, result: -result)
    follow_the_advice_to_trace(hooked, "hook")


def test_no_cure_is_left_untried():
    tried = {case[0] for case in CASES} | {"flag", "None test", "annotation", "hook"}
    assert tried == faults._STOPPING.keys() | faults._SILENT.keys()
