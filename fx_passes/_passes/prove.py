"""`prove_guards`: removes the guards that cannot fail."""

from torch.fx import GraphModule

from fx_passes._graph.guards import guards_in
from fx_passes._graph.rewrite import rewritten
from fx_passes._passes.proofs import Proofs
from fx_passes._runtime.report import GuardReport


def prove_guards(traced: GraphModule) -> GraphModule:
    """A module without the guards that earlier ones imply. It accepts the same inputs, at sizes 0 and 1 too.

    Where a proof rests on dtypes or devices, one guard in their place raises under autocast, or once the
    module has been cast or moved. `meta["prove_guards"]` is a `GuardReport`.
    """
    return rewritten(traced, _edit)


def _edit(module: GraphModule) -> None:
    proofs = Proofs(module)
    proved = proofs.proved()
    rests_on = proofs.remove(proved)
    module.meta["prove_guards"] = GuardReport(
        proved=tuple(str(guard) for node, guard in proofs.guards.items() if node in proved),
        kept=tuple(map(str, guards_in(module.graph))),
        rests_on=rests_on,
    )
