"""Tensor guards that accept FX Proxies, narrow types and stay in the traced graph."""

from tensorlike._errors import GuardError, SpecError
from tensorlike._plan import TensorVisitorPlan

__all__ = [
    "GuardError",
    "SpecError",
    "TensorVisitorPlan",
]
