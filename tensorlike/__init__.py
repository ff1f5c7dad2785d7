"""Tensor guards that accept FX Proxies, narrow types and stay in the traced graph."""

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
from tensorlike._plan import TensorVisitorPlan
from tensorlike._recording import is_tracing
from tensorlike._schemas.model import SchemaModel
from tensorlike._schemas.schema import Schema
from tensorlike._spec import Spec
from tensorlike._tree_guards import assert_all_finite, assert_same_structure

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
