"""Trace, verify and optimise FX graphs that hold tensorlike's guards.

PYTEST_DONT_REWRITE: pytest takes every package that ships beside a plugin for part of that plugin.
"""

from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._display.draw import Drawing, draw
from fx_passes._display.summary import summary
from fx_passes._doctor.nonfinite.causes import NonFinite
from fx_passes._doctor.nonfinite.search import find_nonfinite
from fx_passes._export.api import export
from fx_passes._graph.guards import Guard, list_guards
from fx_passes._lowering import lower_guards
from fx_passes._passes.hoist import hoist_guards
from fx_passes._passes.infer import infer_shapes
from fx_passes._passes.optimize import optimize
from fx_passes._passes.prove import prove_guards
from fx_passes._passes.reuse_storage import reuse_storage
from fx_passes._passes.strip import strip_guards
from fx_passes._passes.verify import verify
from fx_passes._runtime.report import GuardReport
from fx_passes._tracer.api import trace
from tensorlike._internal import stored_in

# Pickles name the public functions and records by these paths.
_STORED: dict[str, tuple[object, ...]] = {
    "_draw": (Drawing, draw),
    "_guards": (Guard, list_guards),
    "_hoist": (hoist_guards,),
    "_infer": (infer_shapes,),
    "_inferred": (Inferred,),
    "_lowering": (lower_guards,),
    "_optimize": (optimize,),
    "_prove": (prove_guards,),
    "_reuse_storage": (reuse_storage,),
    "_strip": (strip_guards,),
    "_summary": (summary,),
    "_verify": (verify,),
}
for _path, _members in _STORED.items():
    for _member in _members:
        stored_in(f"fx_passes.{_path}")(_member)

__all__ = [
    "Drawing",
    "Guard",
    "GuardReport",
    "Inferred",
    "NonFinite",
    "draw",
    "export",
    "find_nonfinite",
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
