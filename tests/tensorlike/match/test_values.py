"""The edges of the value guards."""

import contextlib
import itertools

import pytest
import torch

import tensorlike as tl
from tensorlike import GuardError, SpecError

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", FLOATS)
def test_what_torch_computes_passes_in_every_precision(dtype):
    logits = (torch.randn(64, 1000) * 5).to(dtype)
    tl.assert_probabilities(logits.softmax(-1))
    tl.assert_probabilities(logits.softmax(0), dim=0)
    tl.assert_in_range(logits.clamp(-0.1, 0.1), -0.1, 0.1)
    with pytest.raises(GuardError):
        tl.assert_probabilities(logits.softmax(-1) * 1.05)


def test_large_finite_values_are_finite():
    largest = torch.full((9,), torch.finfo(torch.float16).max, dtype=torch.float16)
    assert tl.assert_finite(largest) is largest


def test_integer_bounds_are_exact():
    with pytest.raises(GuardError):
        tl.assert_in_range(torch.tensor([2**60 + 1]), high=2**60)
    with pytest.raises(GuardError):
        tl.assert_in_range(torch.tensor([2**24 + 1]), high=torch.tensor(2.0**24))
    tl.assert_in_range(torch.tensor([0, 255], dtype=torch.uint8), -1, 256)
    tl.assert_in_range(torch.tensor([0, 255], dtype=torch.uint8), torch.tensor(-1), torch.tensor(256))


@pytest.mark.parametrize("bound", [[0.0, 1.0], torch.tensor([0.0, 1.0])])
def test_a_bound_for_each_element(bound):
    tl.assert_in_range(torch.tensor([[0.0, 1.0], [-1.0, 0.5]]), high=bound)
    for bad in ([[0.5, 0.5]], [[0.0, float("nan")]]):
        with pytest.raises(GuardError):
            tl.assert_in_range(torch.tensor(bad), high=bound)
    tl.assert_in_range(torch.tensor([0.05, 1.05]), high=bound, atol=0.1)


@pytest.mark.parametrize("rows", [[[1, 1]], [[0, 0]], [[2, -1]], [[0.5, 0.5]], [[float("nan"), 1]], [[]], 1])
def test_rows_that_are_not_one_hot(rows):
    with pytest.raises(GuardError):
        tl.assert_one_hot(torch.tensor(rows))


@pytest.mark.parametrize("rows", [[[1.5, -0.5]], [[float("nan"), 1]], [[]], 1.0])
def test_rows_that_are_not_probabilities(rows):
    with pytest.raises(GuardError):
        tl.assert_probabilities(torch.tensor(rows))


def test_tolerances():
    nearly = torch.tensor([[0.99, 0.0]])
    for guard in (tl.assert_one_hot, tl.assert_probabilities):
        guard(nearly, atol=0.02)
        with pytest.raises(GuardError):
            guard(nearly)


def test_an_empty_batch_passes():
    empty = torch.empty(0, 3)
    assert tl.assert_finite(tl.assert_one_hot(tl.assert_probabilities(tl.assert_in_range(empty, 0)))) is empty


def test_complex_values_can_only_be_finite():
    with pytest.raises(GuardError):
        tl.assert_finite(torch.tensor([complex(0, float("inf"))]))
    with pytest.raises(SpecError, match="no order"):
        tl.assert_in_range(torch.tensor([1j]), 0, 1)


def test_a_guard_saves_nothing_for_backward():
    saved = []
    x = torch.full((2, 2), 0.5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tl.assert_probabilities(tl.assert_finite(tl.assert_in_range(x, x, 1)))
    assert saved == []


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "bound"),
    [
        ((2, 3, 40, 40), (3, 1, 1)),  # long runs
        ((2, 40, 1030), (40, 1)),
        ((5, 23, 23, 3), (3,)),  # rows, and a rest
        ((9, 3, 10, 10), (3, 1, 1)),
        ((4, 3, 20, 11), (3, 1, 11)),
        ((1, 3000), (3000,)),
    ],
)
def test_each_element_of_a_large_tensor_meets_its_own_bound(shape, bound, dtype):
    draw = torch.Generator().manual_seed(0)
    edges = torch.randint(1, 100, bound, generator=draw)
    specs = {1: tl.Spec(low=0, high=edges.tolist()), -1: tl.Spec(low=edges.tolist(), below=200, finite=True)}
    whole = edges.expand(shape).to(dtype).contiguous()
    reordered = whole.transpose(1, -1).contiguous().transpose(1, -1)
    for x in (whole, reordered, torch.stack([whole, whole])[1], torch.stack([whole, whole], -1)[..., 0]):
        for place in [0, x.numel() - 1, *torch.randint(x.numel(), (3,), generator=draw).tolist()]:
            at = tuple(map(int, torch.unravel_index(torch.tensor(place), shape)))
            for outward, spec in specs.items():
                good = tl.assert_matches(x, spec)[at].item()
                for bad in (good + outward, 200 if outward < 0 or dtype == torch.uint8 else -1):
                    x[at] = bad if place or not dtype.is_floating_point else torch.nan
                    with pytest.raises(GuardError, match="got 1 of"):
                        tl.assert_matches(x, spec)
                x[at] = good


def test_an_array_of_bounds_is_read_in_any_order_of_its_memory():
    values = torch.arange(24.0).view(2, 3, 4)
    for order in itertools.permutations(range(3)):
        x = values.permute(order)
        for bound in (x.numpy(), x.flip(0).numpy()[::-1]):
            tl.assert_in_range(x, bound, bound)
            with pytest.raises(GuardError):
                tl.assert_in_range(x.flip(1), bound)


def test_a_list_or_a_tensor_of_bounds_is_read_on_each_call():
    x = torch.ones(40, 60, 2)
    for high in ([1.0, 1.0], torch.ones(2)):
        for low in (None, 0, torch.zeros(2), [0, 0]):
            high[1] = 1.0
            tl.assert_in_range(x, low, high)
            with pytest.raises(GuardError) if low is not None else contextlib.nullcontext():
                tl.assert_in_range(-x, low, high)
            high[1] = 0.5
            with pytest.raises(GuardError):
                tl.assert_in_range(x, low, high)
