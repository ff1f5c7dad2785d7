"""Every way to run a value rule, in every dtype, against a reference in Python's exact numbers."""

import functools
import math
import operator
import pickle
import random
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import fx_passes
import tensorlike as tl
from fx_passes._analysis.implication import implies_rules
from tensorlike import GuardError, Spec, SpecError
from tensorlike._base.origin import Origin
from tensorlike._match.matcher import match_value
from tensorlike._spec.spec import parsed_spec

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|quantize)")

INF, NAN = math.inf, math.nan
FLOAT8 = [getattr(torch, f"float8_{kind}") for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8]
INTEGERS = [torch.bool, *(getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES = FLOATS + INTEGERS

MAGNITUDES = [0, 1, 2, 0.1, 0.5, 0.7, 1e-10, 5e-324, 127, 255, 448, 449, 65504, 65510, 1e5, 2**24 + 1, 2**32]
MAGNITUDES += [2**53, 2**53 + 1, 2.0**60, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 1, 2**64]
MAGNITUDES += [1e39, 1e308, 10**400, INF]
NUMBERS = MAGNITUDES + [-number for number in MAGNITUDES[1:]]
TOLERANCES = [None, None, None, 0, 1, 0.3, 2.5]
COMPARISONS = {"low": operator.ge, "high": operator.le, "above": operator.gt, "below": operator.lt}


def exact_limit(bound, dtype, slack=0):
    if abs(bound) > sys.float_info.max:
        return bound
    if not dtype.is_floating_point:
        return Fraction(bound) + Fraction(slack) if bound % 1 == 0 else bound + slack
    limit = float(bound) + slack
    in_range = torch.finfo(dtype).min <= limit <= torch.finfo(dtype).max
    return torch.tensor(limit, dtype=torch.float64).to(dtype).item() if in_range else limit


def reference(x, atol=None, **rules):
    def holds(value, place, name, rule):
        if name == "finite":
            return math.isfinite(value)
        if name in ("one_of", "none_of"):
            return (value in [exact_limit(member, x.dtype) for member in rule]) == (name == "one_of")
        bound = rule[place] if isinstance(rule, list) else rule
        slack = {"low": -1, "high": 1}.get(name, 0) * (atol or 0)
        return bound == bound and COMPARISONS[name](value, exact_limit(bound, x.dtype, slack))

    return all(holds(value, n, *rule) for n, value in enumerate(x.tolist()) for rule in rules.items())


def near(number, dtype, step):
    """The value of `dtype` that is `step` places from the one nearest to `number`."""
    if dtype.is_floating_point:
        double = number if abs(number) <= sys.float_info.max else INF if number > 0 else -INF
        bits = getattr(torch, f"int{8 * dtype.itemsize}")
        return (torch.tensor([float(double)], dtype=torch.float64).to(dtype).view(bits) + step).view(dtype)
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    whole = int(min(max(number, least), most)) + step
    return torch.tensor([min(max(whole, least), most)], dtype=dtype)


def around(numbers, dtype, steps=(-1, 0, 1)):
    return [torch.cat([near(number, dtype, step) for number in numbers]) for step in steps]


def passes(function, *arguments):
    try:
        with torch.jit.optimized_execution(False):
            function(*arguments)
    except (AssertionError, RuntimeError, torch.jit.Error) as error:
        assert "expected" in str(error)
        return False
    return True


def random_rules(rng):
    """Some rules, and the numbers near which their verdicts change."""
    name, numbers = rng.choice([*COMPARISONS] * 2 + ["one_of", "none_of"]), rng.choices(NUMBERS, k=2)
    if name in COMPARISONS and rng.random() < 0.6:
        numbers = numbers[:1]
    rules = {name: numbers if len(numbers) == 2 else numbers[0]}
    if name in ("low", "high"):
        rules["atol"] = rng.choice(TOLERANCES)
    if rng.random() < 0.1:
        rules["finite"] = True
    return rules, numbers


def samples(numbers, dtypes=DTYPES):
    for dtype in dtypes:
        yield from around(numbers, dtype, (-3, -1, 0, 1, 3))
        if dtype.is_floating_point:
            yield torch.tensor([NAN] * len(numbers)).to(dtype)


def lowered_forms(traced):
    return {
        "fx": pickle.loads(pickle.dumps(fx_passes.lower_guards(traced))),
        "script": torch.jit.script(fx_passes.lower_guards(traced, "script")),
        "for export": fx_passes.lower_guards(traced, "export"),
    }


def assert_all_say(expected, forms, *arguments):
    verdicts = {name: passes(form, *arguments) for name, form in forms.items()}
    assert verdicts == dict.fromkeys(forms, expected), arguments


def guarded_by(spec):
    return lambda x: tl.assert_matches(x, spec).dim()


@pytest.mark.parametrize("seed", range(4))
def test_fixed_rules(seed):
    rng = random.Random(seed)
    for _ in range(15):
        rules, numbers = random_rules(rng)
        spec = Spec(**rules)
        forms = {
            "guard": guarded_by(spec),
            "matcher": lambda x, spec=spec: match_value(x, parsed_spec(str(spec)), {}, Origin()),
            "schema": tl.Schema.from_json(tl.Schema(spec).to_json()).validate,
        }
        for x in samples(numbers, rng.sample(DTYPES, 6)):
            assert_all_say(reference(x, **rules), forms, x)


@pytest.mark.parametrize("seed", range(12))
def test_fixed_rules_in_graphs(seed):
    rng = random.Random(100 + seed)
    rules, numbers = random_rules(rng)
    dtypes = [rng.choice(FLOATS[:4])] if seed % 4 == 0 else DTYPES
    traced = symbolic_trace(guarded_by(Spec(dtype=dtypes if len(dtypes) == 1 else None, **rules)))
    forms = {"traced": traced, **lowered_forms(traced)}
    for x in samples(numbers, dtypes):
        assert_all_say(reference(x, **rules), forms, x)


def bounded(name, atol):
    return lambda x, bound: tl.assert_in_range(x, atol=atol, **{name: bound}).dim()


@pytest.mark.parametrize(("name", "atol"), [("low", None), ("high", None), ("low", 2.5), ("high", 0.3)])
def test_a_tensor_bound_is_like_its_numbers(name, atol):
    rng, guard = random.Random(f"{name}{atol}"), bounded(name, atol)
    traced = symbolic_trace(guard)
    forms = {"guard": guard, "traced": traced, **lowered_forms(traced)}
    forms["vmap"] = torch.vmap(lambda x, bound: x.new_zeros(guard(x, bound)))
    for _ in range(60):
        bound = near(rng.choice(NUMBERS), rng.choice(DTYPES), rng.choice((-1, 0, 1)))
        number = bound.item()
        for x in around([0 if math.isnan(number) else number], rng.choice(DTYPES), (-3, -1, 0, 1)):
            expected = reference(x, atol, **{name: number})
            assert_all_say(expected, forms, x, bound)
            assert math.isnan(number) or passes(guard, x, number) == expected


@pytest.mark.parametrize("seed", range(2))
def test_a_number_beside_a_tensor_bound(seed):
    rng, lowest = random.Random(seed), torch.tensor(-INF)
    for number in NUMBERS:
        atol = rng.choice(TOLERANCES)
        for x in around([number], rng.choice(DTYPES)):
            guard = functools.partial(tl.assert_in_range, low=lowest, high=number, atol=atol)
            forms = {"guard": guard, "vmap": torch.vmap(guard)}
            assert_all_say(reference(x, atol, high=number), forms, x)


@pytest.mark.parametrize("kind", [float, int])
def test_a_traced_python_number_as_a_bound(kind):
    def guard(x, bound, atol):
        return tl.assert_in_range(x, high=bound, atol=atol).dim()

    guard.__annotations__ = {"bound": kind, "atol": float}
    traced = symbolic_trace(guard)
    forms = {"traced": traced, **lowered_forms(traced)}
    for number in (0.1, 1e39, 2.0**60) if kind is float else (255, 2**60 + 1):
        for x in samples([number], [torch.float16, torch.float64, torch.uint8, torch.int64]):
            for atol in (0.0, 1.5):
                assert_all_say(reference(x, atol, high=number), forms, x, number, atol)


CAPTURES = {
    "trace": fx_passes.trace,
    "make_fx": lambda function, example: make_fx(function, tracing_mode="symbolic")(*example),
    "compile": lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True),
    "export": lambda function, example: torch.export.export(Calls(function), example).module(),
    "lowered and exported": lambda function, example: torch.export.export(
        fx_passes.lower_guards(symbolic_trace(function), "export"), example
    ).module(),
}


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, bound):
        return self.function(x, bound)


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        (torch.uint64, torch.tensor([2**63 - 1])),
        (torch.float16, torch.tensor([1e5])),
        (torch.float8_e4m3fn, torch.tensor([0.1])),
    ],
)
def test_captured_graphs(capture, dtype, bound):
    def guard(x, bound):
        return tl.assert_in_range(x, -(2**70), bound).double()

    torch.compiler.reset()
    captured = CAPTURES[capture](guard, (near(0, dtype, 0), bound))
    cases = around([bound.item()], dtype)
    expected = [reference(x, high=bound.item()) for x in cases]
    assert [passes(captured, x, bound) for x in cases] == expected and len(set(expected)) == 2


