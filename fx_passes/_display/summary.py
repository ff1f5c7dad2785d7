"""`summary`: a graph as a table."""

import collections
import itertools
import textwrap
from collections.abc import Iterator
from typing import TextIO, TypeAlias

from torch.fx import Graph, GraphModule, Node

from fx_passes._display.overview import Overview, guard_text, operation_text, overview, place_text
from fx_passes._passes.infer import Specs
from fx_passes._runtime.in_place import in_place

_Row: TypeAlias = tuple[str, str, str, str, str]

_HEADINGS = ("node", "operation", "shape", "status", "guard at")
_WIDEST_CELL, _MOST_LINES = 56, 12


def summary(traced: GraphModule, specs: "Specs | None" = None, *, file: TextIO | None = None) -> None:
    """Prints each node with its shape, and each guard as kept, proved or failing; then what `verify` finds.

    It needs no data and changes nothing. `specs` describes inputs that have no guard, as for `infer_shapes`.

    >>> fx_passes.summary(torch.fx.symbolic_trace(lambda x: x.t()), ["f32[n 4]"])
    node    operation  shape      status  guard at
    ------  ---------  ---------  ------  --------
    x       input      f32[n, 4]
    t       t(x)       f32[4, n]
    ...
    """
    found = overview(traced, specs)
    rows = [_HEADINGS, *_rows(traced.graph, found, "")]
    counts = collections.Counter(found.status[node] for node in found.guards)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("kept", "proved", "failing"))
    findings = [f"{finding.effect}: {finding}" for finding in found.findings]
    missing = [
        f"not traced: the other side of the test at {place}\n  {why}"
        for place, why in traced.meta.get("unexplored", {}).items()
    ]
    print(_table(rows), f"guards: {tally}", *findings, *missing, sep="\n\n", file=file)


def _rows(graph: Graph, found: Overview, indent: str) -> Iterator[_Row]:
    """A block is indented below a heading, and above the branch or loop that has its results."""
    for node in found.nodes(graph):
        name, status, inferred = indent + node.name, found.status.get(node, ""), str(found.inferred[node])
        if (control := found.wiring.controls.get(node)) is not None:
            for block in control.blocks:
                yield f"{indent}{block.source.target}:", found.heading(control, block), "", "", ""
                yield from _rows(block.graph, found, indent + "  ")
            yield name, "results", inferred, status, ""
        elif (guard := found.guards.get(node)) is not None:
            yield name, guard_text(guard), "", status, place_text(guard)
        elif node.op == "placeholder" and graph in found.wiring.parents:
            given = " then ".join(map(repr, found.wiring.links.get(node, ())))
            if node.users and given != node.name:
                yield name, given or "the round, from 0", inferred, status, ""
        else:
            yield name, _call_text(node, found), inferred, status, ""


def _call_text(node: Node, found: Overview) -> str:
    operation = operation_text(node, found)
    if node.op in ("placeholder", "get_attr"):
        return operation
    if node.target is getattr:
        return f"{node.args[0]}{operation}"
    args, kwargs = node.args, dict(node.kwargs)
    if node.target is in_place:
        args, _ = args[2:], kwargs.pop("least", None)
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{operation}({', '.join(arguments)})"


def _table(rows: list[_Row]) -> str:
    wrap = textwrap.TextWrapper(_WIDEST_CELL, max_lines=_MOST_LINES).wrap
    wrapped = [[wrap(cell) or [""] for cell in row] for row in rows]
    lines = [line for row in wrapped for line in itertools.zip_longest(*row, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
