"""Past a stated limit the refusal is a short SpecError, whatever the input would expand to."""

import types
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, fx

import fx_passes
import tensorlike as tl
from fx_passes.testing import assert_traceable
from tensorlike import GuardError, Schema, Spec, SpecError
from tensorlike._base.limits import plain_parts, require_within
from tensorlike._trees.walks import leaves
from tensorlike.storage import assert_no_alias

X = torch.zeros(3)


def nested(depth, wrap=lambda inner: [inner], leaf=X):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def doubled(depth, leaf=X):
    """A few lists that stand for 2**depth leaves."""
    return nested(depth, lambda inner: [inner, inner], leaf)


def cyclic():
    ring = []
    ring += [ring, ring]
    return ring


def refusal(function, *args):
    with pytest.raises(SpecError) as caught:
        function(*args)
    assert len(str(caught.value)) < 400
    return str(caught.value)


def annotated(shape):
    def function(x: Annotated[Tensor, Spec(shape)]):
        pass

    tl.checked(function)(X)


@tl.checked
def takes_rows(rows: list[list[list[Annotated[Tensor, Spec("n")]]]]):
    pass


TAKE_A_SHAPE = [
    Spec,
    annotated,
    lambda shape: tl.assert_shape(X, shape),
    lambda shape: tl.Dims().check(X, shape),
    lambda shape: Schema({"x": shape}),
    lambda shape: Schema({}, batch_size=shape),
    lambda shape: fx.symbolic_trace(lambda x: tl.assert_shape(x, shape)),
    lambda shape: fx_passes.infer_shapes(fx.symbolic_trace(lambda x: x), [shape]),
]
SHAPES = {
    "axes": ("n " * 257, "at most 256 axes"),
    "tuple": (("n",) * 257, "at most 256 axes"),
    "alternatives": ("n|" * 256, "at most 256 alternatives"),
    "brackets": ("(" * 9000 + "n" + ")" * 9000, "at most 200 characters"),
    "longer in decimal": ("0x" + "f" * 190, "at most 200 characters"),
    "late mistake": ("long_name " * 250 + "a,b", "a,b\n" + " " * 68 + "^^^"),
    "number": ((10**5000,), "a size is too large"),
    "nest": (nested(3000, lambda inner: (inner,), 1), "a size must be an integer"),
    "tensor": ((X,), "a size must be an integer"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_past_the_limits(name):
    shape, words = SHAPES[name]
    assert all(words in refusal(function, shape) for function in TAKE_A_SHAPE)


def test_a_shape_at_the_limits():
    assert tl.assert_shape(torch.zeros([1] * 256), "n " * 256).ndim == 256
    assert tl.assert_shape(torch.zeros(255), " | ".join(map(str, range(256)))).shape == (255,)
    assert tl.assert_shape(torch.zeros(1, 100), "n n" + "+1" * 99).shape == (1, 100)


def test_a_tower_of_powers_is_not_worked_out():
    with pytest.raises(GuardError):
        tl.assert_shape(X, "(" * 20 + "(0-9)" + "**63)" * 20)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tl.assert_rank(X, 10**12), "at most 256 axes"),
        (lambda: tl.assert_rank(X, range(1000)), "at most 256 alternatives"),
        (lambda: tl.assert_in_range(X, doubled(30, 0)), "low holds more than 10,000,000 values"),
        (lambda: tl.assert_in_range(X, nested(3000, lambda inner: (inner,), 0)), "more than 32 levels"),
        (lambda: Spec(one_of=range(10**30)), "one_of holds more than"),
        (lambda: Spec(low=X[0].expand(10**5, 10**5)), "low holds more than"),
        (lambda: tl.assert_in_range(X, np.broadcast_to(0.0, (10**5, 10**5))), "holds more than"),
        (lambda: tl.assert_in_range(X, 10**6000), "at most 4,000 digits"),
        (lambda: tl.assert_index(X.long(), doubled(30, 1)), "size holds more than"),
        (lambda: tl.assert_shape(X, "2", error=doubled(60)), "must be an exception class"),
        (lambda: tl.set_level(nested(3000)), "the level must be"),
        (lambda: Schema({"x": "n n**64"}).example(), "no tensor is that large"),
        (lambda: Schema.from_gymnasium(nested(30, lambda inner: {"a": inner, "b": inner})), "1,000,000"),
        (lambda: takes_rows([[[X] * 1000] * 1000] * 1000), "rows holds more than 1,000,000"),
        (lambda: fx_passes.verify(fx.symbolic_trace(lambda x: x), [nested(3000, lambda x: {"a": x})]), "100"),
        (lambda: Spec(dtype=[f"float8_e1m1x{n}" for n in range(300)]), "at most 256 dtypes"),
        (lambda: Spec.parse("[n] low=" + "[" * 9000), "at most 32 brackets"),
        (lambda: Spec.parse("[n] low=" + '{"a":' * 9000), "low"),
        (lambda: Spec.parse("[n] " + "x" * 9000), "unknown option"),
        (lambda: Schema(nested(30, lambda inner: {"a": inner, "b": inner}, "n")), "more than 1,000,000"),
        (lambda: Schema(doubled(60)), "expected a Spec"),
        (lambda: tl.Dims(n=doubled(60)), "must be an integer"),
        (lambda: tl.assert_matches(X, doubled(60)), "takes a Spec"),
    ],
)
def test_an_option_past_the_limits(call, words):
    assert words in refusal(call)


