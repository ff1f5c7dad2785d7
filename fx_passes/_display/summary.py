"""`summary`: a graph as a table."""

import collections
import itertools
import os
import textwrap
from typing import TextIO

from torch.fx import GraphModule, Node

from fx_passes._display.overview import survey
from fx_passes._graph.guards import Guard, list_guards
from fx_passes._passes.infer import Specs
from fx_passes._runtime.in_place import in_place

_HEADINGS = ("node", "operation", "shape", "status", "guard at")
_WIDEST_CELL, _MOST_LINES = 56, 12


def summary(traced: GraphModule, specs: "Specs | None" = None, *, file: TextIO | None = None) -> None:
    """Prints each node with its shape, and each guard as kept, proved or failing; then what `verify` finds.

    It needs no data and changes nothing. `specs` describes inputs that have no guard, as for `infer_shapes`.
    """
    guards = {guard.node: guard for guard in list_guards(traced)}
    found = survey(traced, specs)
    rows = [_HEADINGS]
    for node in traced.graph.nodes:
        status = found.status.get(node, "")
        if node in guards:
            rows.append((node.name, guard_text(guards[node]), "", status, place_text(guards[node])))
        else:
            rows.append((node.name, _call_text(node, traced), str(found.inferred[node]), status, ""))
    counts = collections.Counter(found.status[node] for node in guards)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("kept", "proved", "failing"))
    findings = [f"{finding.severity}: {finding}" for finding in found.findings]
    print(_table(rows), f"guards: {tally}", *findings, sep="\n\n", file=file)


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
    return str(getattr(node.target, "__name__", node.target))


def _call_text(node: Node, root: GraphModule) -> str:
    operation = operation_text(node, root)
    if node.op in ("placeholder", "get_attr"):
        return operation
    if node.target is getattr:
        return f"{node.args[0]}{operation}"
    args = node.args[2:] if node.target is in_place else node.args
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return f"{operation}({', '.join(arguments)})"


def guard_text(guard: Guard) -> str:
    return f"{'assume' if guard.assumed else 'check'} {guard.description}"


def place_text(guard: Guard) -> str:
    return f"{os.path.basename(guard.file)}:{guard.line}" if guard.file else ""


def _table(rows: list[tuple[str, str, str, str, str]]) -> str:
    wrapped = [
        [textwrap.wrap(cell, _WIDEST_CELL, max_lines=_MOST_LINES) or [""] for cell in row] for row in rows
    ]
    lines = [line for row in wrapped for line in itertools.zip_longest(*row, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
