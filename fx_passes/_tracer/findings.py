"""What a run noticed on the way: things that it refuses, and things that trouble the stock tracer."""

from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._tracer.sites import Site

AS_LEAF = "Move it into a submodule and name that in leaves=, so that it runs as written."


class Finding(NamedTuple):
    kind: str  # a key of STOCK_FAULTS, or "refused"
    site: Site
    detail: str = ""
    remedy: str = ""

    def error(self) -> TraceError:
        where = f"\n  at {self.site}" if self.site.file else ""
        return TraceError(f"cannot trace: {self.detail}{where}\n  {self.remedy}")


def refusal(site: Site, detail: str, remedy: str = AS_LEAF) -> TraceError:
    return Finding("refused", site, detail, remedy).error()


# For each kind: whether the stock tracer "stops" there or goes on, "silent" and wrong.
STOCK_FAULTS: dict[str, str] = {
    "size decision": "stops",  # `if x.shape[0] > 1`, `assert x.dim() == 2`
    "value decision": "stops",  # `if x.sum() > 0`
    "size as int": "stops",  # `range(n)`, `int(n)`, a list index
    "len": "stops",
    "iteration": "stops",  # over a tensor or a shape
    "factory": "stops",  # `torch.zeros(n, 2)`
    "setitem": "stops",
    "module built in forward": "stops",
    "vmap": "stops",
    "isinstance": "silent",
    "in-place operator": "silent",  # `+=` becomes `+`
    "unused in-place result": "silent",  # dead-code elimination deletes it
    "state update": "silent",  # a buffer or attribute changes while tracing, and never again
    "random draw": "silent",  # one that depends on no input is frozen
    "training flag": "silent",
    "grad or autocast region": "silent",
    "autograd.Function": "silent",
}