GUARDS_WITH_MIXED_BOUNDS = {
    "an array beside a tensor": lambda x, bound: tl.assert_in_range(x, ZEROS, bound) + 1,
    "a NumPy scalar beside a tensor": lambda x, bound: tl.assert_in_range(x, HALF, bound) + 1,
    "a tensor as the tolerance": lambda x, bound: tl.assert_in_range(x, high=0, atol=bound.sum()) + 1,
    "a traced float": lambda x, bound: tl.assert_in_range(x, high=x.shape[0] / 2) + bound,
}
ZEROS, HALF = np.zeros(2), np.float32(0.5)


@pytest.mark.parametrize("name", GUARDS_WITH_MIXED_BOUNDS)
def test_mixed_kinds_of_bound_in_graphs(name):
    guard, x, bound = GUARDS_WITH_MIXED_BOUNDS[name], torch.ones(2), torch.ones(1)
    torch.compiler.reset()
    forms = {capture: CAPTURES[capture](guard, (x, bound)) for capture in CAPTURES}
    assert_all_say(True, forms, x, bound)
    assert_all_say(False, forms, x * 1.5, bound)


def test_a_bound_that_changes_in_place_is_read_again():
    x, tensor, array = torch.ones(1, 1), torch.tensor(5.0), pytest.importorskip("mlx.core").array([5.0])
    bounds = [((tensor,),), array]
    assert all(passes(tl.assert_in_range, x, 0, bound) for bound in bounds)
    tensor.zero_()
    array[0] = 0
    assert not any(passes(tl.assert_in_range, x, 0, bound) for bound in bounds)


