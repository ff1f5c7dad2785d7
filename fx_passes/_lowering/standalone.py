"""Cuts a module's other ties to this library, and makes its code survive being saved.

Loading a pickled `GraphModule` traces its code again with the stock tracer, which runs on the spot whatever
does not go through a Proxy: `x is None` would turn into False, and the guard would be gone. `to_folder`
imports nothing but torch. Both keep a call of a submodule as it is, so such functions become submodules.
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.graph import magic_methods
from torch.fx.node import map_arg

from fx_passes._rewrite import rewritten
from fx_passes._runtime import keep
from fx_passes._torch_private import ASSERT, forget_tracer, spare_from_elimination
from tensorlike import SpecError

_FUNCTIONS = "lowered_functions"


def plain_copy(traced: GraphModule) -> GraphModule:
    """A module that shares the state of `traced`, and holds no object of ours."""
    module = rewritten(traced, lambda _: None)
    forget_tracer(module)
    module.meta = {}
    return module


def require_no_library_call(module: GraphModule, target: str, allowed: Collection[object]) -> None:
    for node in list(module.graph.nodes):
        package = str(getattr(node.target, "__module__", "")).partition(".")[0]
        if node.target is keep and target == "fx":
            node.target = id
        elif node.target is keep:  # TorchScript and export see side effects for themselves
            module.graph.erase_node(node)
        elif node.op == "call_function" and package in ("tensorlike", "fx_passes") and node.target not in allowed:
            where = "".join(f"\n  {line.strip()}" for line in (node.stack_trace or "").splitlines()[-2:])
            raise SpecError(
                f"cannot lower the node {node.name!r}, which calls {node.target.__module__}."
                f"{node.target.__name__}; if a pass added it, lower the module that the pass was given{where}"
            )


def make_reloadable(module: GraphModule) -> None:
    graph = module.graph
    functions = nn.Module()
    holder = _FUNCTIONS
    while hasattr(module, holder):
        holder += "_"
    names: dict[object, str] = {}

    def as_submodule(function: Callable[..., Any]) -> str:
        if function not in names:
            names[function] = f"{getattr(function, '__name__', 'call').strip('<>').replace('.', '_')}{len(names)}"
            functions.add_module(names[function], _calling(function))
        return f"{holder}.{names[function]}"

    module.add_submodule(holder, functions)
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    for node in list(graph.nodes):
        if node.op == "call_function" and not _is_traced_again(node):
            node.op, node.target = "call_module", as_submodule(node.target)
        elif node.op == "get_attr" and node.target not in parameters:  # only those become Proxies
            with graph.inserting_after(node):
                passed_on = graph.call_module(as_submodule(operator.itemgetter(0)), ((node,),))
            node.replace_all_uses_with(passed_on, lambda user, own=passed_on: user is not own)
    if not names:
        module.delete_submodule(holder)


def _calling(function: Callable[..., Any]) -> nn.Module:
    module = nn.Module()
    module.forward = function
    spare_from_elimination(module)
    return module


def _is_traced_again(node: Node) -> bool:
    """Whether the code for this call gives the same node when it is run on Proxies."""
    first = node.args[0] if node.args else None
    name = getattr(node.target, "__name__", "")
    if node.target in (getattr, operator.getitem, operator.mod):
        return isinstance(first, Node)
    if name in magic_methods and node.target is getattr(operator, name, None):
        return any(isinstance(argument, Node) for argument in node.args)
    sources: list[Node] = []
    map_arg(first, sources.append)
    return len(sources) > 0 and node.target in _overridable()


@functools.cache
def _overridable() -> frozenset[object]:
    groups = torch.overrides.get_overridable_functions().values()
    return frozenset([ASSERT, *(function for group in groups for function in group)])
