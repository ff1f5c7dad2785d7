"""`optimize`: proves, hoists and merges guards in one call."""

import dataclasses
from typing import Any

from torch.fx import GraphModule

from fx_passes._guards import guards_in
from fx_passes._hoist import hoist
from fx_passes._merge import merge_input_guards
from fx_passes._rewrite import rewritten
from fx_passes._torch_private import MEMBER_TABLES

_CHILDREN = MEMBER_TABLES[2]


def optimize(traced: GraphModule) -> GraphModule:
    """A module that accepts the same inputs and gives the same results, with fewer and earlier guards.

    It removes what `prove_guards` would, moves what `hoist_guards` would, and merges the checks on the inputs
    into one. `meta["optimize"]` is a `GuardReport`.
    """
    result = rewritten(traced, _edit)
    for name in vars(result)[_CHILDREN]:
        if not hasattr(type(result), name):  # every GraphModule has a class of its own
            setattr(type(result), name, _Child(name))
    return result


class _Child:
    """Finds a submodule where `Module.__getattr__` would, without the failed lookup that comes before that.

    The failure costs as much as the remaining checks, once for each call of a layer.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: GraphModule | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        children = module.__dict__[_CHILDREN]
        return children[self._name] if self._name in children else module.__getattr__(self._name)


def _edit(module: GraphModule) -> None:
    report = hoist(module)
    before = {guard.node: str(guard) for guard in guards_in(module.graph)}
    merged = set(merge_input_guards(module.graph))
    module.meta["optimize"] = dataclasses.replace(
        report,
        merged=tuple(text for node, text in before.items() if node in merged),
        kept=tuple(map(str, guards_in(module.graph))),
    )
