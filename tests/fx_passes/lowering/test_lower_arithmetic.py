import copy
import itertools
import linecache
import math
import random

import pytest
import torch
from torch.export import Dim
from torch.fx import symbolic_trace
from torch.testing import assert_close

import fx_passes
from fx_passes import lower_guards
from tensorlike import GuardError, SpecError
from tests.fx_passes.lowering.forms import (
    quiet_torchscript,
    saved_script,
)

pytestmark = quiet_torchscript

SIZES = ("x.shape[0]", "x.size(1)", "x.numel()", "(x.shape[0] - 5)", "(x.shape[1] / 4)", "(len(x) > 3)")
ITEMS = ("y[0].item()", "y[1].item()")
CONSTANTS = ("2", "3", "(-2)", "0.5", "(-1.5)", "0.1", "True")
FORMS = (
    *(f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "/", "//", "%", "<<", ">>", "&", "^", "<")),
    *(f"{name}({{}}, {{}})" for name in ("min", "max")),
    *(f"{name}({{}})" for name in ("-", "+", "abs", "int", "float", "round")),
    *(f"math.{name}({{}})" for name in ("floor", "ceil", "trunc")),
)
# torch cannot export some of these for dynamic sizes, and says so.
HARDER = ("({} ** {})", "math.sqrt({})", "math.log({})", "math.log2({})")


def expression(draw, forms, leaves, depth):
    if depth == 0:
        return draw.choice(leaves)
    form = draw.choice(forms)
    operands = [expression(draw, forms, leaves, depth - 1), draw.choice(leaves + CONSTANTS)][
        : form.count("{}")
    ]
    return form.format(*draw.sample(operands, len(operands)))


def function_of(body):
    source, namespace = f"def function(x, y):\n    return {body}\n", {"math": math, "torch": torch}
    linecache.cache[f"<{body}>"] = (len(source), None, source.splitlines(keepends=True), f"<{body}>")
    exec(compile(source, f"<{body}>", "exec"), namespace)
    return namespace["function"]


def exported(traced, strict):
    lowered, sizes = lower_guards(traced, "export"), ({0: Dim.AUTO, 1: Dim.AUTO}, None)
    return torch.export.export(lowered, copy.deepcopy(EXAMPLE), dynamic_shapes=sizes, strict=strict).module()


def outcome(module, *inputs):
    try:
        return module(*inputs)
    except (ArithmeticError, ValueError, TypeError, RuntimeError, GuardError, torch.jit.Error):
        return None


def same(result, expected, *context):
    assert repr(result) == repr(expected), (result, expected, context)
    assert_close(result, expected, rtol=1e-15, atol=0, equal_nan=True)


EXAMPLE = (torch.ones(4, 3, dtype=torch.int64), torch.tensor([3, 2]))
XS = [torch.ones(shape, dtype=torch.int64) for shape in ((4, 3), (2, 6), (7, 2), (5, 10))]
YS = [torch.tensor(pair) for pair in ([3, 2], [-7, 2], [True, False], [2**40, -1])]
YS += [torch.tensor(pair, dtype=torch.float64) for pair in ([2.5, -0.1], [-3.5, 1e-3], [math.nan, 2.0])]


def programs(seed, count, forms, leaves, uses):
    """Random expressions that the example can take, as text, as a function and traced."""
    draw = random.Random(seed)
    while count:
        body = uses.format(expression(draw, forms, leaves, draw.choice((1, 2, 2))))
        function = function_of(body)
        if outcome(function, *EXAMPLE) is not None and "j" not in repr(function(*EXAMPLE)):
            count -= 1
            yield body, function, fx_passes.trace(function, EXAMPLE)


def check_script(seed, count):
    for body, _, traced in programs(seed, count, FORMS + HARDER, SIZES + ITEMS, "(n := {}), x * n, n - x"):
        script = saved_script(traced)
        for inputs in itertools.product(XS, YS):
            if "**" in body or "<<" in body:
                inputs = (inputs[0], inputs[1].clamp(max=9) if inputs[1].max() > 9 else inputs[1])
            expected, result = outcome(traced, *inputs), outcome(script, *inputs)
            if result is None and expected is not None:
                with pytest.raises((torch.jit.Error, RuntimeError), match=r"64 bits|math domain"):
                    script(*inputs)
            elif expected is not None or result is not None:
                same(result, expected, body, inputs)


