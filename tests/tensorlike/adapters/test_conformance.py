"""Holds the four adapters to one answer, which plain Python works out."""

import copy
import math
import pickle

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlike.adapters import adapter_for

LIBRARIES = ["torch", "numpy", "jax", "mlx"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
NAN, INF = math.nan, math.inf


@pytest.fixture(autouse=True)
def _wide_jax():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def elements(dtype):
    """Few values, so that ties are common, and all of them exact in `dtype`."""
    if dtype == "bool":
        return st.booleans()
    if dtype in FLOATS:
        return st.sampled_from([0.0, -0.0, 1.0, -1.5, 256.0, INF, -INF, NAN, -NAN])
    limits = np.iinfo(dtype)
    return st.sampled_from([0, 1, 2, limits.min, limits.min + 1, limits.max - 1, limits.max])


@st.composite
def arrays(draw, dtype=None, shape=None):
    """A NumPy array, as the neutral form of a test case."""
    dtype = dtype or draw(st.sampled_from(DTYPES))
    if shape is None:
        shape = draw(
            st.sampled_from([(), (0,), (1,), (5,), (1, 3), (2, 0), (0, 3), (2, 3), (1, 2, 3), (40,)])
        )
    values = draw(st.lists(elements(dtype), min_size=math.prod(shape), max_size=math.prod(shape)))
    return np.array(values, jnp.dtype(dtype)).reshape(shape)


def make(library, array):
    name = array.dtype.name
    plain = array.astype(np.float32) if name == "bfloat16" else array.copy()
    if library == "torch":
        return torch.from_numpy(plain).to(getattr(torch, name))
    if library == "mlx":
        return mx.array(plain, mx.bool_ if name == "bool" else getattr(mx, name))
    return jnp.array(array) if library == "jax" else array.copy()


def assert_holds(library, result, expected, *, dtype=True):
    adapter = adapter_for(library)
    assert adapter_for(result) is adapter
    assert adapter.shape(result) == list(expected.shape)
    # `repr` equates NaNs, and tells apart the two zeros, and 1, 1.0 and True.
    assert repr(adapter.to_list(result)) == repr(expected.tolist())
    if dtype:
        assert adapter.dtype_name(result) == expected.dtype.name


def each_library(array):
    return [(library, adapter_for(library), make(library, array)) for library in LIBRARIES]


@given(arrays())
@settings(max_examples=50)
def test_reading(array):
    for library, adapter, x in each_library(array):
        assert_holds(library, x, array)
        assert_holds("torch", adapter.to_torch(x), array)
        assert type(adapter.shape(x)) is list
        assert adapter.get_device(x) == "cpu"
        assert adapter.to_device(x, adapter.get_device(x)) is x
        if array.size == 1:
            assert repr(adapter.to_scalar(x)) == repr(array.item())
        else:
            with pytest.raises(RuntimeError if library == "torch" else ValueError):
                adapter.to_scalar(x)


@given(arrays())
@settings(max_examples=50)
def test_adding_and_removing_the_leading_axis(array):
    for library, adapter, x in each_library(array):
        assert_holds(library, adapter.unsqueeze(x), array.reshape(1, *array.shape))
        if array.shape[:1] == (1,):
            assert_holds(library, adapter.squeeze(x), array.reshape(array.shape[1:]))
        elif array.ndim == 0 or library in ("torch", "mlx"):
            assert_holds(library, adapter.squeeze(x), array)
        else:
            with pytest.raises(ValueError, match="size"):
                adapter.squeeze(x)


@given(arrays(), st.data())
@settings(max_examples=50)
def test_filling(array, data):
    value = data.draw(elements(array.dtype.name))
    expected = np.full(array.shape, np.array(value, array.dtype))
    for library, adapter, x in each_library(array):
        assert_holds(library, adapter.full_like(x, value), expected)
        assert_holds(library, adapter.boolean_ones_like(x), np.ones(array.shape, bool))
        assert_holds(library, adapter.full_like(make("torch", array), value), from_torch(library, expected))
        assert_holds(library, x, array)


def from_torch(library, expected):
    return (
        expected.astype(np.float32) if (library, expected.dtype.name) == ("numpy", "bfloat16") else expected
    )


@given(st.sampled_from(DTYPES), st.sampled_from([(), (0,), (2,)]), st.data())
@settings(max_examples=30)
def test_concatenate(dtype, rest, data):
    lengths = data.draw(st.lists(st.integers(0, 2), min_size=1, max_size=3))
    parts = [data.draw(arrays(dtype, (length, *rest))) for length in lengths]
    expected = np.concatenate(parts)
    for library in LIBRARIES:
        adapter = adapter_for(library)
        assert_holds(library, adapter.concatenate([make(library, part) for part in parts]), expected)
        tensors = tuple(make("torch", part) for part in parts)
        joined = adapter.concatenate(tensors)
        for tensor in tensors:
            tensor.zero_()
        assert_holds(library, joined, from_torch(library, expected))


@given(arrays(), st.data())
@settings(max_examples=50)
def test_apply_mask(array, data):
    shape = data.draw(st.sampled_from([array.shape, array.shape[1:], (), (2, *array.shape)]))
    mask = data.draw(arrays(data.draw(st.sampled_from(["bool", "int8"])), shape))
    value = data.draw(elements(array.dtype.name))
    values, chosen = (a.copy() for a in np.broadcast_arrays(array, mask != 0))
    values[chosen] = value
    for library, adapter, x in each_library(array):
        assert_holds(library, adapter.apply_mask(x, make(library, mask), value), values)
        assert_holds(library, x, array)


def descending(row):
    return sorted(range(len(row)), key=lambda i: (0, 0) if row[i] != row[i] else (1, -row[i]))


@given(arrays())
@settings(max_examples=100)
def test_argsort_puts_nan_first_and_keeps_ties_in_order(array):
    expected = np.zeros(array.shape, int)
    if array.ndim:
        for index in np.ndindex(array.shape[:-1]):
            expected[index] = descending(array[index].tolist())
    for library, adapter, x in each_library(array):
        assert_holds(library, adapter.argsort_descending(x), expected, dtype=False)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_argsort_of_a_long_row(library, dtype):
    row = np.random.default_rng(0).choice([0.0, -0.0, 1.0, NAN, INF, -INF], 5000).astype(jnp.dtype(dtype))
    order = adapter_for(library).argsort_descending(make(library, row))
    assert order.tolist() == descending(row.tolist())


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 300), ("uint8", np.int64(300)), ("int32", -INF), ("int64", NAN), ("float16", -1e9)],
)
def test_a_value_that_does_not_fit_is_refused(library, dtype, value):
    adapter, x = adapter_for(library), make(library, np.zeros(2, dtype))
    with pytest.raises((ValueError, RuntimeError), match=r"overflow|does not fit"):
        adapter.full_like(x, value)
    with pytest.raises((ValueError, RuntimeError), match=r"overflow|does not fit"):
        adapter.apply_mask(x, adapter.boolean_ones_like(x), value)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("int32", 1.9, 1),
        ("int32", 0.0, 0),
        ("bool", 2, True),
        ("bool", 0, False),
        ("float16", 1, 1.0),
        ("float64", 0.1, 0.1),
        ("float16", np.float32(0.5), 0.5),
        ("uint8", np.int64(3), 3),
    ],
)
def test_a_value_takes_the_arrays_dtype(library, dtype, value, stored):
    adapter, x = adapter_for(library), make(library, np.zeros(2, dtype))
    expected = np.full(2, stored, dtype)
    assert_holds(library, adapter.full_like(x, value), expected)
    assert_holds(library, adapter.apply_mask(x, adapter.boolean_ones_like(x), value), expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_value_may_be_a_0d_array(library):
    adapter, x = adapter_for(library), make(library, np.zeros(2, "float16"))
    value = make(library, np.array(3, "float32"))
    assert_holds(library, adapter.full_like(x, value), np.full(2, 3, "float16"))
    assert_holds(
        library, adapter.apply_mask(x, adapter.boolean_ones_like(x), value), np.full(2, 3, "float16")
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_input_may_need_gradients_and_have_any_strides(library, dtype):
    adapter = adapter_for(library)
    x = (torch.arange(6, dtype=dtype, requires_grad=True) * 1).reshape(2, 3).t()
    assert adapter.to_list(adapter.concatenate([x, x[:1].expand(2, 2)])) == x.tolist() + [[0, 3]] * 2
    assert adapter.to_list(adapter.full_like(x, 7)) == [[7, 7]] * 3


@pytest.mark.parametrize("library", LIBRARIES)
def test_torch_and_own_arrays_mix(library):
    own = make(library, np.array([1, 2], "int32"))
    joined = adapter_for(library).concatenate([own, torch.tensor([3], dtype=torch.int32)])
    assert_holds(library, joined, np.array([1, 2, 3], "int32"))


def test_jax_without_x64_narrows_only_what_fits():
    adapter = adapter_for("jax")
    jax.config.update("jax_enable_x64", False)
    assert_holds("jax", adapter.concatenate([torch.tensor([1, -2])]), np.array([1, -2], "int32"))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        adapter.concatenate([torch.tensor([2**40])])
    with pytest.raises(ValueError, match="does not fit in int32"):
        adapter.full_like(torch.tensor([1]), 2**40)


@pytest.mark.parametrize("library", ["numpy", "jax", "mlx"])
def test_a_device_that_the_library_lacks_is_refused(library):
    adapter, x = adapter_for(library), make(library, np.zeros(2))
    assert adapter.to_device(x, None) is x
    with pytest.raises(ValueError, match="cpu:7"):
        adapter.to_device(x, "cpu:7")


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_adapter_can_be_kept_on_a_model_that_is_copied_or_saved(library):
    adapter = adapter_for(library)
    adapter.boolean_ones_like(make(library, np.zeros(2)))
    for twin in (copy.deepcopy(adapter), pickle.loads(pickle.dumps(adapter))):
        assert twin.library_name == library
