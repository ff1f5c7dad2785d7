"""`reuse_storage`: lets operations write into memory that nothing will read again."""

from torch import nn
from torch.fx import GraphModule, Node

from fx_passes._graph.aliases import Aliases
from fx_passes._graph.blocks import all_nodes, controls_in
from fx_passes._graph.nodes import first_after_inputs
from fx_passes._graph.rewrite import rewritten
from fx_passes._live.facts import NUMBER, Fact
from fx_passes._live.module import FollowingModule
from fx_passes._live.state import Tie
from fx_passes._passes.layers import expire_with, layer_facts
from fx_passes._runtime.in_place import FORMS, in_place, no_gradients, normalize_in_place
from fx_passes._runtime.report import ReuseReport

# Below so many elements, the checks before a write take longer than an allocation.
_LEAST: int = 2**15


def reuse_storage(traced: GraphModule) -> GraphModule:
    """A module for inference, with the same results bit for bit, that computes into dead operands' memory.

    Inputs, parameters, buffers, outputs and whatever unknown code has seen are never overwritten. Each call
    checks that an operand has the result's shape, dtype and strides, and allocates if none has. Calling the
    module where gradients are needed raises `GuardError`. Run this pass last. `meta["reuse_storage"]` says
    what changed.

    >>> reusing = fx_passes.reuse_storage(torch.fx.symbolic_trace(lambda x: torch.relu(torch.exp(x) + 1)))
    >>> print(reusing.meta["reuse_storage"])
    add overwrites exp
    relu overwrites add
    """
    return rewritten(traced, _edit)


def _edit(module: FollowingModule) -> None:
    aliases = Aliases(module)
    layers = [node for node in aliases.operations if node.op == "call_module"]
    relied_on = [fact for node in layers for fact in layer_facts(module, node, with_shapes=False)]
    relied_on += [Fact(place, NUMBER, None) for place in aliases.numbers.values()]
    changes: dict[str, tuple[str, ...]] = {}
    for node, call in aliases.operations.items():
        first = call.args[0] if len(call.args) == 1 else None
        if type(call.layer) is nn.BatchNorm2d and isinstance(first, Node) and aliases.dies_at(first, node):
            with node.graph.inserting_before(node):
                layer = node.graph.create_node("get_attr", node.target)
            node.op, node.target, node.args = "call_function", normalize_in_place, (layer, first, _LEAST)
            changes[aliases.wiring.name_of(node)] = (first.name,)
        if call.writes or (form := call.form) is None:
            continue
        dead = {
            position: operand.name
            for position, operand in enumerate(call.args[: FORMS[form].operands])
            if isinstance(operand, Node) and _is_free(operand, node, aliases)
        }
        if dead:
            node.op, node.target = "call_function", in_place
            node.args = (form, tuple(dead), *call.args)
            node.kwargs = {key: value for key, value in call.kwargs.items() if key not in ("inplace", "out")}
            node.update_kwarg("least", _LEAST)
            changes[aliases.wiring.name_of(node)] = tuple(dict.fromkeys(dead.values()))
    _refuse_gradients(module)
    expire_with(module, relied_on if changes else (), "the reuse of storage", assumed=True)
    module.meta["reuse_storage"] = ReuseReport(changes)


def _is_free(operand: Node, node: Node, aliases: Aliases) -> bool:
    """Whether it is dead, and no other operand is a view of it: elements are written as others are read."""
    others = [other for other in node.all_input_nodes if other is not operand]
    return aliases.dies_at(operand, node) and not any(aliases.may_alias(operand, other) for other in others)


def _refuse_gradients(module: GraphModule) -> None:
    graph = module.graph
    if graph.find_nodes(op="call_function", target=no_gradients):
        return
    inputs = [(str(node.target).lstrip("*"), node) for node in graph.find_nodes(op="placeholder")]
    blocks = {block.source for control in controls_in(graph) for block in control.blocks}
    reads = [
        node for node in all_nodes(graph) if node.op in ("get_attr", "call_module") and node not in blocks
    ]
    state = [str(node.target).partition(".")[0] for node in reads]
    state = [name for name in state if hasattr(module, name) and not isinstance(getattr(module, name), Tie)]
    with graph.inserting_before(first_after_inputs(graph)):
        # Whole submodules, which are only walked when autograd is on, rather than a node for each parameter.
        owners = [(name, graph.create_node("get_attr", name)) for name in dict.fromkeys(state)]
        graph.call_function(no_gradients, (tuple(inputs + owners), ()), {"assumed": True})
