"""Trace, verify and optimise FX graphs that hold tensorlike's guards."""

from fx_passes._guards import Guard, list_guards
from fx_passes._lowering import lower_guards
from fx_passes._reuse_storage import reuse_storage
from fx_passes._strip import strip_guards
from fx_passes._tracer.api import trace

__all__ = [
    "Guard",
    "list_guards",
    "lower_guards",
    "reuse_storage",
    "strip_guards",
    "trace",
]
