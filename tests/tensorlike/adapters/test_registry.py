import subprocess
import sys

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import tensorlike as tl
from tensorlike import adapters
from tensorlike.adapters import TensorAdapter, adapter_for, register_adapter, tensor_adapters

METHODS = """shape unsqueeze squeeze to_list to_scalar full_like concatenate get_device to_device
boolean_ones_like apply_mask argsort_descending"""


class Row:
    """A minimal array library: one axis, in a list."""

    def __init__(self, values, dtype="rows.float32"):
        self.values, self.dtype = values, dtype


def _unused(self, *args):
    raise NotImplementedError


RowAdapter = type(
    "RowAdapter",
    (TensorAdapter,),
    dict.fromkeys(METHODS.split(), _unused)
    | {
        "library_name": "rows",
        "shape": lambda self, row: [len(row.values)],
        "to_list": lambda self, row: row.values,
        "get_device": lambda self, row: None,
    },
)


def test_the_interface_has_twelve_abstract_methods():
    assert TensorAdapter.__abstractmethods__ == set(METHODS.split())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.ones(1), adapters.TorchTensorAdapter),
        (torch.nn.Parameter(torch.ones(1)), adapters.TorchTensorAdapter),
        (np.ones(1), adapters.NumpyTensorAdapter),
        (np.float64(1), adapters.NumpyTensorAdapter),
        (np.ma.ones(1), adapters.NumpyTensorAdapter),
        (jnp.ones(1), adapters.JAXTensorAdapter),
        (mx.ones(1), adapters.MLXTensorAdapter),
    ],
)
def test_found_by_value_and_by_name(value, expected):
    assert type(adapter_for(value)) is expected is tensor_adapters[expected.library_name]
    assert adapter_for(expected.library_name) is adapter_for(value)


@pytest.mark.parametrize(
    ("unknown", "named"), [("cupy", "'cupy'"), ([1.0], "builtins.list"), (None, "NoneType")]
)
def test_an_unknown_kind_lists_the_known_ones(unknown, named):
    with pytest.raises(tl.SpecError, match=f"{named}.*torch, numpy, jax, mlx"):
        adapter_for(unknown)


def test_nothing_is_imported_before_it_is_used():
    script = """
import sys, numpy, torch
from tensorlike.adapters import adapter_for
for value in ("jax", "mlx", numpy.ones(1), torch.ones(1)):
    adapter_for(value)
try:
    adapter_for(object())
except ValueError:
    print(sorted({"jax", "mlx", "mlx.core"} & set(sys.modules)))
import mlx.core
print(adapter_for(mlx.core.ones(1)).library_name)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["[]", "mlx"]


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx", None)
    with pytest.raises(ModuleNotFoundError, match="needs mlx"):
        adapters.MLXTensorAdapter()


def test_a_registered_adapter_serves_lookups_and_guards():
    class Mine(Row):
        pass

    with pytest.raises(tl.SpecError):
        adapter_for(Mine([]))
    register_adapter(RowAdapter, Mine)
    assert type(adapter_for(Mine([]))) is type(adapter_for("rows")) is RowAdapter

    spec = tl.Spec("2", dtype=torch.float32, device="cpu")
    row = Mine([1.0, 2.0])
    assert tl.assert_finite(tl.assert_matches(row, spec)) is row
    for bad in (Mine([1.0]), Mine([1, 2], "rows.int8")):
        with pytest.raises(tl.GuardError):
            tl.assert_matches(bad, spec)
    with pytest.raises(tl.GuardError, match="nan"):
        tl.assert_finite(Mine([1.0, float("nan")]))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((RowAdapter(), Row), tl.SpecError, "subclass of TensorAdapter"),
        ((adapters.NumpyTensorAdapter, Row), tl.SpecError, "library_name of its own"),
        ((RowAdapter, Row([])), tl.SpecError, "must be a class"),
        ((RowAdapter, Row, torch.nn.Parameter), tl.SpecError, "not torch's"),
        ((type("Half", (TensorAdapter,), {"library_name": "half"}), Row), TypeError, "abstract"),
    ],
)
def test_a_bad_registration_changes_nothing(arguments, error, cause):
    before = dict(tensor_adapters)
    with pytest.raises(error, match=cause):
        register_adapter(*arguments)
    assert tensor_adapters == before
    with pytest.raises(tl.SpecError):
        adapter_for(Row([]))


def every_array_method(x, mask):
    adapter = adapter_for(x)
    x = adapter.to_device(adapter.squeeze(adapter.unsqueeze(x)), adapter.get_device(mask))
    joined = adapter.concatenate([adapter.apply_mask(x, mask, -1.0), adapter.full_like(x, 2)])
    return adapter.argsort_descending(joined), adapter.boolean_ones_like(x), adapter.shape(x)[0]


@pytest.mark.parametrize(
    ("capture", "array"),
    [
        (torch.fx.symbolic_trace, torch.tensor),
        (lambda f: torch.compile(f, fullgraph=True, backend="eager"), torch.tensor),
        (jax.jit, jnp.array),
    ],
    ids=["symbolic_trace", "compile", "jit"],
)
def test_code_written_against_the_interface_is_captured(capture, array):
    order, ones, rows = capture(every_array_method)(array([[1.0, 3.0, 2.0]]), array([False, True, False]))
    assert (order.tolist(), ones.tolist(), rows) == ([[2, 0, 1], [0, 1, 2]], [[True] * 3], 1)


def test_python_values_trace():
    adapter = adapter_for("torch")
    traced = torch.fx.symbolic_trace(lambda x: (adapter.to_list(x), adapter.to_scalar(x), adapter.shape(x)))
    assert traced(torch.tensor([[5]])) == ([[5]], 5, (1, 1))


def test_the_shape_of_a_guarded_proxy_is_a_list():
    def sizes(x):
        shape = adapter_for(x).shape(tl.assert_shape(x, "batch 3"))
        assert isinstance(shape, list)
        return shape

    assert torch.fx.symbolic_trace(sizes)(torch.ones(7, 3)) == [7, 3]
