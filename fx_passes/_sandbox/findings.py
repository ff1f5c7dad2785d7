"""What a graph cannot express, and how the tracer says so."""

from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._sandbox.sites import Site

AS_LEAF = "Move it into a submodule and name that in leaves=, so that it runs as written."
PASS_IT_IN = "Pass it as an argument, or move it into a submodule and name that in leaves=."
DRAW_WITH_TORCH = "Draw with torch, or move it into a submodule and name that in leaves=."


class Finding(NamedTuple):
    site: Site
    detail: str
    remedy: str = AS_LEAF
    kind: str = "leaves torch"  # as the doctor calls it

    def error(self) -> TraceError:
        where = f"\n  at {self.site}" if self.site.file else ""
        return TraceError(f"cannot trace: {self.detail}{where}\n  {self.remedy}")


def refusal(site: Site, detail: str, remedy: str = AS_LEAF) -> TraceError:
    return Finding(site, detail, remedy).error()