def check_export(seed, count, strict=False):
    for body, function, traced in programs(seed, count, FORMS, SIZES, "x * {}"):
        module = exported(traced, strict)
        same(module(*EXAMPLE), function(*EXAMPLE), body)
        for x in XS:
            try:
                result = module(x, EXAMPLE[1])
            except (AssertionError, RuntimeError, ArithmeticError, ValueError):
                continue
            expected = outcome(function, x, EXAMPLE[1])
            if expected is not None:  # torch simplifies `n // n`
                same(result, expected, body, x.shape)


def test_random_arithmetic_in_a_saved_script():
    check_script(seed=1, count=12)


@pytest.mark.parametrize(("strict", "count"), [(False, 20), (True, 4)])
def test_random_arithmetic_in_an_exported_program(strict, count):
    check_export(4, count, strict)


@pytest.mark.parametrize(
    "body",
    [
        "x * 2 ** x.shape[1], x * 2 ** (x.shape[0] - 4), x * x.shape[0] ** -1",
        "x * round(x.shape[1] / 4), x * max(x.shape[0] / 4, 1), x * min(1, 2, x.shape[0] / 4)",
        "x.shape[0] // 0.1, (x.shape[0] - 3) % -0.3, (-2) ** x.shape[0]",
        "(x > 0) * (len(x) > 3), (len(x) > 3) + (len(x) > 4), x * math.prod(x.shape)",
        "x.view(-1)[: 2 ** (x.shape[0] - 2)], x.view(-1)[2 ** (x.shape[0] - 2) // 3]",
        "x.new_zeros(2 ** (x.shape[0] - 2), 2), x.new_zeros([2 ** (x.shape[0] - 2)])",
        "torch.tensor(y[0].item()), torch.tensor(x.shape[0] / 7, dtype=torch.float64)",
        "torch.full((2,), max(x.shape[0] / 4, 1)), torch.arange(max(x.shape[0] / 4, 1))",
        "x * -y[0].item(), x * abs(y[0].item()), x * math.log(x.shape[0], 3), x * math.hypot(3, 4)",
        "x if y[1].item() else -x, x * float(y[0])",
    ],
)
def test_numbers_keep_their_types_where_a_script_uses_them(body):
    function = function_of(body)
    script = saved_script(fx_passes.trace(function, EXAMPLE))
    for inputs in itertools.product(XS, (YS[0], YS[3], YS[4])):
        same(script(*inputs), function(*inputs), inputs)


def test_a_number_on_the_left_of_a_tensor_under_the_stock_tracer():
    function = function_of("(n := y[0].item()) * x, n - x, n / x, n % (x + 1), n < x, (x.shape[0] > 3) * x")
    script = saved_script(symbolic_trace(function))
    for inputs in itertools.product(XS[:2], (YS[0], YS[4])):
        same(script(*inputs), function(*inputs), inputs)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x / (x.shape[1] / (x.shape[0] - 2))", "division by zero"),
        ("x * math.sqrt(x.shape[0] - 3)", "math domain"),
        ("x * (2 ** (x.shape[1] * 20) % 7)", "64 bits"),
    ],
)
def test_a_script_raises_where_it_cannot_give_pythons_number(body, words):
    with pytest.raises(torch.jit.Error, match=words):
        saved_script(fx_passes.trace(function_of(body), EXAMPLE))(XS[1], YS[0])


@pytest.mark.parametrize(
    "body", ["x * round(x.shape[0] / 7, 2)", "x * math.gamma(x.shape[0])", "x * (x.shape[0] % 2**70)"]
)
def test_what_a_script_would_compute_otherwise_is_refused(body):
    with pytest.raises(SpecError, match="TorchScript"):
        lower_guards(fx_passes.trace(function_of(body), EXAMPLE), "script")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "x * (-2) ** x.shape[0] + int(len(x) > 3) + (x.shape[0] ^ 5) + int(x.shape[1] / 4)",
        "x * max(x.shape[0], 0.5)",
        "x * min(len(x) > 3, False) + max(len(x) > 3, True) + ((len(x) > 3) ^ True)",
        "x * (x.numel() // 0.1)",
    ],
)
def test_where_export_would_differ_from_python(body, strict):
    function = function_of(body)
    module = exported(fx_passes.trace(function, EXAMPLE), strict)
    for x in XS[:1] if "//" in body else XS:
        same(module(x, YS[0]), function(x, YS[0]))
