"""What errors say, word for word."""

import pickle
import re
from typing import Annotated

import pytest
import torch
from torch import Tensor

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError


def message_of(function, *args):
    """Without the last line, which gives the place."""
    with pytest.raises(GuardError) as caught:
        function(*args)
    *lines, place = str(caught.value).splitlines()
    assert re.fullmatch(r"  guard at \S*test_messages\.py:\d+ in .+", place)
    return "\n".join(lines)


class QNetwork(torch.nn.Module):
    @tl.checked
    def forward(
        self, state: Annotated[Tensor, Spec("batch 8")], action: Annotated[Tensor, Spec("batch actions")]
    ):
        return state


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
def test_a_conflict_says_who_bound_the_name(prepare):
    assert message_of(prepare(QNetwork()), torch.ones(32, 8), torch.ones(16, 4)) == (
        "action: expected [batch, actions], got f32[16, 4]\n  batch is 32, set by state (f32[32, 8])"
    )


@pytest.mark.parametrize("prepare", [lambda function: function, torch.fx.symbolic_trace])
def test_dims_name_the_expression_that_bound_a_size(prepare):
    def forward(batch):
        dims = tl.Dims(width=4)
        dims.check(batch["state"], "n width")
        dims.check(batch["next"], "n width")

    batch = {"state": torch.ones(2, 4), "next": torch.ones(3, 5, dtype=torch.int64)}
    assert message_of(prepare(forward), batch) == (
        "batch['next']: expected [n, width], got i64[3, 5]\n"
        "  n is 2, set by batch['state'] (f32[2, 4])\n"
        "  width is 4"
    )


def test_the_place_is_the_guards_own_line():
    def forward(x):
        tl.assert_rank(x, 2)

    for run in (forward, torch.fx.symbolic_trace(forward)):
        with pytest.raises(GuardError, match=rf"test_messages\.py:{forward.__code__.co_firstlineno + 1} in "):
            run(torch.ones(3))


X = torch.tensor([[0.5, float("nan")], [float("inf"), -2.0]])
MESSAGES = [
    (lambda: tl.assert_rank(X, 3), "X: expected rank 3, got f32[2, 2]"),
    (lambda: tl.assert_shape(X, "3 | n n n"), "X: expected [3] or [n, n, n], got f32[2, 2]"),
    (lambda: tl.assert_shape(X, ("n", 5)), "X: expected [n, 5], got f32[2, 2]"),
    (lambda: tl.assert_dtype(X, ["integer", bool]), "X: expected dtype bool or integer, got f32[2, 2]"),
    (lambda: tl.assert_device(X, "cuda"), "X: expected device cuda, got f32[2, 2] on cpu"),
    (
        lambda: tl.assert_is_tensor_like(X.numpy(), message="convert it first"),
        "X.numpy(): expected a tensor, got numpy f32[2, 2]\n  convert it first",
    ),
    (
        lambda: tl.assert_same_shape(X, X[0]),
        "X[0]: expected [*shape], got f32[2]\n  shape is [2, 2], set by X (f32[2, 2])",
    ),
    (
        lambda: tl.assert_finite(X),
        "X: expected finite values, got 2 of 4 bad values in f32[2, 2]\n"
        "  first at [0, 1] = nan, [1, 0] = inf",
    ),
    (
        lambda: tl.assert_in_range(torch.arange(9), 7, 7),
        "torch.arange(9): expected values in [7, 7], got 8 of 9 bad values in i64[9]\n"
        "  first at [0] = 0, [1] = 1, [2] = 2, [3] = 3, [4] = 4",
    ),
    (
        lambda: tl.assert_probabilities(torch.ones(1, 2)),
        "torch.ones(1, 2): expected probabilities that sum to 1 within 1e-05, "
        "got 1 of 1 bad rows in f32[1, 2]\n"
        "  first at [0] sums to 2",
    ),
    (
        lambda: tl.check(X > 0, "{} must be positive", "X"),
        "X must be positive\n  false at 2 of 4 elements, first at [0, 1], [1, 1]",
    ),
]


@pytest.mark.parametrize(("guard", "message"), MESSAGES)
def test_message(guard, message):
    assert message_of(guard) == message


def test_a_spec_error_points_at_the_token():
    with pytest.raises(SpecError) as caught:
        Spec("batch n+ 4")
    assert str(caught.value).splitlines()[1:] == ["  batch n+ 4", "        ^^"]


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(GuardError("words")))
    assert isinstance(error, AssertionError)
    assert str(error) == "words"
    assert issubclass(SpecError, ValueError)
