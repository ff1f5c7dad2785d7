"""Makes a module's code survive `torch.save` and `to_folder`.

Loading a pickled `GraphModule` traces its code again with the stock tracer, which runs on the spot whatever
does not go through a Proxy: `x is None` would turn into False, and the guard would be gone. `to_folder`
imports nothing but torch. Both keep a call of a submodule as it is, so such functions become submodules,
and so does reading any attribute but a parameter.
"""

import functools
import numbers
import operator
import re
from collections.abc import Callable

import torch
from torch import nn
from torch.fx import GraphModule, Node, Proxy
from torch.fx.graph import magic_methods
from torch.fx.node import map_arg

from fx_passes._live.code import STANDS_FOR
from fx_passes._live.state_nodes import ATTRIBUTE_PATH
from fx_passes._lowering.flow.markers import MARKERS
from fx_passes._lowering.regions import enclose_regions, stretch_of_regions
from fx_passes._lowering.state import ONLY_STORES
from fx_passes._torch_private.execution import ASSERT
from fx_passes._torch_private.graphs import qualified_name, spare_from_elimination
from fx_passes._torch_private.modules import BUFFERS, UNSAVED_BUFFERS

_HOLDER = "lowered"


def close_regions(module: GraphModule) -> None:
    """Moves the regions into a submodule, which runs inside a real `with`."""
    if stretch := stretch_of_regions(module.graph):
        _store_after(stretch)
        stretch = stretch_of_regions(module.graph)
        body = enclose_regions(module, stretch, unused_name(module, f"{_HOLDER}_regions"))
        call_submodules(body)
        body.recompile()


def _store_after(stretch: list[Node]) -> None:
    """A saved module drops its stores, and would not find them in a submodule."""
    after, moved = stretch[-1].next, set[Node]()
    for node in stretch:
        if ONLY_STORES in node.meta or not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            after.prepend(node)


def unused_name(module: nn.Module, name: str) -> str:
    while hasattr(module, name):
        name += "_"
    return name


def make_reloadable(module: GraphModule, moves_state: bool = True) -> None:
    """Only a module whose state is its own can move that."""
    close_regions(module)
    call_submodules(module, moves_state)


def call_submodules(module: GraphModule, moves_state: bool = True) -> None:
    """Turns each node that loading would run on the spot, and not record, into the call of a submodule."""
    graph = module.graph
    holder: nn.Module = nn.Module().train(module.training)
    path: str = unused_name(module, _HOLDER)
    module.add_submodule(path, holder)
    if moves_state:
        _move_loose_state(module, path)
    names: dict[object, str] = {}

    def as_submodule(function: Callable[..., object]) -> str:
        if function not in names:
            stem = re.sub(r"\W", "", getattr(function, "__name__", "call"))
            names[function] = f"{stem}{len(names)}"
            holder.add_module(names[function], _calling(function))
        return f"{path}.{names[function]}"

    for node in list(graph.nodes):
        node.type = None  # `to_folder` would not import it
        if node.op == "call_method" and node.target != "__call__" and _is_proxys_own(node.target):
            with graph.inserting_before(node):
                method = graph.call_module(as_submodule(getattr), (node.args[0], node.target))
            node.target, node.args = "__call__", (method, *node.args[1:])
        elif node.op == "call_function" and node.target not in MARKERS and not _is_traced_again(node):
            node.meta.update({} if moves_state else {STANDS_FOR: node.target})
            node.op, node.target = "call_module", as_submodule(node.target)
        elif node.op == "get_attr":
            node.meta[ATTRIBUTE_PATH] = node.target
            owner, _, name = str(node.target).rpartition(".")
            if owner and not isinstance(getattr(module.get_submodule(owner), name), nn.Parameter):
                with graph.inserting_before(node):
                    node.args = (graph.create_node("get_attr", owner), name)
                node.op, node.target = "call_module", as_submodule(getattr)
            elif not owner and name in vars(module)[BUFFERS]:
                with graph.inserting_before(node):
                    node.args = ((graph.get_attr(name),),)
                node.op, node.target = "call_module", as_submodule(operator.itemgetter(0))
    if not names:
        module.delete_submodule(path)


def _move_loose_state(module: GraphModule, path: str) -> None:
    """Of the root's own attributes, `to_folder` saves only submodules and what is in the `state_dict`."""
    holder = module.get_submodule(path)
    boxed: set[str] = set()
    unsaved = sorted(vars(module)[UNSAVED_BUFFERS])
    for name in unsaved:
        holder.register_buffer(name, getattr(module, name), persistent=False)
        delattr(module, name)
    for node in list(module.graph.find_nodes(op="get_attr")):
        name = str(node.target)
        is_setting = not name.startswith("_") and name != "training"
        if is_setting and isinstance(vars(module).get(name), (numbers.Number, torch.Tensor)):
            # Loading would freeze a read of it. A submodule rejects the assignment that would do nothing.
            box = nn.Module().train(module.training)
            vars(box)["value"] = vars(module).pop(name)
            module.add_module(name, box)
            boxed.add(name)
        if name in boxed:
            node.target = f"{name}.value"
            continue
        if name in vars(module):
            setattr(holder, name, vars(module)[name])
        if name in vars(module) or name in unsaved:
            node.target = f"{path}.{name}"


def _calling(function: Callable[..., object]) -> nn.Module:
    module = nn.Module()
    vars(module)["forward"] = function
    spare_from_elimination(module)
    return module


def _is_proxys_own(name: object) -> bool:
    return name in ("node", "tracer") or hasattr(Proxy, str(name))


def _is_traced_again(node: Node) -> bool:
    """Whether the code for this call gives the same node when it is run on Proxies."""
    first = node.args[0] if node.args else None
    name = getattr(node.target, "__name__", "")
    if node.target is getattr:  # a Proxy puts off reading an attribute until its first use
        is_plain = len(node.args) == 2 and not _is_proxys_own(node.args[1])
        return is_plain and isinstance(first, Node) and node.next in node.users
    if callable(node.target) and qualified_name(node.target).startswith("torch.ops."):
        return len(node.all_input_nodes) > 0
    if node.target in (operator.getitem, operator.mod):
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
