"""The node targets for branches and loops. Saved modules name them, and hold their arguments.

The graph of a side or of a loop's body is a *block*: a traced module of its own, which has the model's state
and which the graph around it reads as an attribute. A block takes all that it uses as arguments, and
returns a tuple.
"""

import itertools

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule, Node

from fx_passes._live.watch import Watch, quicken_for_dynamo
from tensorlike import GuardError
from tensorlike._internal import NodeTarget, _nodes, recorded, stored_in


@stored_in("fx_passes._runtime")
@NodeTarget(has_effect=True)
def branch(
    condition: object, if_true: GraphModule, if_false: GraphModule, operands: tuple[object, ...]
) -> object:
    """Runs one of two blocks on the operands."""
    return (if_true if condition else if_false).forward(*operands)


@stored_in("fx_passes._runtime")
@NodeTarget(has_effect=True)
def loop(
    count: int | None, body: GraphModule, carried: tuple[object, ...], operands: tuple[object, ...]
) -> object:
    """Runs `body(index, *carried, *operands)`, which gives whether to go on and the next `carried`.

    Without a count, only the body ends the loop. The result is the last `carried`.
    """
    run = body.forward
    for index in itertools.count() if count is None else range(count):
        results = run(index, *carried, *operands)
        carried = results[1:]
        if not results[0]:
            break
    return carried


@stored_in("fx_passes._runtime")
@NodeTarget(only_reads=True)
def meets(value: object, spec: str | None = None) -> bool:
    """Whether a value is a tensor, and one that meets the text of a Spec about metadata."""
    if call := recorded(meets, (value, spec)):
        return call.result
    if not isinstance(value, Tensor) or spec is None:
        return isinstance(value, Tensor)
    try:
        _nodes.match((value,), ((spec, ""),), assumed=True)
    except GuardError:
        return False
    return True


@stored_in("fx_passes._runtime")
@NodeTarget(only_reads=True, inlined=True)
def holds(watch: Watch) -> bool:
    """Whether the model's Python state is as the watch expects."""
    if is_dynamo_compiling():
        quicken_for_dynamo(watch.key)
    elif call := recorded(holds, (watch,)):
        return call.result
    return bool(watch.surely()) or watch.broken() is None


def block_names(node: Node) -> list[str]:
    """The attributes that hold the blocks of a branch or a loop; none for another node."""
    sources = node.args[1:3] if node.target is branch else node.args[1:2] if node.target is loop else ()
    return [str(source.target) for source in sources if isinstance(source, Node)]


def own_blocks(module: GraphModule) -> list[tuple[str, GraphModule]]:
    """The blocks of the module's current graph, without those inside them."""
    return [(name, getattr(module, name)) for node in module.graph.nodes for name in block_names(node)]
