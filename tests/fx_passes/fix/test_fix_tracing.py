"""`fix` leaves the checks that keep the stock tracer from a model which it would get wrong, and no others."""

import textwrap

import pytest
import torch

pytest.importorskip("libcst")

from fx_passes._doctor.diagnose import diagnose
from fx_passes._fix.convert import convert

HEADER = """\
import functools
import math
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
"""
MODEL = """
CALLS, SCALE = [], 2

class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

class MyDropout(nn.Dropout):
    pass

def noise(shape):
    return torch.randn(shape)

def scaled(x, by=None):
    return x if by is None else x * by

def same(x):
    return x

@torch.no_grad()
def frozen(x):
    return x * 2

@torch.fx.wrap
def wrapped(x):
    return x + random.random()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.mine = nn.Linear(4, 4), nn.Dropout(), MyDropout()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()])
        self.weight, self.bias = nn.Parameter(torch.ones(4)), None
        self.register_buffer("mean", torch.ones(4))
        self.rng, self.steps, self.epsilon, self.log = np.random.default_rng(), 0, 0.5, []

    def anneal(self):
        self.epsilon *= 0.9

    @property
    def mode(self):
        return self.training

    def forward(self, x, mask=None):
        global SCALE
        assert x.dim() == 2
        y = self.fc(x)
{}
        return y
"""
LOST = """
y = F.dropout(y, 0.5, self.training)
y = y * self.mode
y = y * getattr(self, "training")
y = self.mine(y)
y = self.drop.forward(y)
y = y * torch.is_grad_enabled()
y = y + random.random()
y = y + np.random.rand()
y = y + self.rng.normal()
y = y + time.time()
y = y + torch.randn(4)
y = y + torch.randn_like(self.mean)
y = y + torch.empty(4).normal_()
y = y + F.dropout(self.mean)
y = y + noise(4)
y = y + noise(len(x))
y = y + noise(x.dim())
y = y * 2 if x.__class__ == Tensor else y
y = y + sum(torch.rand_like(each) for each in (y, self.mean))
y = y + sum(map(noise, [4]))
y = y + torch.distributions.Normal(0.0, 1.0).rsample()
y = y * self.epsilon
SCALE = 3
self.latest = y
self.steps += 1
self.mean.add_(1)
self.mean[0] = 1
self.log.append(y)
log = self.log; log += [y]
CALLS.append(1)
setattr(self, "latest", y)
self.drop.eval()
table = torch.zeros(4); table[0] = y.sum()
table = torch.zeros(4); table += y[0]
torch.add(y, 1, out=x)
x += 1
row = y[0]; row += 1
kept = y; y += 1; y = y + kept
other = same(x); other += 1
other = self.drop(x); other += 1
y.clamp_(0, 1)
F.relu(y, inplace=True)
y = y if mask is None else y * mask
y = scaled(y, mask)
y = y * 2 if isinstance(y, Tensor) else y
y = y * 2 if torch.is_tensor(y) else y
y = y * 2 if isinstance(self.weight, nn.Parameter) else y
y = y * 2 if hasattr(x, "batch_size") else y
y = y * 2 if y.dtype is torch.float32 else y
y = y * 2 if str(y.dtype) == "torch.float32" else y
y = y * {4: 2}.get(y.size(1), 1)
with torch.no_grad(): y = y * 2
with torch.autocast("cpu"): y = self.fc(y)
y = frozen(y)
y = Rounded.apply(y)
y = torch.utils.checkpoint.checkpoint(self.fc, y)
try: y = y.cholesky()\\nexcept RuntimeError: pass
"""
KEPT = """
y = self.drop(y).relu() / math.sqrt(4) + self.mean
y = y + torch.randn_like(y) + torch.randn_like(self.weight)
y = y + noise(y.shape) + torch.rand((y.size(0), 4))
y = y + same(y).exp() * torch.randn_like(same(y))
y = scaled(y) + scaled(y, 2)
y = y if self.bias is None else y + self.bias
y += x
x = self.fc(x); x += y; y = F.relu(x, inplace=True)
total = 0; total += y; y = total * float(np.sqrt(2))
parts = []; parts.append(y); parts += [x]; y = torch.cat(parts)
named = {}; named["y"] = y; y = named["y"]
for layer in self.layers: y = layer(y)
y = functools.reduce(torch.add, [y, x])
y = F.scaled_dot_product_attention(y, y, y)
y = y.clamp_(0, 1)
y = wrapped(y)
if mask is not None: assert mask.dim() == 2
"""


def model_with(line):
    return HEADER + MODEL.replace("{}", textwrap.indent(line.replace("\\n", "\n"), " " * 8))


@pytest.mark.parametrize("line", LOST.strip().splitlines())
def test_a_check_stays_before_what_the_stock_tracer_would_lose(line):
    source = model_with(line).encode()
    result = convert(source)
    assert result.source == source
    [(_, reason)] = result.left_alone
    assert "stock tracer from Model" in reason and "fx_passes.trace" in reason


