"""`optimize`: proves, hoists and merges guards in one call."""

import dataclasses

from torch.fx import GraphModule

from fx_passes._graph.guards import guards_in
from fx_passes._graph.rewrite import rewritten
from fx_passes._passes.hoist import hoist
from fx_passes._passes.merge import merge_input_guards


def optimize(traced: GraphModule) -> GraphModule:
    """A module that accepts the same inputs and gives the same results, with fewer and earlier guards.

    It removes what `prove_guards` would, moves what `hoist_guards` would, and merges the checks on the inputs
    into one. `meta["optimize"]` is a `GuardReport`.
    """
    return rewritten(traced, _edit)


def _edit(module: GraphModule) -> None:
    report = hoist(module)
    before = {guard.node: str(guard) for guard in guards_in(module.graph)}
    merged = set(merge_input_guards(module.graph))
    module.meta["optimize"] = dataclasses.replace(
        report,
        merged=tuple(text for node, text in before.items() if node in merged),
        kept=tuple(map(str, guards_in(module.graph))),
    )
