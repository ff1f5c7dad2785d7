"""Holds what `verify` and `infer_shapes` say of a graph against the run of its example."""

import re
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

import fx_passes
from fx_passes._graph.blocks import control_of
from fx_passes._passes.verify import findings
from tools.fuzz.programs.observing import inputs_of
from tools.fuzz.programs.program import Program

_ANY_RANK = re.compile(r"\.\.\.|[\[ ]\*")
_NAMES_A_PATH = re.compile(r"\n  (where|in the later)")


class _ShapeAudit(Interpreter):
    """Runs a graph and its blocks, and holds each tensor against its inferred shape and dtype."""

    def __init__(self, module: GraphModule, names: dict[str, object]) -> None:
        super().__init__(module)
        self._names, self.extra_traceback, self.forward = names, False, self.run

    def run_node(self, node: Node) -> Any:
        if control_of(node) is not None:
            args, _ = self.fetch_args_kwargs_from_env(node)
            return node.target(
                *(_ShapeAudit(a, self._names) if isinstance(a, GraphModule) else a for a in args)
            )
        value, inferred = super().run_node(node), node.meta["inferred"]
        if isinstance(value, Tensor) and inferred.shape is not None and not _ANY_RANK.search(str(inferred)):
            sizes = [self._size(str(size)) for size in inferred.shape]
            fits = all(size in (None, actual) for size, actual in zip(sizes, value.shape, strict=False))
            if len(sizes) != value.dim() or not fits or inferred.dtype not in (None, value.dtype):
                raise AssertionError(f"a wrong shape is inferred\n{node} is {value.shape}, not {inferred}")
        return value

    def _size(self, formula: str) -> object:
        try:
            return eval(formula, dict(self._names))
        except (NameError, SyntaxError):  # it depends on data, or on a name of an inner guard
            return None


def audited(traced: GraphModule, program: Program) -> GraphModule:
    """The example runs, so a step can only be sure to fail on a path that the finding names."""
    for finding in findings(traced):
        if finding.effect == "error" and not _NAMES_A_PATH.search(finding.problem):
            raise AssertionError(f"verify finds a fault that is none\n{finding.problem}")
    fx_passes.infer_shapes(traced)
    (x, y), options, _ = inputs_of(program.examples[0])
    if not options and min(*x.shape, *y.shape) > 1 and not program.uses("squeeze"):  # sizes are from 2 up
        names = {"x": x, "y": y} | (
            {"time": len(x), "batch": len(y)} if "time batch" in program.forward[0] else {}
        )
        _ShapeAudit(traced, names).run(x, y)
    return traced
