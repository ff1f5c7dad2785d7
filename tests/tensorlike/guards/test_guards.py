"""Each guard, run eagerly."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tensorlike._guards import enforcing


class Subclass(Tensor):
    pass


ROWS = torch.eye(3)[:2]
# A guard of one value, and a tensor that it rejects. All of them accept ROWS.
GUARDS = {
    "shape": (lambda x, **more: tl.assert_shape(x, "batch 3", **more), torch.ones(2, 4)),
    "tuple shape": (lambda x, **more: tl.assert_shape(x, (None, 3), **more), torch.ones(2, 4)),
    "list shape": (lambda x, **more: tl.assert_shape(x, [..., 3], **more), torch.ones(2, 4)),
    "Size": (lambda x, **more: tl.assert_shape(x, ROWS.shape, **more), torch.ones(3, 3)),
    "NumPy size": (lambda x, **more: tl.assert_shape(x, ("n", np.int64(3)), **more), torch.ones(3)),
    "rank": (lambda x, **more: tl.assert_rank(x, 2, **more), torch.ones(3)),
    "ranks": (lambda x, **more: tl.assert_rank(x, [1, 2], **more), torch.ones(())),
    "dtype": (lambda x, **more: tl.assert_dtype(x, torch.float32, **more), ROWS.double()),
    "family": (lambda x, **more: tl.assert_dtype(x, "floating", **more), ROWS.long()),
    "device": (lambda x, **more: tl.assert_device(x, "cpu", **more), ROWS.to("meta")),
    "matches": (lambda x, **more: tl.assert_matches(x, Spec("_ 3", low=0), **more), -ROWS),
    "finite": (tl.assert_finite, ROWS / 0),
    "range": (lambda x, **more: tl.assert_in_range(x, 0, 1, **more), ROWS * 2),
    "tensor bound": (lambda x, **more: tl.assert_in_range(x, high=torch.ones(3), **more), ROWS * 2),
    "one-hot": (tl.assert_one_hot, torch.ones(2, 3)),
    "probabilities": (tl.assert_probabilities, ROWS / 2),
    "Dims": (lambda x, **more: tl.Dims(n=3).check(x, "_ n", **more), torch.ones(2, 4)),
    "type": (tl.assert_is_tensor_like, ROWS.numpy()),
}
each_guard = pytest.mark.parametrize(("guard", "bad"), GUARDS.values(), ids=list(GUARDS))


@each_guard
@pytest.mark.parametrize("kind", [Tensor.clone, nn.Parameter, lambda x: x.as_subclass(Subclass)])
def test_a_guard_returns_its_argument_untouched_or_raises(guard, bad, kind):
    x = kind(ROWS.clone())
    version = x._version
    assert guard(x) is x
    assert x._version == version
    with pytest.raises(GuardError):
        guard(bad)


@each_guard
def test_none_passes_only_where_it_is_optional(guard, bad):
    assert guard(None, optional=True) is None
    with pytest.raises(GuardError, match="expected a tensor, got None"):
        guard(None)
    with pytest.raises(GuardError):
        guard(bad, optional=True)


@each_guard
def test_message_and_error(guard, bad):
    with pytest.raises(KeyError, match=r"my \{own\} words"):
        guard(bad, message="my {own} words", error=KeyError)
    with pytest.raises(SpecError, match="exception class"):
        guard(bad, error="KeyError")


@each_guard
def test_a_traced_guard_gives_the_same_verdict_and_words(guard, bad):
    def forward(x):
        return guard(x, optional=True, message="why", error=IndexError)

    traced = torch.fx.symbolic_trace(forward)
    assert traced(ROWS) is ROWS
    assert traced(None) is None
    messages = []
    for run in (forward, traced):
        with pytest.raises(IndexError) as caught:
            run(bad)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@each_guard
def test_what_is_no_tensor_is_rejected_even_if_it_has_a_shape(guard, bad):
    lookalike = type("Lookalike", (), {"shape": ROWS.shape, "dtype": ROWS.dtype, "ndim": 2, "is_cpu": True})
    with pytest.raises(GuardError, match="got Lookalike"):
        guard(lookalike())


def test_assert_is_tensor_like_replaces_pearls():
    assert tl.assert_is_tensor_like(something=ROWS) is ROWS
    with pytest.raises(AssertionError):
        tl.assert_is_tensor_like([1.0])


def test_is_tensor_like_and_assert_not_none():
    assert tl.is_tensor_like(ROWS)
    assert not any(map(tl.is_tensor_like, [None, 1, [ROWS], ROWS.numpy(), ROWS.shape]))
    assert tl.assert_not_none(0) == 0
    with pytest.raises(GuardError, match="expected a value, got None"):
        tl.assert_not_none(None)


def test_guards_of_several_tensors():
    tl.assert_same_shape(ROWS, ROWS.long(), ROWS)
    tl.assert_same_shape(ROWS, None, optional=True)
    tl.assert_broadcastable(torch.ones(2, 1), torch.ones(3), torch.ones(5, 1, 1), torch.ones(()))
    with pytest.raises(GuardError):
        tl.assert_same_shape(ROWS, ROWS, ROWS[:1])
    with pytest.raises(GuardError):
        tl.assert_broadcastable(torch.ones(2, 1), torch.ones(3), torch.ones(4))


@pytest.mark.parametrize("condition", [False, 0, None, "", torch.tensor([True, False]), np.zeros(2)])
def test_check_rejects(condition):
    with pytest.raises(GuardError, match="got 3 of 4"):
        tl.check(condition, "got {} of {}", 3, 4)


@pytest.mark.parametrize("condition", [True, 2, "x", np.True_, torch.ones(2), torch.ones(0)])
def test_check_accepts(condition):
    assert tl.check(condition) is None


def test_a_bad_template_does_not_hide_the_failure():
    with pytest.raises(GuardError, match=r"\{\} \{\} \(with 1\)"):
        tl.check(False, "{} {}", 1)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: tl.assert_shape(ROWS, 3),
        lambda: tl.assert_shape(ROWS, (-1, 3)),
        lambda: tl.assert_shape(ROWS, (2.5, 3)),
        lambda: tl.assert_shape(ROWS, "n m+1"),
        lambda: tl.assert_shape(ROWS, "_ {self.width}"),
        lambda: tl.assert_matches(ROWS, "2 3"),
        lambda: tl.assert_rank(ROWS, []),
        lambda: tl.assert_rank(ROWS, None),
        lambda: tl.assert_dtype(ROWS, None),
        lambda: tl.assert_dtype(ROWS, float),
        lambda: tl.assert_device(ROWS, "gpu"),
        lambda: tl.assert_in_range(ROWS),
        lambda: tl.assert_in_range(ROWS, 1, 0),
        lambda: tl.check(False, 3),
        lambda: tl.check([False]),
        lambda: tl.check(size == 0 for size in ROWS.shape),
        lambda: tl.check(ROWS.all),
        lambda: tl.assert_shape(ROWS, None),
        lambda: tl.assert_shape(ROWS, Spec("2 3")),
        lambda: tl.Dims().check(ROWS, None),
    ],
)
def test_misuse_is_a_spec_error_and_nothing_else(misuse):
    with pytest.raises(SpecError) as caught:
        misuse()
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_size_in_a_tensor_is_read_at_each_call():
    width = torch.tensor(3)
    for guard in (tl.assert_shape, lambda x, shape: tl.Dims().check(x, shape)):
        guard(ROWS, (2, width.fill_(3)))
        with pytest.raises(GuardError):
            guard(ROWS, (2, width.fill_(4)))


def test_ever_new_sizes_share_one_fast_path_and_a_bounded_cache():
    generated = enforcing._fast_sizes.cache_info().misses
    for length in range(3000):
        tl.assert_shape(torch.empty(length, 0), (length, "rest"))
    assert enforcing._fast_sizes.cache_info().misses == generated + 1
    assert len(enforcing._fast_shapes) <= 1024


def test_optimised_python_keeps_guards():
    program = "import tensorlike; tensorlike.assert_is_tensor_like(1)"
    result = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True)
    assert "GuardError: value: expected a tensor, got int" in result.stderr
