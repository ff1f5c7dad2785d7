"""Sizes that have passed are remembered. That must change no verdict, no message and no name."""

import contextlib
import gc
import inspect
import random
import weakref
from typing import Annotated

import pytest
import torch
from torch import Tensor

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tensorlike._base.recording import detouring
from tensorlike._guards import enforcing
from tensorlike._match import recall

SHAPES = ["a", "a b", "b 2", "*rest b", "a+1", "#a b", "_ a | a", "... 2", ("a", 2), (None, "b"), ""]
SHAPES += [Spec("a b", dtype=torch.float32), Spec("a", low=1)]


def outcome(function, *args):
    try:
        return function(*args)
    except (GuardError, SpecError) as error:
        return str(error)


def tensors(draw, count):
    sizes = ([draw.randint(1, 2) for _ in range(draw.randint(0, 2))] for _ in range(count))
    dtypes = (torch.float32, torch.int64)
    return [torch.full(each, draw.randint(0, 1), dtype=draw.choice(dtypes)) for each in sizes]


def three_checks(given, values, shapes):
    dims, (first, second, third), seen = tl.Dims(**given), values, []
    seen.append(outcome(lambda: dims.check(first, shapes[0]) is first))
    seen.append(outcome(lambda: dims.check(second, shapes[1]) is second))
    seen.append(outcome(lambda: dims.check(third, shapes[2]) is third))
    return seen, [outcome(dims.__getitem__, name) for name in ("a", "b", "rest")], repr(dims)


def test_dims_say_what_the_matcher_says_however_often_they_have_seen_the_sizes():
    draw = random.Random(0)
    for _ in range(600):
        case = draw.choice([{}, {}, {"a": 1}, {"a": 2}]), tensors(draw, 3), draw.choices(SHAPES, k=3)
        with detouring():
            expected = three_checks(*case)
        assert [three_checks(*case) for _ in range(4)] == [expected] * 4


def test_a_remembered_name_is_blamed_on_the_tensor_of_this_call():
    for _ in range(3):
        tl.Dims().check(torch.zeros(7, 3), "rows 3")
    dims, labels = tl.Dims(), torch.zeros(7, 3, dtype=torch.int64)
    dims.check(labels, "rows 3")
    with pytest.raises(GuardError, match=r"rows is 7, set by labels \(i64\[7, 3\]\)"):
        dims.check(torch.zeros(8), "rows")


def test_assert_shape_says_what_the_matcher_says_of_sizes_that_it_has_not_met(monkeypatch):
    monkeypatch.setattr(enforcing, "_VARIED", 1)
    recall.LONE_CHECKS.onward.clear()
    draw = random.Random(0)
    for shape in [*SHAPES[:-2], "a a", "2 ... 1", "*a a", "_ _", "#2 b", "*#rest 2"]:
        for x in tensors(draw, 40):
            expected = []
            for context in (detouring(), contextlib.nullcontext()):
                with context:
                    expected.append(outcome(lambda x=x, shape=shape: tl.assert_shape(x, shape) is x))
            assert expected[0] == expected[1]


@tl.checked
def paired(
    x: Annotated[Tensor, Spec("a 2", dtype="floating")], other: object, y: Annotated[Tensor, Spec("a")]
):
    return tl.Dims.current()["a"]


def test_only_arguments_like_the_usual_ones_pass_for_them():
    x, y = torch.zeros(3, 2), torch.zeros(3)
    nested = torch.nested.nested_tensor([y[:2]] * 3, layout=torch.jagged)
    for unusual in (
        x.long(),
        x[:2],
        x.t(),
        x[None],
        x.to_sparse()[0],
        nested,
        None,
        Sized(),
        x[:1].clone().numpy(),
    ):
        assert [paired(x, None, y) for _ in range(70)] == [3] * 70
        with pytest.raises(GuardError):
            paired(unusual, None, y)
    assert paired(x[:2], None, y[:2]) == 2
    x.resize_(4, 2)
    with pytest.raises(GuardError):
        paired(x, None, y)


@tl.checked
def scaled(
    x: Annotated[Tensor, Spec("a {width}", dtype="floating")],
    mask: Annotated[Tensor | None, Spec("a | a 1")],
    width: int,
):
    return tl.Dims.current()["a"]


def test_checked_says_what_the_matcher_says_however_often_it_has_seen_the_sizes():
    draw = random.Random(0)
    for _ in range(1500):
        x, mask = tensors(draw, 2)
        case = x, draw.choice([mask, None, "mask"]), draw.choice([1, 2, 1.0, True])
        with detouring():
            expected = outcome(scaled, *case)
        assert outcome(scaled, *case) == expected


def test_values_are_read_again_for_sizes_that_have_passed():
    @tl.checked
    def positive(x: Annotated[Tensor, Spec("n", low=0)]):
        pass

    positive(torch.ones(2))
    with pytest.raises(GuardError):
        positive(-torch.ones(2))


class Sized:
    shape = torch.Size([2, 3])


@pytest.mark.parametrize("guard", [tl.assert_shape, lambda x, shape: tl.Dims().check(x, shape)])
def test_only_a_tensor_passes_for_its_sizes_and_it_is_not_kept(guard):
    x = torch.zeros(2, 3)
    guard(x, "n 3"), guard(x, "n 3")
    with pytest.raises(GuardError, match="expected a tensor, got Sized"):
        guard(Sized(), "n 3")
    alive = weakref.ref(x)
    del x
    gc.collect(0)
    assert alive() is None


@pytest.mark.parametrize("stray", [3, None, True])
def test_options_can_be_given_only_by_name(stray):
    x = tl.assert_shape(torch.zeros(2), "n")
    for guard in (tl.assert_shape, tl.Dims().check):
        assert inspect.signature(guard).parameters["optional"].kind is inspect.Parameter.KEYWORD_ONLY
        with pytest.raises(TypeError, match="positional arguments but"):
            guard(x, "n", stray)


def test_ever_new_sizes_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(recall, "_LARGEST_MEMORY", 50)
    for length in range(200):
        x = torch.empty(length, 0)
        tl.assert_shape(x, "length 0"), tl.Dims().check(x, "length 0"), tl.Dims(length=length)
    kept = [passed.all for trail in (recall.LONE_CHECKS, recall.NO_NAMES) for passed in trail.onward.values()]
    assert sum(map(len, [*kept, recall._given])) <= 51
