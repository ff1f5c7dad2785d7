"""Gives a guarded graph from the stock tracer two shortcuts, which about pay for its guards.

FX's `self.body.fc` fails twice before `Module.__getattr__` answers, and so costs as much as a check. And each
`match` has to look for its generated code. Only the compiled `forward` changes: the graph, its `code` and
what is saved stay as FX made them, and so does all that a tracer sees.
"""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node

from tensorlike._base.level import slow_path_reasons
from tensorlike._base.torch_private import MODULE_TABLES
from tensorlike._nodes.targets import fast_check, match
from tensorlike._nodes.torch_private import GeneratedForward, graph_class

_CHILDREN: str = MODULE_TABLES[-1]
_UNWATCHED = "_tl_unwatched"


def _is_unwatched() -> bool:
    """A function, since a tracer of ours would take a list among the globals for state of the model."""
    return not (is_dynamo_compiling() or slow_path_reasons)


def _add_shortcuts(module: GraphModule) -> None:
    guards = module.graph.find_nodes(op="call_function", target=match)
    if not guards:
        return
    forward = GeneratedForward(module)
    written = forward.lookups()
    lookups = {
        node.name: _direct_lookup(path, written[node.name])
        for node in module.graph.find_nodes(op="call_module")
        if node.name in written and _is_in_the_tables(module, path := str(node.target).split("."))
    }
    calls = forward.calls()
    plain = [node for node in guards if node.name in calls and _is_plain(node)]
    checks = {f"_tl_{node.name}": fast_check(node.args[1]) for node in plain}
    prefixes = {node.name: _direct_check(node) for node in plain}
    first = next(
        (node.name for node in module.graph.nodes if node.name in lookups or node.name in prefixes), ""
    )
    for edits in (lookups, prefixes):
        if first in edits:  # which asks for all the others
            edits[first] = edits[first].replace(
                f" if {_UNWATCHED} ", f" if ({_UNWATCHED} := _tl_is_unwatched()) ", 1
            )
    forward.edit(lookups, prefixes, _tl_is_unwatched=_is_unwatched, **checks)


def _is_plain(guard: Node) -> bool:
    """Whether it is a check on values of the graph, with no names but those of an earlier one."""
    values: Any = guard.args[0] if len(guard.args) == 2 else None
    scope = guard.kwargs.get("scope")
    follows = len(guard.kwargs) == 1 and isinstance(scope, Node) and scope.target is match
    return (
        type(values) is tuple
        and all(isinstance(each, Node) for each in values)
        and (follows or not guard.kwargs)
    )


def _direct_check(guard: Node) -> str:
    """What goes before the call of `match`, which then runs only if the generated code is not sure."""
    values: Any = guard.args[0]
    arguments = f"{guard.kwargs.get('scope', {})}, ({''.join(f'{value.name}, ' for value in values)})"
    return f"_tl_scope if {_UNWATCHED} and (_tl_scope := _tl_{guard.name}({arguments})) is not None else "


def _is_in_the_tables(owner: object, path: list[str]) -> bool:
    """Whether each step is a plain submodule, which no property or attribute hides."""
    for name in path:
        child = vars(owner)[_CHILDREN].get(name) if isinstance(owner, nn.Module) else None
        if child is None or getattr(owner, name, None) is not child:
            return False
        owner = child
    return True


def _direct_lookup(path: list[str], written: str) -> str:
    """It leaves the layer to FX's lookup while a tracer watches, or once it has left the tables."""
    owners = ["self", *(f"_tl_table[{name!r}]" for name in path)]
    tests = [
        f"{name!r} in (_tl_table := {owner}.{_CHILDREN})" for name, owner in zip(path, owners, strict=False)
    ]
    return f"({owners[-1]} if {_UNWATCHED} and {' and '.join(tests)} else {written})"


_GuardedGraph: type[Graph] = graph_class(_add_shortcuts)


def offer_shortcuts(graph: Graph) -> None:
    """Has each module that is made of a guarded `graph`, or of a copy of it, take the shortcuts."""
    if type(graph) is Graph and graph.find_nodes(op="call_function", target=match):
        graph.__class__ = _GuardedGraph
