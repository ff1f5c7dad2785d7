"""One record for all that is reported about a line of the user's code."""

from typing import Literal, NamedTuple

from torch.fx import Node
from torch.fx.proxy import TraceError

from tensorlike._internal import Site

# The first two say what a line does to a tracer, and the others how sure `verify` is that it fails.
Effect = Literal["stops", "silent", "error", "warning"]

# The kinds of the tracer's refusals.
LEAVES_TORCH, CAUGHT_EXCEPTION = "leaves torch", "caught exception"

AS_LEAF = "Move it into a submodule and name that in leaves=, so that it runs as written."
PASS_IT_IN = "Pass it as an argument, or move it into a submodule and name that in leaves=."
DRAW_WITH_TORCH = "Draw with torch, or move it into a submodule and name that in leaves=."


class Diagnostic(NamedTuple):
    """A refusal of the tracer, a fault that the doctor foresees, or a finding of `verify`."""

    site: Site
    problem: str
    kind: str  # a stable code, which `--json` prints
    effect: Effect
    remedy: str = ""
    node: Node | None = None  # if it was found in a graph

    def __str__(self) -> str:
        place = str(self.site) if self.site.file else self.node and f"the node {self.node.name}"
        return self.problem + (f"\n  at {place}" if place else "") + (self.remedy and f"\n  {self.remedy}")

    def error(self) -> TraceError:
        return TraceError(f"cannot trace: {self}")


def obstacle(site: Site, problem: str, remedy: str = AS_LEAF, kind: str = LEAVES_TORCH) -> Diagnostic:
    """The diagnostic for something that a graph cannot express."""
    return Diagnostic(site, problem, kind, "stops", remedy)


def refusal(site: Site, problem: str, remedy: str = AS_LEAF) -> TraceError:
    """The error for something that a graph cannot express."""
    return obstacle(site, problem, remedy).error()


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
