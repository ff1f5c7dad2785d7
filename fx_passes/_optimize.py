"""`optimize`: proves, hoists and merges guards in one call."""

import dataclasses
from typing import Any

from torch.fx import GraphModule

from fx_passes._entry_point import with_direct_lookups
from fx_passes._guards import guards_in
from fx_passes._hoist import hoist
from fx_passes._merge import merge_input_guards
from fx_passes._rewrite import rewritten
from fx_passes._traced_module import TracedModule


def optimize(traced: GraphModule) -> GraphModule:
    """A module that accepts the same inputs and gives the same results, with fewer and earlier guards.

    It removes what `prove_guards` would, moves what `hoist_guards` would, and merges the checks on the inputs
    into one. `meta["optimize"]` is a `GuardReport`.
    """
    result = rewritten(traced, _edit)
    if not isinstance(result, TracedModule):  # which does the same for each of its graphs
        own_class: Any = type(result)  # FX makes one for each GraphModule, and `recompile` undoes this
        own_class.forward = with_direct_lookups(own_class.forward, result.code, result.graph)
        del own_class.__call__  # FX's wrapper costs as much as the checks, and only adds a print to errors
    return result


def _edit(module: GraphModule) -> None:
    report = hoist(module)
    before = {guard.node: str(guard) for guard in guards_in(module.graph)}
    merged = set(merge_input_guards(module.graph))
    module.meta["optimize"] = dataclasses.replace(
        report,
        merged=tuple(text for node, text in before.items() if node in merged),
        kept=tuple(map(str, guards_in(module.graph))),
    )
