"""Adds shortcuts and a check of the leaves to the code that FX generates for a module with a model."""

import itertools
import re
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node

from fx_passes._live.facts import CLASS, HOOKS
from fx_passes._live.leaves import Leaves
from fx_passes._live.members import Overlay
from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.places import MODEL
from fx_passes._live.state import State
from fx_passes._live.watch import Watch
from fx_passes._torch_private.modules import GLOBAL_HOOKS, MODULES
from tensorlike._internal import GeneratedForward, slow_path_reasons

_HAS_THE_MODELS_LAYERS: str = f"self.{MODULES}.__class__ is dict"  # and none in their stead
STANDS_FOR = "stands_for"  # in the `meta` of a call: the function that its submodule only hides from a tracer
# By a node's target: what writes the prefixes for its calls, and adds the globals that those need.
CALL_SHORTCUTS: dict[Callable[..., object], Callable[[list[Node], dict[str, object]], dict[str, str]]] = {}


def _is_traced() -> bool:
    """A function, since `trace` would take a list among the globals for state of the model."""
    return bool(slow_path_reasons)


def _is_unobserved() -> bool:
    """Whether no tracer and no global hook needs to see the calls."""
    return not (is_dynamo_compiling() or slow_path_reasons or any(GLOBAL_HOOKS.values()))


def quicken(module: GraphModule, graph: Graph) -> None:
    """Gives a newly compiled `forward` three shortcuts, each worth a microsecond or so.

    It goes round `Module.__getattr__`, round `unchanged` while the watch is sure, and round `Module.__call__`
    of a layer that this watch has found to have no hook. Any other layer is called through `Leaves`.
    """
    watches = dict(_opening_watches(graph, module))
    bare = {path: node for node, watch in watches.items() for path in _bare_layers(watch)}
    lookups, prefixes, functions = {}, {}, {}
    state = vars(module).get("_tied_state")
    leaves = Leaves(module, graph, state) if isinstance(state, State) else None
    asked: set[Node | None] = set()
    forward = GeneratedForward(module)
    editable = forward.lookups()
    nested = set(re.findall(r"(?m)^ {5,}(\w+) = ", forward.text))  # in an `if` or a `for`, which may not run
    for node, values in _with_pending_reads(graph):
        is_lookup = node.op in ("call_module", "get_attr") and node.name in editable
        if is_lookup and STANDS_FOR in node.meta:
            functions[name := f"_tl_for_{node.name}"] = node.meta[STANDS_FOR]
            lookups[node.name] = f"({editable[node.name]} if _tl_is_traced() else {name})"
        elif is_lookup and (text := _direct_lookup(module, str(node.target))):
            lookup, check = text, bare.get(str(node.target)) if node.op == "call_module" else None
            if leaves is not None and node.name in leaves.calls:
                # Only the first layer asks. Those with a shortcut may skip that, so they ask apart.
                answer = f"_tl_as_traced_{check or ''}"
                test = answer if check in asked else f"({answer} := _tl_leaves.are_as_traced())"
                # The text stands once, since compiling these takes longer than all the rest.
                watched = f"_tl_leaves.watched({node.name!r}, _tl_layer, {values})"
                lookup = f"(_tl_layer if (_tl_layer := {text}) is not None and {test} else {watched})"
                asked.update([check] * (node.name not in nested))
            lookups[node.name] = f"({text}.forward if _tl_{check.name} else {lookup})" if check else lookup
    for node in watches:
        watch, *inputs = node.all_input_nodes
        tests = ["_tl_is_unobserved()", *(f"{each.name}.__class__ is _tl_Tensor" for each in inputs)]
        tests += [f"{watch.name}.surely()", *([_HAS_THE_MODELS_LAYERS] if node in bare.values() else [])]
        prefixes[node.name] = f"_tl_{node.name} = {' and '.join(tests)} or "
    for target, write in CALL_SHORTCUTS.items():
        if calls := graph.find_nodes(op="call_function", target=target):
            editable_calls = forward.calls()
            prefixes.update(write([node for node in calls if node.name in editable_calls], functions))
    if lookups or functions:
        names = {"_tl_is_unobserved": _is_unobserved, "_tl_Tensor": Tensor, "_tl_leaves": leaves}
        forward.edit(lookups, prefixes, _tl_is_traced=_is_traced, **names, **functions)


def _with_pending_reads(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Each node, and the text of a dict with the results of `current_values` that later nodes will use."""
    pending: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        for read in pending.keys() & node.all_input_nodes:
            pending[read].remove(node)
            if not pending[read]:
                del pending[read]
        yield node, "{" + ", ".join(f"{read.name!r}: {read.name}" for read in pending) + "}"
        if node.target is current_values and node.users:
            pending[node] = set(node.users)


def _direct_lookup(owner: object, path: str) -> str | None:
    text = "self"
    for name in path.split("."):
        children = vars(owner)[MODULES] if isinstance(owner, nn.Module) else {}
        if name not in children and not name.isidentifier():
            return None
        if name in children and isinstance(children, Overlay):  # whose own lookup raises and catches
            text = f"(_tl_maps := {text}.{MODULES}.maps)[0 if {name!r} in _tl_maps[0] else 1][{name!r}]"
        else:
            text += f".{MODULES}[{name!r}]" if name in children else f".{name}"
        owner = children.get(name)
    return text


def _opening_watches(graph: Graph, owner: nn.Module) -> Iterator[tuple[Node, Watch]]:
    """The checks of the module's own state that come before its first layer."""
    for node in itertools.takewhile(lambda node: node.op != "call_module", graph.nodes):
        if node.target is unchanged and len(node.all_input_nodes) > 1:
            watch = vars(owner).get(str(node.all_input_nodes[0].target))
            if isinstance(watch, Watch) and watch.state is vars(owner).get("_tied_state"):
                yield node, watch


def _bare_layers(watch: Watch) -> set[str]:
    """The paths of the layers of which the watch knows that calling one only runs its `forward`."""
    facts = [fact for fact in watch.cases[0] if fact.place.root == MODEL] if len(watch.cases) == 1 else []
    unhooked = {fact.place for fact in facts if fact.test == HOOKS and not fact.expected}
    layers = (fact for fact in facts if fact.test == CLASS and fact.place in unhooked)
    return {fact.place.path for fact in layers if fact.expected.__module__.startswith("torch.nn.")}