TAKE_A_TREE = [
    tl.assert_all_finite,
    tl.TensorVisitorPlan,
    Schema.infer,
    lambda tree: tl.assert_same_structure(tree, tree),
    lambda tree: assert_no_alias(tree, torch.ones(1)),
    lambda tree: fx_passes.trace(lambda tree: 0, (tree,)),
    lambda tree: fx_passes.trace(lambda tree: 0, ([cyclic(), types.SimpleNamespace(tree=tree)],)),
    lambda tree: fx_passes.trace(lambda x, default=tree: 0, (X,)),
    lambda tree: fx_passes.trace(lambda x: tree, (X,)),
    lambda tree: fx_passes.find_nonfinite(lambda x: tree, (X,)),
    lambda tree: assert_traceable(lambda tree: X, (tree,)),
    lambda tree: assert_traceable(lambda x: tree, (X,)),
    lambda tree: fx.symbolic_trace(lambda x: tl.assert_shape([x, tree], "n")),
    lambda tree: Schema({}, metadata={"notes": tree}),
]


@pytest.mark.parametrize("function", TAKE_A_TREE)
def test_a_tree_past_the_limits(function):
    assert "more than 100 levels deep" in refusal(function, nested(3000))
    assert "more than 1,000,000 values" in refusal(function, doubled(60))


class Stores(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.kept = make, None

    def forward(self, x):
        self.kept = self.make()
        return x


def test_a_tree_that_a_model_makes():
    for make, words in ((lambda: doubled(60), "1,000,000"), (lambda: nested(3000), "100"), (cyclic, "100")):
        for model in (Stores(make), lambda x, make=make: make()):
            assert f"more than {words}" in refusal(fx_passes.trace, model, (X,))


def test_a_tree_at_the_limit_of_depth():
    tree = nested(100)
    assert tl.TensorVisitorPlan(tree).all_tensors(tl.assert_all_finite(tree))[0] is X


def test_a_guard_on_one_tensor_does_not_follow_a_tree():
    for tree in (nested(3000), doubled(60)):
        with pytest.raises(GuardError, match="expected a tensor, got list"):
            tl.assert_shape(tree, "n")


@pytest.mark.parametrize("tree", [nested(3000), doubled(60), cyclic()], ids=["deep", "doubled", "cyclic"])
def test_a_check_shows_only_the_start_of_a_huge_value(tree):
    for guard in (lambda x: tl.check(x.sum() > 0, "{}", tree), lambda x: tl.check(x.sum() > len(tree))):
        for run in (guard, fx.symbolic_trace(guard)):
            with pytest.raises(GuardError) as caught:
                run(X)
            assert len(str(caught.value)) < 400


def test_a_long_chain_of_objects_is_searched_with_short_paths():
    [(path, found)] = leaves([nested(3000, lambda inner: types.SimpleNamespace(next=inner))])
    assert found is X and len(path) <= 201


def test_the_measure_counts_each_path_and_each_level():
    require_within(doubled(3), plain_parts, "it", depth=3, values=14)
    assert "more than 13 values" in refusal(require_within, doubled(3), plain_parts, "it", 3, 13)
    assert "more than 2 levels" in refusal(require_within, doubled(3), plain_parts, "it", 2, 14)
