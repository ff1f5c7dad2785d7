"""Finds the adapter for a value or a library's name."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, overload

from torch import Tensor
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike.adapters._base import Array, TensorAdapter
from tensorlike.adapters._jax import JAXTensorAdapter
from tensorlike.adapters._mlx import MLXTensorAdapter
from tensorlike.adapters._numpy import NumpyTensorAdapter
from tensorlike.adapters._torch import TorchTensorAdapter

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

tensor_adapters: dict[str, type[TensorAdapter[Any]]] = {
    "torch": TorchTensorAdapter,
    "numpy": NumpyTensorAdapter,
    "jax": JAXTensorAdapter,
    "mlx": MLXTensorAdapter,
}
_BUILT_IN: frozenset[str] = frozenset(tensor_adapters)
_TORCH = TorchTensorAdapter()

# Each library's array classes, as (module, name). An array cannot exist before its module is imported.
_OPTIONAL_TYPES: dict[tuple[str, str], str] = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("jax", "Array"): "jax",
    ("jax.core", "Tracer"): "jax",
    ("mlx.core", "array"): "mlx",
}
_registered_types: dict[type[object], str] = {}


def register_adapter(adapter: type[TensorAdapter[Any]], *array_types: type[object]) -> None:
    """Makes `adapter` the one for its `library_name` and for instances of `array_types`, in guards too.

    The class must take no constructor arguments. Registering a name again replaces the earlier adapter.

    >>> class WrapperAdapter(tl.adapters.NumpyTensorAdapter):
    ...     library_name = "wrapper"
    >>> class Wrapper: ...
    >>> tl.adapters.register_adapter(WrapperAdapter, Wrapper)
    >>> tl.adapters.adapter_for(Wrapper()).library_name
    'wrapper'
    """
    if not (isinstance(adapter, type) and issubclass(adapter, TensorAdapter)):
        raise SpecError(f"register_adapter takes a subclass of TensorAdapter, got {adapter!r}")
    name = adapter.library_name
    if not name or name in _BUILT_IN:
        raise SpecError(f"{adapter.__name__} needs a library_name of its own, got {name!r}")
    for array_type in array_types:
        if not isinstance(array_type, type) or issubclass(array_type, (Tensor, Proxy)):
            raise SpecError(f"an array type must be a class that is not torch's, got {array_type!r}")
    _instance(adapter)  # an abstract class fails here, before anything has changed
    tensor_adapters[name] = adapter
    _registered_types.update(dict.fromkeys(array_types, name))
    cast(Any, adapter_for_type).cache_clear()


def _cached(function: Callable[[_Key], _Value]) -> Callable[[_Key], _Value]:
    """`lru_cache`, whose own annotations make the checkers doubt that a class is hashable."""
    return cast("Callable[[_Key], _Value]", functools.lru_cache(maxsize=256)(function))


@_cached
def _instance(make: Callable[[], TensorAdapter[Any]]) -> TensorAdapter[Any]:
    return _TORCH if make is TorchTensorAdapter else make()


@_cached
def adapter_for_type(kind: type[object]) -> TensorAdapter[Any] | None:
    """The adapter for the instances of a class that is not torch's, or None if they are no arrays."""
    for base in kind.__mro__:
        if base in _registered_types:
            return _instance(tensor_adapters[_registered_types[base]])
    for (module, attribute), name in _OPTIONAL_TYPES.items():
        if issubclass(kind, getattr(sys.modules.get(module), attribute, ())):
            return _instance(tensor_adapters[name])
    return None


@overload
def adapter_for(value_or_name: Literal["torch"] | Tensor) -> TorchTensorAdapter: ...
@overload
def adapter_for(value_or_name: Literal["numpy"]) -> NumpyTensorAdapter: ...
@overload
def adapter_for(value_or_name: Literal["jax"]) -> JAXTensorAdapter: ...
@overload
def adapter_for(value_or_name: Literal["mlx"]) -> MLXTensorAdapter: ...
@overload
def adapter_for(value_or_name: str) -> TensorAdapter[Any]: ...
@overload
def adapter_for(value_or_name: Array) -> TensorAdapter[Array]: ...
def adapter_for(value_or_name: object) -> TensorAdapter[Any]:
    """The adapter for an array, a Proxy or a library's name. It imports no library.

    >>> import numpy as np
    >>> tl.adapters.adapter_for(np.ones((2, 3))).library_name
    'numpy'
    """
    if isinstance(value_or_name, (Tensor, Proxy)):
        return _TORCH
    if isinstance(value_or_name, str):
        if value_or_name in tensor_adapters:
            return _instance(tensor_adapters[value_or_name])
        what = f"the library {value_or_name!r}"
    else:
        kind = type(value_or_name)
        adapter = adapter_for_type(kind)
        if adapter is not None:
            return adapter
        what = f"a value of type {kind.__module__}.{kind.__qualname__}"
    raise SpecError(
        f"no adapter for {what}; the known libraries are {', '.join(tensor_adapters)}. "
        "Add another with tensorlike.adapters.register_adapter"
    )
