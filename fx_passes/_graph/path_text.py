"""Words for the path on which a node lies."""

import operator
import os

from torch.fx import Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import Control
from fx_passes._graph.nodes import expression_text
from fx_passes._graph.wiring import Wiring, watch_tested_by
from fx_passes._runtime.control_flow import holds, meets
from tensorlike._internal import Site


def control_text(control: Control, wiring: Wiring) -> str:
    """The condition of a branch, or the number of rounds of a loop, as Python would write it."""

    def origin(value: Argument) -> Argument:
        given = wiring.links.get(value, ()) if isinstance(value, Node) else ()
        # One side gives None for what only the other one computes.
        computed = [each for each in given if each is not None]
        is_carried = isinstance(value, Node) and value.op == "placeholder" and len(given) > 1
        return origin(computed[0]) if len(computed) == 1 and not is_carried else value

    test = origin(control.test)
    if isinstance(test, Node) and test.target in (bool, operator.truth):
        test = origin(test.args[0])
    if isinstance(test, Node) and test.target is holds:
        facts = [str(fact) for fact in watch_tested_by(test).cases[0] if fact.is_decision]
        return " and ".join(facts[:3]) or "the model is as it was traced"
    if isinstance(test, Node) and test.target is meets:
        value, spec = (*test.args, None)[:2]
        return f"{expression_text(value, resolve=origin)} is {spec or 'a tensor'}"
    return expression_text(test, resolve=origin)


def side_text(control: Control, side: bool, wiring: Wiring) -> str:
    """Such as `if x.shape[0] > 1`, or `in the loop at agent.py:12`."""
    if control.is_loop:
        return f"in {loop_text(control)}" if side else f"if {loop_text(control)} has no rounds"
    return f"{'if' if side else 'unless'} {control_text(control, wiring)}"


def loop_text(control: Control) -> str:
    site = Site.of_node(control.node)
    return f"the loop at {os.path.basename(site.file)}:{site.line}" if site else "the loop"


def path_of(node: Node, wiring: Wiring) -> tuple[str, ...]:
    """The sides and loops around a node, from the outside in."""
    parent = wiring.parents.get(node.graph)
    if parent is None:
        return ()
    return (*path_of(parent.node, wiring), side_text(parent, node.graph is parent.blocks[0].graph, wiring))