def test_bounds_line_up_under_nested_vmaps():
    def guard(row, bound):
        return tl.assert_in_range(row, high=bound)

    rows = torch.tensor([[1.0, 1.0], [2.0, 2.0]])
    assert passes(torch.vmap(guard), rows, torch.tensor([1.0, 2.0]))
    assert passes(torch.vmap(guard, (1, None)), rows, torch.tensor([1.0, 2.0]))
    every_pair = torch.vmap(torch.vmap(guard, (0, None)), (None, 0))
    assert passes(every_pair, rows, torch.tensor([2.0, 3.0]))
    assert not passes(every_pair, rows, torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "mlx.core"])
def test_other_libraries_as_values_and_as_bounds(library):
    rng, convert = random.Random(library), pytest.importorskip(library).array
    dtypes = [torch.float16, torch.float32, torch.bool, torch.int8, torch.uint16, torch.uint32]
    dtypes += [torch.float64, torch.uint64] * (library == "numpy")
    for number in rng.sample(NUMBERS, 30):
        bound = near(number, rng.choice(dtypes), 0)
        for x in around([number], rng.choice(dtypes)):
            expected = reference(x, high=bound.item())
            array, ends = convert(x.numpy()), convert(bound.numpy())
            for end in (bound, ends, ends[0]):
                assert passes(tl.assert_in_range, array, None, end) == expected
                assert passes(tl.assert_in_range, x, torch.tensor(-INF), end) == expected


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_other_libraries_integers_of_a_few_bits(library):
    nibbles = pytest.importorskip(library).array(np.array([-8, 7], pytest.importorskip("ml_dtypes").int4))
    assert passes(tl.assert_in_range, nibbles, -8, 7) and not passes(tl.assert_in_range, nibbles, -7, 7)


def test_one_bound_implies_another_only_where_every_dtype_agrees():
    rng, implied = random.Random(0), 0
    for _ in range(150):
        name, numbers = rng.choice([*COMPARISONS]), rng.choices(NUMBERS, k=2)
        atol = rng.choice(TOLERANCES) if name in ("low", "high") else None
        met, wanted = ({name: number, "atol": atol} for number in numbers)
        if implies_rules(*(parsed_spec(str(Spec(**rules))).rules for rules in (met, wanted))):
            implied += 1
            cases = [x for number in numbers for dtype in DTYPES for x in around([number], dtype)]
            assert all(reference(x, **wanted) for x in cases if reference(x, **met))
    assert 50 < implied < 100


