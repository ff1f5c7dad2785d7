"""The shape grammar, dtype names, and a Spec's canonical text."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError


def accepts(spec, x):
    try:
        tl.assert_matches(x, spec)
    except GuardError:
        return False
    return True


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        ("", [()], [(1,)]),
        ("batch 4", [(0, 4), (7, 4)], [(4,), (7, 5), (1, 7, 4)]),
        ("n n", [(3, 3)], [(3, 1)]),
        ("_ _ignored _ignored", [(1, 2, 3)], [(1, 2)]),
        ("... 2", [(2,), (5, 5, 2)], [(), (2, 3)]),
        ("n *middle n", [(2, 2), (2, 5, 6, 2)], [(2,), (2, 5, 3)]),
        ("n #n #4", [(3, 3, 4), (3, 1, 1)], [(3, 2, 4), (3, 3, 2)]),
        ("n+1 n 2*n n//2", [(4, 3, 6, 1)], [(3, 3, 6, 1), (4, 3, 6, 2)]),
        ("n (n-1)*2 min(n,2) n**2", [(3, 4, 2, 9)], [(3, 4, 3, 9)]),
        ("n 4//n", [(2, 2)], [(0, 0)]),
        ("rows=4 cols=n", [(4, 2)], [(3, 2)]),
        ("b 2 | b k 2", [(5, 2), (5, 3, 2)], [(2,), (5, 3)]),
        ("2 | 3 | ", [(2,), (3,), ()], [(4,)]),
        ("  größe\tgröße\n", [(2, 2)], [(2, 3)]),
        (("n", None, ..., 2, "n+1"), [(1, 9, 2, 2), (1, 9, 9, 2, 2)], [(1, 9, 2, 1)]),
    ],
)
def test_grammar(shape, good, bad):
    verdicts = [accepts(Spec(shape), torch.empty(sizes)) for sizes in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("a, b", "spaces, not commas"),
        ("... *b", "only one"),
        ("-1 4", "cannot be negative"),
        ("*4", "followed by a name"),
        ("#_", "nothing to broadcast"),
        ("##n", "once"),
        ("n + 1", "arithmetic without spaces"),
        ("2.5", "expected a size"),
        ("{len(x)}", "attribute path"),
        ("{x[0]}", "attribute path"),
        ("__import__('os').getpid()", "expected a size"),
        ("n" + "+1" * 500, "at most 200"),
        (("a b", 3), "one axis"),
    ],
)
def test_malformed_shapes(shape, cause):
    with pytest.raises(SpecError, match=cause):
        Spec(shape)


@settings(max_examples=400)
@given(st.text("ab_1.*#+-/(){}|=, ", max_size=12))
def test_any_text_is_a_spec_error_or_has_a_stable_canonical_form(text):
    try:
        spec = Spec(text)
    except SpecError:
        return
    assert Spec.parse(str(spec)) == spec


@pytest.mark.parametrize(
    ("dtype", "admitted"),
    [
        ("floating", {torch.bfloat16, torch.float32, torch.float8_e5m2}),
        ("integer", {torch.int64, torch.uint8}),
        ("signed", {torch.int64}),
        ("unsigned", {torch.uint8}),
        ("inexact", {torch.bfloat16, torch.float32, torch.float8_e5m2, torch.complex64}),
        (["bool", torch.long], {torch.bool, torch.int64}),
        ("f32|c64", {torch.float32, torch.complex64}),
        (np.float32, {torch.float32}),
        (np.dtype("uint8"), {torch.uint8}),
        ("long", {torch.int64}),
    ],
)
def test_dtypes(dtype, admitted):
    floating = [torch.bfloat16, torch.float32, torch.float8_e5m2]
    others = [torch.int64, torch.uint8, torch.bool, torch.complex64]
    spec = Spec(dtype=dtype)
    assert {each for each in floating + others if accepts(spec, torch.empty(0, dtype=each))} == admitted


def test_equal_statements_have_one_text():
    first = Spec(("batch", 4), dtype=[torch.float32, "floating"], low=0.0, device=torch.device("cpu"))
    second = Spec(" batch  4", dtype="floating", low=0, device="cpu")
    assert first == second
    assert len({first, second}) == 1
    assert str(first) == "floating[batch 4] device=cpu low=0"


@pytest.mark.parametrize(
    "spec",
    [
        Spec(),
        Spec("*b {self.n} | ", dtype=["i32", "f16"], device="cuda:1", library="torch", optional=True),
        Spec(finite=True, low=[[-np.inf, 0.1]], high=2**63 + 1, atol=1e-9),
        Spec(above=0, below=1e30, one_of=[3, 1], none_of=[]),
        Spec(one_hot=True, probabilities=True, dim=0),
    ],
)
def test_a_spec_survives_every_round_trip(spec):
    assert Spec.parse(str(spec)) == Spec(**spec.options) == spec
    assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec


def test_a_spec_is_immutable():
    spec = Spec("n", low=0)
    with pytest.raises(AttributeError, match="immutable"):
        spec.low = 1
    assert spec.replace(low=None, dtype="f32") == Spec("n", dtype="f32")
    assert spec == Spec("n", low=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "float"}, "ambiguous"),
        ({"dtype": "f33"}, "unknown dtype"),
        ({"dtype": []}, "admits nothing"),
        ({"finite": "yes"}, "True or False"),
        ({"low": float("nan")}, "real number"),
        ({"low": [[1], [1, 2]]}, "rectangular"),
        ({"atol": 0.1}, "applies only"),
        ({"dim": 0}, "applies only"),
        ({"low": 0, "atol": -1}, "at least 0"),
    ],
)
def test_an_option_is_honoured_or_rejected(options, cause):
    with pytest.raises(SpecError, match=cause):
        Spec(**options)


@pytest.mark.parametrize("text", ["batch 4", "[n] finit", "[n] low=0 low=1", "[n] low=zero"])
def test_malformed_spec_text(text):
    with pytest.raises(SpecError):
        Spec.parse(text)
