"""Tensor guards that accept FX Proxies, narrow types and stay in the traced graph."""

import importlib
from typing import TYPE_CHECKING

from tensorlike import _captures, _elimination  # noqa: F401  # importing them tells torch of the guards
from tensorlike._checked import checked
from tensorlike._dims import Dims
from tensorlike._errors import GuardError, SpecError
from tensorlike._guards import (
    assert_broadcastable,
    assert_device,
    assert_dtype,
    assert_finite,
    assert_in_range,
    assert_is_tensor_like,
    assert_matches,
    assert_not_none,
    assert_one_hot,
    assert_probabilities,
    assert_rank,
    assert_same_shape,
    assert_shape,
    check,
    is_tensor_like,
)
from tensorlike._level import set_level
from tensorlike._recording import is_tracing
from tensorlike._spec import Spec

_ON_FIRST_USE = {
    "Schema": "_schemas.schema",
    "SchemaModel": "_schemas.model",
    "TensorVisitorPlan": "_plan",
    "assert_all_finite": "_tree_guards",
    "assert_same_structure": "_tree_guards",
}

if TYPE_CHECKING:
    from tensorlike._plan import TensorVisitorPlan
    from tensorlike._schemas.model import SchemaModel
    from tensorlike._schemas.schema import Schema
    from tensorlike._tree_guards import assert_all_finite, assert_same_structure
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'tensorlike' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"tensorlike.{_ON_FIRST_USE[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


__all__ = [
    "Dims",
    "GuardError",
    "Schema",
    "SchemaModel",
    "Spec",
    "SpecError",
    "TensorVisitorPlan",
    "assert_all_finite",
    "assert_broadcastable",
    "assert_device",
    "assert_dtype",
    "assert_finite",
    "assert_in_range",
    "assert_is_tensor_like",
    "assert_matches",
    "assert_not_none",
    "assert_one_hot",
    "assert_probabilities",
    "assert_rank",
    "assert_same_shape",
    "assert_same_structure",
    "assert_shape",
    "check",
    "checked",
    "is_tensor_like",
    "is_tracing",
    "set_level",
]
