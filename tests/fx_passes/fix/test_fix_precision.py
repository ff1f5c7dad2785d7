"""Of the checks in a model that the stock tracer would get wrong, `fix` leaves only those that it needs."""

import textwrap

import pytest
import torch

pytest.importorskip("libcst")

from fx_passes._fix.convert import convert

HEAD = """\
import functools
import random
import threading

import torch
from torch import Tensor, nn

import tensorlike as tl
"""
MODEL = """
def flat(x: Tensor):
    assert x.dim() == 2
    return x

def whole(x: Tensor):
    assert x.dim() == 2
    return x

torch.fx.wrap("whole")

def lazily(x: Tensor):
    assert x.dim() == 2
    yield x

def skipped(function):
    return lambda x: x

@skipped
def never(x: Tensor):
    assert x.dim() == 2
    return x

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.is_strict = nn.Linear(4, 4), False
        self.register_buffer("mean", torch.ones(1, 4))

    def forward(self, x: Tensor, flag: bool = False):
{}
        assert x.size(1) == 4, "last"
        return x * self.training
"""
# Whatever comes of the last check, the tracer does not get past these.
STOPS = """
assert x.dim() == 2
if x.dim() != 2: raise ValueError
assert len(x.shape) in (2, 3) and self.is_strict
rows = self.fc(x).size(0); assert rows > 1
x = flat(x)
if x.size(0) > 1: x = -x
if x.sum() > 0: x = -x
if self.is_strict: flat(x)\\nelse: assert x.ndim > 1
with torch.no_grad(): flat(x)
"""
MAY_PASS = """
if self.is_strict: assert x.dim() == 2
if self.is_strict and x.sum() > 0: x = -x
if flag: x = -x
for _ in range(0): assert x.dim() == 2
x = flat(x) if self.is_strict else x
[flat(x) for _ in ()]
flat(self.mean)
assert self.mean.dim() == 2
y = x if self.is_strict else self.mean; assert y.dim() == 2
x = whole(x)
lazily(x)
never(x)
try: flat(x)\\nexcept Exception: pass
tl.assert_rank(x, 2); assert x.dim() == 2
schema = tl.Schema({"x": "f32[batch width]"}); schema.validate({"x": x}); assert x.dim() == 2
"""


def fixed(source):
    """The source after `fix`, to which a second run adds nothing."""
    result = convert((HEAD + source).encode()).source
    assert convert(result).source == result
    return result.decode()


def model_with(lines):
    return MODEL.replace("{}", textwrap.indent(lines.replace("\\n", "\n"), " " * 8))


def assert_refused(source, write):
    exec(compile(source, write("model.py", source), "exec"), namespace := {})
    with pytest.raises((torch.fx.proxy.TraceError, RuntimeError), match=r"control flow|'len'"):
        torch.fx.symbolic_trace(namespace["Model"](), concrete_args={"flag": False})


@pytest.mark.parametrize("lines", STOPS.strip().splitlines())
def test_a_check_behind_a_sure_stop_is_converted(lines, write):
    source = fixed(model_with(lines))
    assert "assert x.size(1)" not in source
    assert_refused(source, write)


@pytest.mark.parametrize("lines", MAY_PASS.strip().splitlines())
def test_a_check_stays_behind_what_may_let_the_tracer_pass(lines, write):
    source = fixed(model_with(lines))
    assert "assert x.size(1)" in source
    assert_refused(source, write)


@pytest.mark.parametrize(
    ("later", "is_converted"),
    [
        ("if x.isnan().any(): x = -x", True),
        ("assert (x > 0).all()", True),
        ("if x.dim() == 2: x = -x", False),  # which the guard would let through
        ("if self.is_strict: return x * self.training\\nif x.isnan().any(): x = -x", False),
    ],
)
def test_a_model_that_is_refused_anyway_needs_no_check(later, is_converted, write):
    source = fixed(model_with(f'assert x.dim() == 2, "first"\\n{later}'))
    assert ('assert x.dim() == 2, "first"' not in source) == is_converted
    assert_refused(source, write)


