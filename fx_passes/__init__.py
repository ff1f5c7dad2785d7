"""Trace, verify and optimise FX graphs that hold tensorlike's guards."""

from fx_passes._draw import Drawing, draw
from fx_passes._guards import Guard, list_guards
from fx_passes._hoist import hoist_guards
from fx_passes._infer import infer_shapes
from fx_passes._inferred import Inferred
from fx_passes._lowering import lower_guards
from fx_passes._optimize import optimize
from fx_passes._prove import prove_guards
from fx_passes._report import GuardReport
from fx_passes._reuse_storage import reuse_storage
from fx_passes._strip import strip_guards
from fx_passes._summary import summary
from fx_passes._tracer.api import trace
from fx_passes._verify import verify

__all__ = [
    "Drawing",
    "Guard",
    "GuardReport",
    "Inferred",
    "draw",
    "hoist_guards",
    "infer_shapes",
    "list_guards",
    "lower_guards",
    "optimize",
    "prove_guards",
    "reuse_storage",
    "strip_guards",
    "summary",
    "trace",
    "verify",
]
