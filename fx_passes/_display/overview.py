"""Everything that the passes can tell of a graph, and the words for it that a table and a picture share."""

import os
from typing import NamedTuple

from torch.fx import GraphModule, Node

from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._graph.guards import Guard, list_guards
from fx_passes._graph.nodes import target_name
from fx_passes._passes.infer import Specs, analyses, inferences
from fx_passes._passes.prove import Proofs
from fx_passes._passes.verify import findings_in
from fx_passes._runtime.in_place import in_place
from fx_passes._sandbox.code.diagnostics import Diagnostic


class Overview(NamedTuple):
    nodes: list[Node]  # all but the watches that `list_guards` leaves out
    guards: dict[Node, Guard]
    inferred: dict[Node, Inferred]
    status: dict[Node, str]  # "kept", "proved" or "failing"; an operation has one only if it fails
    findings: list[Diagnostic]


def overview(traced: GraphModule, specs: "Specs | None" = None) -> Overview:
    """Runs every analysis. `specs` guard nothing, so they show shapes and faults but prove no guard."""
    guards, found = {guard.node: guard for guard in list_guards(traced)}, analyses(traced, specs)
    findings, proved = findings_in(traced, found), Proofs(traced).proved()
    status = {node: "proved" if node in proved else "kept" for node in guards}
    status |= {each.node: "failing" for each in findings if each.node and each.effect == "error"}
    unlisted = found[0].guards.keys() - guards.keys()
    unlisted |= {n for guard in unlisted for n in guard.all_input_nodes if n.op == "get_attr"}
    nodes = [node for node in traced.graph.nodes if node not in unlisted]
    return Overview(nodes, guards, inferences(found[0]), status, findings)


def operation_text(node: Node, root: GraphModule) -> str:
    if node.op == "placeholder":
        return "input"
    if node.op == "call_module":
        return type(root.get_submodule(str(node.target))).__name__
    if node.op == "get_attr":
        return f"self.{node.target}"
    if node.target is getattr:
        return f".{node.args[1]}"
    if node.target is in_place:
        return f"{str(node.args[0]).partition('.')[2].rstrip('_')}_"
    return target_name(node)


def guard_text(guard: Guard) -> str:
    return f"{'assume' if guard.assumed else 'check'} {guard.description}"


def place_text(guard: Guard) -> str:
    return f"{os.path.basename(guard.file)}:{guard.line}" if guard.file else ""