@pytest.mark.parametrize("line", KEPT.strip().splitlines())
def test_ordinary_code_is_converted_and_then_traced_rightly(line, write, command):
    path = write("ordinary.py", model_with(line))
    assert "0 left alone" in command("fix", "--write", path).err
    exec(compile(path.read_text(), path, "exec"), namespace := {})
    if "wrapped" not in line:  # which draws in Python
        faults = diagnose(namespace["Model"](), (torch.ones(3, 4), torch.ones(3, 4)))
        assert [fault.problem for fault in faults] == []


PARTS = """
def flat(x: Tensor):
    assert x.dim() == 2
    return x

class Checked(nn.Module):
    def forward(self, x):
        return flat(x)

class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn(4)
"""
PARENT = """
class Parent(nn.Module):
    def __init__(self, {}):
        super().__init__()
        {}

    def forward(self, x):
        return F.dropout({}, 0.5, self.training)
"""
LOOP = "functools.reduce(lambda y, layer: layer(y), self.layers, x)"
USERS = {
    "helper": PARENT.format("", "pass", "parts.flat(x)"),
    "child": PARENT.format("", "self.child = Checked()", "self.child(x)"),
    "given": PARENT.format("child", "self.child = child", "self.child(x)") + "Parent(Checked())",
    "given from outside": PARENT.format("child", "self.child = child", "self.child(x)"),
    "default": PARENT.format("kind=Checked", "self.child = kind()", "self.child.forward(x)") + "Parent()",
    "function": PARENT.format("", "self.step = functools.partial(flat)", "self.step(x)"),
    "list": PARENT.format(
        "", "self.layers = nn.ModuleList(); self.layers.append(Checked())", "self.layers[0](x)"
    ),
    "loop": PARENT.format("", "self.layers = nn.ModuleList([Checked()])", LOOP),
    "added": PARENT.format("", "self.add_module('child', Checked())", "self.child(x)"),
    "by name": PARENT.format("n", "setattr(self, f'l{n}', getattr(parts, n)())", "getattr(self, f'l{0}')(x)")
    + "Parent('Checked')",
    "registry": "KINDS = {'a': Checked}\n"
    + PARENT.format("n: str", "self.child = KINDS[n]()", "self.child(x)"),
    "set later": PARENT.format("", "pass", "self.child(x)") + "model = Parent()\nmodel.child = Checked()",
    "siblings": "def build():\n    return nn.Sequential(Noisy(), Checked())",
    "unpacked": "layers = [Checked()]\nlayers += [Noisy()]\nmodel = nn.Sequential(*layers)",
    "appended": "model = nn.Sequential(Checked())\nmodel.append(Noisy())",
    "nested": "model = nn.Sequential(nn.Sequential(Checked()), nn.Sequential(Noisy()))",
    "another library": "from timm.layers import DropPath\nmodel = nn.Sequential(Checked(), DropPath())",
    "heir": "class Heir(Checked):\n    def forward(self, x):\n"
    "        return super().forward(x) * self.training",
    "sequence": "class Both(nn.Sequential):\n    def __init__(self):\n"
    "        super().__init__(Checked(), Noisy())",
    "plain function": "def policy(x):\n    return flat(x) + random.random()",
    "hook": "model = Checked()\nmodel.register_forward_hook(print)",
    "autograd": "class Flat(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x):\n"
    "        return flat(x)",
}
BYSTANDERS = {
    "apart": "first, second = nn.Sequential(Checked()), nn.Sequential(Noisy())",
    "another child": PARENT.format("child", "self.child = child", "self.child(x)") + "Parent(nn.Tanh())",
    "agent": """
class Agent:
    def __init__(self):
        self.q, self.steps = Checked(), 0

    def act(self, state):
        self.steps += 1
        with torch.no_grad():
            return 0 if random.random() < 0.1 else self.q(state).argmax()

def train(steps):
    model = Checked().to("cpu")
    with torch.no_grad():
        model(torch.randn(steps, 4))
""",
}


def fix_parts(user, write, command):
    """Only the file with the check is named, and its user is in another folder."""
    write("pkg/__init__.py", "from .parts import *\n")
    write("models/user.py", HEADER + "from pkg import Checked, Noisy, flat, parts\n" + user + "\n")
    return command("fix", write("pkg/parts.py", HEADER + PARTS))


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_a_check_stays_for_the_sake_of_a_parent_in_another_file(user, write, command):
    status, out, err = fix_parts(user, write, command)
    assert (status, out) == (0, "")
    assert "parts.py:12: left alone: it may be all that keeps the stock tracer from" in err


@pytest.mark.parametrize("user", BYSTANDERS.values(), ids=BYSTANDERS)
def test_a_fault_that_no_trace_would_meet_stops_nothing(user, write, command):
    assert "Would convert 1 check" in fix_parts(user, write, command).err


def test_the_reason_names_the_model_and_the_line(write, command):
    assert (
        fix_parts(USERS["child"], write, command)
        .err.splitlines()[0]
        .endswith(
            "from Parent, where that tracer would freeze `self.training` (models/user.py:18); "
            "fx_passes.trace takes the model as it is"
        )
    )
