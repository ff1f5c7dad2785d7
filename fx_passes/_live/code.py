"""Makes the code that FX generates for a following module quicker. It keeps each line in its place."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, Node

from fx_passes._live.facts import CLASS, HOOKS
from fx_passes._live.nodes import unchanged
from fx_passes._live.places import MODEL
from fx_passes._live.watch import Watch
from fx_passes._torch_private import GLOBAL_HOOKS, MEMBER_TABLES
from tensorlike._internal import slow_path_reasons

_LOOKUP: re.Pattern[str] = re.compile(
    r'^    (\w+) = (?:getattr\()*self(?:\.\w+|, "[^"]*"\))+(?=[(;\n])', re.MULTILINE
)
_CHECK: re.Pattern[str] = re.compile(
    r"^    (\w+) = (?=fx_passes__live_nodes_unchanged\((\w+),)", re.MULTILINE
)
_HAS_THE_MODELS_LAYERS: str = f"self.{MEMBER_TABLES[2]}.__class__ is dict"  # and none in their stead


def _is_unobserved() -> bool:
    """Whether no tracer and no global hook needs to see the calls."""
    return not (is_dynamo_compiling() or slow_path_reasons or any(GLOBAL_HOOKS.values()))


def quickened(run: Any, source: str, graph: Graph) -> Any:
    """`run` again, with three shortcuts that are worth a microsecond or so each time.

    It goes round `Module.__getattr__`, round `unchanged` while the watch is sure, and round `Module.__call__`
    of a layer that this watch has found to have no hook.
    """
    owner: nn.Module | None = graph.owning_module
    nodes: dict[str, Node] = {node.name: node for node in graph.nodes}
    if owner is None or not any(node.op in ("call_module", "get_attr") for node in nodes.values()):
        return run
    watches: dict[Node, Watch] = dict(_opening_watches(graph, owner))
    bare: dict[str, Node] = {path: node for node, watch in watches.items() for path in _bare_layers(watch)}

    def direct(lookup: re.Match[str]) -> str:
        node = nodes.get(lookup[1])
        text = _direct(owner, node) if node is not None and node.op in ("call_module", "get_attr") else None
        if node is None or text is None:
            return lookup[0]
        if node.op == "call_module" and node.target in bare:
            text = f"({text}.forward if _tl_{bare[str(node.target)].name} else {text})"
        return f"    {node.name} = {text}"

    def sure(call: re.Match[str]) -> str:
        node = nodes.get(call[1])
        if node is None or node not in watches:
            return call[0]
        tensors = [f"{source.name}.__class__ is _tl_Tensor" for source in node.all_input_nodes[1:]]
        test = ["_tl_is_unobserved()", *tensors, f"{call[2]}.surely()"]
        test += [_HAS_THE_MODELS_LAYERS] * (node in bare.values())
        return f"    _tl_{node.name} = {node.name} = {' and '.join(test)} or "

    made: dict[str, Any] = {}
    text = _CHECK.sub(sure, _LOOKUP.sub(direct, source))
    run.__globals__.update(_tl_is_unobserved=_is_unobserved, _tl_Tensor=Tensor)
    exec(compile(text, run.__code__.co_filename, "exec", dont_inherit=True), run.__globals__, made)
    return made["forward"]


def _direct(owner: Any, node: Node) -> str | None:
    text = "self"
    for name in str(node.target).split("."):
        is_child = isinstance(owner, nn.Module) and name in vars(owner)[MEMBER_TABLES[2]]
        if not is_child and not name.isidentifier():
            return None
        text += f".{MEMBER_TABLES[2]}[{name!r}]" if is_child else f".{name}"
        owner = vars(owner)[MEMBER_TABLES[2]][name] if is_child else None
    return text


def _opening_watches(graph: Graph, owner: nn.Module) -> Iterator[tuple[Node, Watch]]:
    """Those of the module's own state that come before its first layer."""
    for node in itertools.takewhile(lambda node: node.op != "call_module", graph.nodes):
        if node.target is unchanged and len(node.all_input_nodes) > 1:
            watch = vars(owner).get(str(node.all_input_nodes[0].target))
            if isinstance(watch, Watch) and watch.state is vars(owner).get("_tied_state"):
                yield node, watch


def _bare_layers(watch: Watch) -> set[str]:
    """The paths of the layers of which the watch knows that calling one only runs its `forward`."""
    facts = [fact for fact in watch.cases[0] if fact.place.root == MODEL] if len(watch.cases) == 1 else []
    unhooked = {fact.place for fact in facts if fact.test == HOOKS and not fact.expected}
    return {
        fact.place.path
        for fact in facts
        if fact.test == CLASS and fact.place in unhooked and fact.expected.__module__.startswith("torch.nn.")
    }