def test_an_assert_is_no_sure_stop_where_the_project_switches_asserts_off(write, command):
    write("Makefile", "train:\n\tpython -O model.py\n")
    path = write("model.py", HEAD + model_with("assert x.dim() == 2\\nif x.size(0) == 0: raise ValueError"))
    command("fix", "--write", path)
    assert "if x.size(0) == 0" in path.read_text()


HELPER = "def _flat(x: Tensor):\n    assert x.dim() == 2\n    return x\n"
NOISY = "def _noisy(x: Tensor):\n    assert x.dim() == 2\n    return x + random.random()\n"
METHOD = """\
class Thing({}):
    def {}(self, {}):
        x = self.data = torch.as_tensor(given)
        assert x.dim() == 2
        return x + random.random()
"""
MODULE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(1, 4))

    def forward(self, x):
        return x * {} * self.training
"""
DECORATED = """
def logged(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x)
    return wrapper

@logged
def _other(x):
    return x

@logged
"""
# Each has one check, and whether it is converted.
PROGRAMS = {
    "a private function": (True, NOISY),
    "a private function that is traced": (False, NOISY + "torch.fx.symbolic_trace(_noisy)"),
    "a public function": (False, NOISY + "def act(x):\n    return _noisy(x)"),
    "a function of a path": (True, NOISY + "def load(path: str):\n    return _noisy(torch.load(path))"),
    "a module's constructor": (True, METHOD.format("nn.Module", "__init__", "given: Tensor")),
    "a module's public method": (False, METHOD.format("nn.Module", "values", "given: Tensor")),
    "a module's private method": (True, METHOD.format("nn.Module", "_values", "given: Tensor")),
    "a method that a tracer names": (
        False,
        METHOD.format("nn.Module", "_values", "given: Tensor") + "traced_func_name = '_values'",
    ),
    "a trainer's method": (True, METHOD.format("", "train", "given: int")),
    "a callable object": (False, METHOD.format("", "__call__", "given: Tensor")),
    "an heir of Python's": (True, METHOD.format("threading.Thread", "_values", "given: Tensor")),
    "an heir of a container": (
        True,
        "import tensordict\n" + METHOD.format("tensordict.TensorClass", "_values", "given: Tensor"),
    ),
    "an heir of an unseen layer": (
        False,
        "import tensordict.nn\n"
        + METHOD.format("tensordict.nn.TensorDictModule", "_values", "given: Tensor"),
    ),
    "a constant is checked": (True, HELPER + MODULE.format("_flat(torch.ones(1, 4))")),
    "a parameter is checked": (False, HELPER + MODULE.format("_flat(self.scale)")),
    "a layer's weight is checked": (False, HELPER + MODULE.format("_flat(self.fc.weight)")),
    "a layer's result is checked": (False, HELPER + MODULE.format("_flat(self.fc(torch.ones(1, 4)))")),
    "it only shares a decorator": (True, DECORATED + HELPER + MODULE.format("_other(x)")),
    "it is called through a decorator": (False, DECORATED + HELPER + MODULE.format("_flat(x)")),
}
UNSEEN = """
class Thing:
    def _review(self, x: Tensor):
        assert x.dim() == 2

class Net(nn.Module):
    def __init__(self, thing):
        super().__init__()
        self.thing = thing

    def forward(self, x):
        return self.thing._review({}) * self.training
"""
PROGRAMS["an unseen object's method fits"] = (False, UNSEEN.format("x"))
PROGRAMS["an unseen object's method takes more"] = (True, UNSEEN.format("x, 2"))
# More functions than a variable keeps, so that the analysis loses them.
MANY = "".join(f"def _step{n}(x): return x\n" for n in range(40))
TABLE = "STEPS = [{}" + "".join(f"_step{n}, " for n in range(40)) + "]\n" + MODULE.format("STEPS[0](x)")
PROGRAMS["it is one of many steps"] = (False, HELPER + MANY + TABLE.format("_flat, "))
PROGRAMS["it is none of many steps"] = (True, HELPER + MANY + TABLE.format(""))


@pytest.mark.parametrize(("is_converted", "source"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_check_stays_only_if_a_proxy_may_get_to_it(is_converted, source):
    assert ("assert x.dim()" not in fixed(source + "\n")) == is_converted
