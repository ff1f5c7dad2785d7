"""Tensor guards that accept FX Proxies, narrow types and stay in the traced graph.

PYTEST_DONT_REWRITE: pytest takes every package that ships beside a plugin for part of that plugin.
"""

import importlib
from typing import TYPE_CHECKING

from tensorlike._base.deferring import defer_value_checks
from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.level import set_level
from tensorlike._base.recording import is_tracing
from tensorlike._base.stored import stored_by, stored_in
from tensorlike._guards.asserts import (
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
from tensorlike._guards.broadcasting import strict_broadcasting
from tensorlike._guards.checked import checked
from tensorlike._guards.dims import Dims
from tensorlike._guards.training import (
    assert_detached,
    assert_distribution,
    assert_index,
    assert_log_probabilities,
    assert_mask,
    assert_requires_grad,
)
from tensorlike._nodes import elimination  # noqa: F401  # importing it tells torch of the guards
from tensorlike._proxies import captures  # noqa: F401  # importing it tells torch of the guards
from tensorlike._spec.spec import Spec

_ON_FIRST_USE = {
    "GuardedPolicy": "_schemas.policies",
    "Schema": "_schemas.schema",
    "SchemaModel": "_schemas.model",
    "TensorVisitorPlan": "_plan",
    "assert_all_finite": "_guards.trees",
    "assert_same_structure": "_guards.trees",
    "install_import_hook": "_hook.decorating",
}

stored_in("tensorlike._checked")(checked)
stored_in("tensorlike._level")(set_level)
stored_in("tensorlike._recording")(is_tracing)
stored_by("tensorlike._guards.trees", "tensorlike._tree_guards", "tensorlike._layout")
stored_by("tensorlike.storage", "tensorlike._owned")

if TYPE_CHECKING:
    from tensorlike._guards.trees import assert_all_finite, assert_same_structure
    from tensorlike._hook.decorating import install_import_hook
    from tensorlike._plan.plan import TensorVisitorPlan
    from tensorlike._schemas.model import SchemaModel
    from tensorlike._schemas.policies import GuardedPolicy
    from tensorlike._schemas.schema import Schema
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
    "GuardedPolicy",
    "Schema",
    "SchemaModel",
    "Spec",
    "SpecError",
    "TensorVisitorPlan",
    "assert_all_finite",
    "assert_broadcastable",
    "assert_detached",
    "assert_device",
    "assert_distribution",
    "assert_dtype",
    "assert_finite",
    "assert_in_range",
    "assert_index",
    "assert_is_tensor_like",
    "assert_log_probabilities",
    "assert_mask",
    "assert_matches",
    "assert_not_none",
    "assert_one_hot",
    "assert_probabilities",
    "assert_rank",
    "assert_requires_grad",
    "assert_same_shape",
    "assert_same_structure",
    "assert_shape",
    "check",
    "checked",
    "defer_value_checks",
    "install_import_hook",
    "is_tensor_like",
    "is_tracing",
    "set_level",
    "strict_broadcasting",
]
