"""Trace, verify and optimise FX graphs that hold tensorlike's guards."""

from fx_passes._guards import Guard, list_guards
from fx_passes._reuse_storage import reuse_storage
from fx_passes._strip import strip_guards

__all__ = [
    "Guard",
    "list_guards",
    "reuse_storage",
    "strip_guards",
]
