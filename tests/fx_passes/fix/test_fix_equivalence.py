"""A converted check gives the verdict, the exception type and the words of the original, traced or not."""

import itertools
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlike as tl

pytest.importorskip("libcst")

from fx_passes._fix.convert import convert

TENSORS = [torch.ones(shape) for shape in [(), (0,), (3,), (3, 1), (3, 4), (2, 3, 4)]] + [
    torch.ones(3, 4).long()
]
LOOK_ALIKES = [
    np.ones((3, 4), np.float32),
    np.ones(3),
    types.SimpleNamespace(shape=(3, 4), ndim=2),
    [1, 2, 3],
    None,
]

ATOMS = [
    "x.dim() == 2",
    "len(x.shape) != 1",
    "x.ndim in (1, 3)",
    "x.ndim not in {0, 2}",
    "1 <= x.ndim < 3",
    "y.ndim > x.ndim",
    "x.shape == y.shape",
    "x.shape == (3, 4)",
    "x.shape == [3, 4]",
    "list(x.shape) == [3, n]",
    "tuple(y.size()) != (3,)",
    "x.shape == (-1, 4)",
    "x.shape == (3, None)",
    "x.shape[:-1] == y.shape[:-1] == (3,)",
    "x.shape == (*y.shape, 4)",
    "x.shape[-1] == n",
    "x.size(1) % 2",
    "x.numel()",
    "y.shape",
    "x.dtype == torch.float32",
    "x.dtype is not y.dtype",
    "y.is_floating_point()",
    "x.device.type == 'cpu'",
    "isinstance(x, Tensor)",
    "y is None",
    "n > 3",
]
MESSAGES = [
    "'plain {}'",
    "f'{x.shape} and {n:03}'",
    "f'{tuple(y.shape)} {type(x).__name__}'",
    "f'{x.shape[0]}'",
]
CONDITIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        inner.map("not ({})".format)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)
FORMS = ["assert {}, {}", "if {}:\n            raise KeyError({})"]


def before_and_after(check, parameters="x: Tensor, y: Tensor"):
    source = (
        "import torch\nfrom torch import Tensor\nclass Model(torch.nn.Module):\n"
        f"    def forward(self, {parameters}):\n        n = 4\n        {check}\n        return x\n"
    )
    result = convert(source.encode())
    assert convert(result.source).source == result.source
    models = []
    for text in (source, result.source):
        exec(text, namespace := {})
        models.append(namespace["Model"]())
    return *models, result


def failure(model, *inputs):
    try:
        model.forward(*inputs)
    except Exception as error:  # noqa: BLE001
        return error
    return None


def assert_alike(old, new, inputs):
    expected, actual = failure(old, *inputs), failure(new, *inputs)
    assert (expected is None) == (actual is None), (inputs, expected, actual)
    if isinstance(expected, (AssertionError, KeyError)):  # anything else is a crash of the check itself
        assert isinstance(actual, type(expected)), inputs
        assert expected.args[0] in actual.args[0]


@settings(max_examples=150)
@given(st.sampled_from(FORMS), CONDITIONS, st.sampled_from(MESSAGES))
def test_annotated_tensors(form, condition, message):
    old, new, _ = before_and_after(form.format(condition, message))
    for inputs in itertools.product(TENSORS, TENSORS):
        assert_alike(old, new, inputs)


@settings(max_examples=150)
@given(st.sampled_from(FORMS), CONDITIONS, st.sampled_from(MESSAGES))
def test_whatever_resembles_a_tensor_where_nothing_is_annotated(form, condition, message):
    old, new, _ = before_and_after(form.format(condition, message), "x, y")
    for inputs in itertools.product(TENSORS[2:5] + LOOK_ALIKES, repeat=2):
        assert_alike(old, new, inputs)


@pytest.mark.parametrize("atom", ATOMS[:-3])
@pytest.mark.parametrize(("form", "message"), [(FORMS[0], MESSAGES[0]), (FORMS[1], MESSAGES[2])])
def test_the_stock_tracer_keeps_the_check(atom, form, message):
    old, new, result = before_and_after(form.format(atom, message))
    if result.converted:
        traced = torch.fx.symbolic_trace(new)
        for inputs in itertools.product(TENSORS, TENSORS):
            assert_alike(old, traced, inputs)
    else:
        assert "order that must stay" in result.left_alone[0][1]


def test_an_array_does_not_slip_through_a_dtype_check():
    _, new, result = before_and_after("assert x.dtype == torch.float32")
    assert result.converted
    with pytest.raises(tl.GuardError):
        new(np.ones(3, np.float32), None)
