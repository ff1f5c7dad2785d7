"""Everything that the passes can tell of a graph, and the words for it that a table and a picture share."""

import os
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._analysis.sizes.symbols import UNKNOWN_SIZE
from fx_passes._graph.blocks import Block, Control
from fx_passes._graph.guards import Guard, list_guards
from fx_passes._graph.nodes import target_name
from fx_passes._graph.path_text import control_text
from fx_passes._graph.wiring import Wiring
from fx_passes._passes.infer import Specs, analyses, inferences
from fx_passes._passes.prove import Proofs
from fx_passes._passes.verify import findings_in
from fx_passes._runtime.in_place import in_place
from fx_passes._sandbox.code.diagnostics import Diagnostic


class Overview(NamedTuple):
    root: GraphModule
    wiring: Wiring
    unlisted: set[Node]  # the reads of blocks, and the watches that `list_guards` leaves out
    guards: dict[Node, Guard]
    inferred: dict[Node, Inferred]
    status: dict[Node, str]  # "kept", "proved" or "failing"; an operation has one only if it fails
    findings: list[Diagnostic]
    excluded: set[Graph]  # the blocks that no call with such inputs enters

    def nodes(self, graph: Graph) -> list[Node]:
        return [node for node in graph.nodes if node not in self.unlisted]

    def heading(self, control: Control, block: Block) -> str:
        """The line that Python would have above a block."""
        if control.is_loop:
            count = self.inferred[control.test].value if isinstance(control.test, Node) else None
            count = control_text(control, self.wiring) if count is None or UNKNOWN_SIZE in count else count
            text = "loop" if control.test is None else f"for index in range({count})"
        else:
            text = f"if {control_text(control, self.wiring)}" if block is control.blocks[0] else "else"
        return text + " (never taken)" * (block.graph in self.excluded)


def overview(traced: GraphModule, specs: "Specs | None" = None) -> Overview:
    """Runs every analysis. `specs` guard nothing, so they show shapes and faults but prove no guard."""
    guards, found = {guard.node: guard for guard in list_guards(traced)}, analyses(traced, specs)
    findings, proved = findings_in(traced, found), Proofs(traced).proved()
    status = {node: "proved" if node in proved else "kept" for node in guards}
    status |= {each.node: "failing" for each in findings if each.node and each.effect == "error"}
    unlisted = found[0].guards.keys() - guards.keys()
    unlisted |= {n for guard in unlisted for n in guard.all_input_nodes if n.op == "get_attr"}
    wiring = found[0].wiring
    blocks = [block for control in wiring.controls.values() for block in control.blocks]
    unlisted |= {block.source for block in blocks}
    # The rank of a `*name` is a guess, which excludes nothing.
    excluded = {
        b.graph for b in blocks if not (found[0].visits[b.graph.output_node()] or found[0].checker.runs)
    }
    return Overview(traced, wiring, unlisted, guards, inferences(found[0]), status, findings, excluded)


def operation_text(node: Node, found: Overview) -> str:
    if node.op == "placeholder":
        return "input"
    if node.op == "call_module":
        return type(found.wiring.owner(node, found.root).get_submodule(str(node.target))).__name__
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