def test_quantized_values_and_bounds_are_read_as_what_they_stand_for():
    x = torch.quantize_per_tensor(torch.tensor([0.5, 1.0]), 0.5, 3, torch.quint8)
    traced = symbolic_trace(lambda x, bound: tl.assert_finite(tl.assert_in_range(x, 0.5, bound)).dim())
    forms = {"traced": traced, **lowered_forms(traced)}
    assert_all_say(True, forms, x, torch.tensor(1))
    assert_all_say(False, forms, x, torch.tensor(0.9))
    assert_all_say(False, forms, torch.tensor([0.6, 1.0]), x)


@pytest.mark.parametrize(
    ("x", "bound", "words"),
    [
        (torch.tensor([9j]), torch.tensor(1), "no order"),
        (torch.tensor([0.0]), torch.tensor(9j), "high must be real"),
        (torch.zeros(3), torch.ones(2), "do not fit"),
        (torch.ones(1), torch.zeros(0), "do not fit"),
        (torch.zeros(2, dtype=torch.uint8).view(torch.uint4), 1, "cannot read the values of dtype u4"),
        (torch.zeros(2).to_sparse(), torch.ones(2), "cannot read a sparse tensor"),
    ],
)
def test_what_cannot_be_compared(x, bound, words):
    with pytest.raises(SpecError, match=words):
        tl.assert_in_range(x, high=bound)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, torch.complex64])
def test_a_condition_of_any_dtype(dtype):
    tl.check(torch.ones(2).to(dtype))
    with pytest.raises(GuardError, match=r"first at \[1\]"):
        tl.check(torch.tensor([1, 0]).to(dtype))


def row_forms(guard, **options):
    traced = symbolic_trace(lambda x: guard(x, **options).dim())
    return {"traced": traced, **lowered_forms(traced)}


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("classes", [128_000, 262_144])
def test_softmax_over_a_large_vocabulary(classes, dim):
    forms = row_forms(tl.assert_probabilities, dim=dim)
    logits = torch.stack([torch.randn(classes) * scale for scale in (0, 0, 0, 4)])
    logits[1:3, 0] = torch.tensor([15.0, 16.7])  # beside these, every addition rounds the same way
    logits = logits.movedim(-1, dim).contiguous()
    for dtype in FLOATS[:4]:
        rows = logits.to(dtype).softmax(dim)
        assert_all_say(True, forms, rows)
        for factor in (0.95, 1.05):
            assert_all_say(False, forms, rows.narrow(dim + 1, 3, 1) * factor)
    if classes == 128_000:
        tl.assert_probabilities(logits.softmax(dim).T, dim=dim + 1)
        assert_all_say(False, forms, logits.softmax(dim).narrow(dim + 1, 3, 1) * 1.01)


def test_short_rows_get_no_slack_from_long_ones():
    assert not passes(tl.assert_probabilities, torch.tensor([0.5, 0.5001]))


def test_a_softmax_that_half_precision_can_barely_hold():
    assert passes(tl.assert_probabilities, torch.zeros(1_000_000).half().softmax(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_exponential_of_a_log_softmax_in_sixteen_bits(dtype):
    forms = row_forms(tl.assert_probabilities)
    logits = torch.randn(8, 5000, generator=torch.Generator().manual_seed(0))
    for scale in (0.01, 1):
        assert_all_say(True, forms, (logits * scale).to(dtype).log_softmax(-1).exp())
    assert_all_say(False, forms, (logits.softmax(-1) * 0.9).to(dtype))
    assert_all_say(False, forms, (torch.eye(2, 5000) * 0.97).to(dtype))


def test_rows_in_eight_bits():
    one_hot, probabilities = row_forms(tl.assert_one_hot), row_forms(tl.assert_probabilities)
    for dtype in FLOAT8[:4]:
        assert_all_say(True, one_hot, torch.eye(3).to(dtype))
        assert_all_say(False, one_hot, torch.tensor([0.75, 0.25]).to(dtype))
        assert_all_say(True, probabilities, torch.randn(200, 7).softmax(-1).to(dtype))
        assert_all_say(False, probabilities, torch.tensor([0.75, 0.5]).to(dtype))
        assert_all_say(False, probabilities, torch.zeros(100_000).to(dtype))
