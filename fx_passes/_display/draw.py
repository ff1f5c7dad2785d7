"""`draw`: a graph as a picture, through Graphviz."""

import dataclasses
import os
import shutil
import subprocess
import textwrap
from collections.abc import Iterator
from pathlib import Path

from torch.fx import Graph, GraphModule, Node

from fx_passes._display.overview import Overview, guard_text, operation_text, overview, place_text
from fx_passes._graph.blocks import Control, nodes_in
from fx_passes._passes.infer import Specs
from fx_passes._runtime.targets import keep
from fx_passes._sandbox.code.diagnostics import Diagnostic
from tensorlike import SpecError
from tensorlike._internal import write_atomically

_PICTURES = (".svg", ".png", ".pdf")
_SOURCES = (".dot", ".gv")
# Each status is also spelt out, so nothing rests on colour alone.
_LOOKS: dict[str, dict[str, str]] = {
    "kept": {"color": "#1f5fa8", "fillcolor": "#dcebfa"},
    "proved": {"color": "#2e7d32", "fillcolor": "#e6f4e6", "style": "filled,dashed"},
    "failing": {"color": "#c62828", "fillcolor": "#fde3e1", "penwidth": "2"},
    "warning": {"color": "#b26a00", "fillcolor": "#fff3d6", "penwidth": "2"},
}
_DEFAULTS = """\
  graph [bgcolor=white, pad=0.2, ranksep=0.25, nodesep=0.3]
  node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", height=0.3]
  node [color="#777777", fillcolor="#f4f4f4"]
  edge [fontname="Helvetica", fontsize=10, color="#555555", arrowsize=0.7]"""
_FRAME = {"style": "rounded", "color": "#777777", "fontname": "Helvetica", "fontsize": "11", "labeljust": "l"}
_LINE_LENGTH, _MOST_LINES = 44, 6


@dataclasses.dataclass(frozen=True)
class Drawing:
    """The picture that `draw` returns, which shows itself in a notebook. `source` is its DOT text.

    >>> drawing = fx_passes.draw(torch.fx.symbolic_trace(lambda x: x.t()), "model.dot", ["f32[n 4]"])
    >>> '"t" -> "output" [label=" f32[4, n]"' in drawing.source
    True
    """

    source: str = dataclasses.field(repr=False)

    def _repr_svg_(self) -> str:
        return _rendered(self.source, ".svg").decode()


def draw(
    traced: GraphModule, path: str | os.PathLike[str] | None = None, specs: "Specs | None" = None
) -> Drawing:
    """Draws the graph with shapes on its edges, and its guards marked as kept, proved or failing.

    `path` ends in .svg, .png or .pdf, which need Graphviz's `dot`, or in .dot or .gv for the source. The
    result shows itself in a notebook. `specs` describes inputs that have no guard, as for `infer_shapes`.

    >>> from pathlib import Path
    >>> drawing = fx_passes.draw(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())), "model.dot")
    >>> print(Path("model.dot").read_text())
    digraph "Sequential" {
    ...
    """
    if not isinstance(path, (str, os.PathLike, type(None))):
        raise SpecError(f"path must name a file, got {type(path).__name__}; give input shapes as specs=")
    suffix = ".svg" if path is None else Path(path).suffix.lower()
    if suffix not in _PICTURES + _SOURCES:
        raise SpecError(f"cannot draw to {str(path)!r}: it must end in {', '.join(_PICTURES + _SOURCES)}")
    if suffix in _PICTURES:
        _dot_program()
    statements = _Picture(overview(traced, specs)).statements(traced.graph)
    source = "\n".join([f"digraph {_quoted(type(traced).__name__)} {{", _DEFAULTS, *statements, "}\n"])
    if path is not None:
        data: bytes = source.encode() if suffix in _SOURCES else _rendered(source, suffix)
        write_atomically(path, lambda file: file.write(data))
    return Drawing(source)


class _Picture:
    """Writes the statements. A block is a frame, whose nodes have edges straight from its operands."""

    def __init__(self, found: Overview) -> None:
        self._found = found
        self._problems: dict[Node | None, Diagnostic] = {each.node: each for each in reversed(found.findings)}
        self._hidden: set[Node] = _scaffolding(found)
        self._shown_for: dict[Node, list[Node]] = {}  # the drawn nodes that stand for a value
        # An edge inside a frame would pull both of its ends in.
        self._edges_of_blocks: list[str] = []

    def statements(self, graph: Graph) -> Iterator[str]:
        found = self._found
        for node in found.nodes(graph):
            control, given = found.wiring.controls.get(node), found.wiring.links.get(node, ())
            is_operand = len(given) == 1
            if control is not None:
                yield from self._frames(control)
            inputs = self._inputs(node)
            is_idle = node.op == "placeholder" and graph in found.wiring.parents and not node.users
            if node in self._hidden or is_operand or is_idle or self._is_spent(node):
                self._shown_for[node] = self._shown(inputs)
                continue
            self._shown_for[node] = [node]
            yield self._node(node)
            edges = [self._edge(source, node) for source in self._shown(inputs)]
            if graph in found.wiring.parents:
                self._edges_of_blocks += edges
            else:
                yield from edges
        if graph not in found.wiring.parents:
            yield from self._edges_of_blocks

    def _is_spent(self, node: Node) -> bool:
        """Whether it is a block's output or a branch or loop itself, for which the results stand."""
        wiring = self._found.wiring
        if node in wiring.controls:
            return len(wiring.controls[node].picks) == len(node.users)
        return node.op == "output" and node.graph in wiring.parents

    def _inputs(self, node: Node) -> list[Node]:
        wiring, guards = self._found.wiring, self._found.guards
        if node in wiring.links:
            controls = [wiring.controls[each] for each in node.all_input_nodes]
            return nodes_in(wiring.links[node]) or nodes_in([control.test for control in controls])
        if node in wiring.controls:
            return nodes_in([block.results for block in wiring.controls[node].blocks])
        inputs = [source for source in node.all_input_nodes if node not in guards or source not in guards]
        lists = wiring.origins(source for source in inputs if source in wiring.lists)
        return inputs + [
            each for origin in lists for each in wiring.sources(origin) if each in wiring.appends
        ]

    def _shown(self, nodes: list[Node]) -> list[Node]:
        return list(dict.fromkeys(shown for node in nodes for shown in self._shown_for.get(node, ())))

    def _frames(self, control: Control) -> Iterator[str]:
        for block in control.blocks:
            name, heading = str(block.source.target), _label([self._found.heading(control, block)])
            yield f"  subgraph {_quoted(f'cluster {name}')} {{"
            yield _statement("graph", label=heading, **_FRAME)
            yield _statement(_quoted(name), label="", shape="point", width="0.1", height="0.1")
            yield from self.statements(block.graph)
            yield "  }"
            for source in self._shown(nodes_in(control.test)):
                self._edges_of_blocks.append(
                    _statement(f"{self._name(source)} -> {_quoted(name)}", style="dotted")
                )
        body = control.blocks[0]
        for node, result in zip(body.inputs[1:], body.results[1 : 1 + len(control.carried)], strict=False):
            for source in self._shown(nodes_in(result)) if node.users else ():
                edge = f"{self._name(source)} -> {self._name(node)}"
                self._edges_of_blocks.append(_statement(edge, label=" next round", constraint="false"))

    def _name(self, node: Node) -> str:
        return _quoted(self._found.wiring.name_of(node))

    def _node(self, node: Node) -> str:
        found = self._found
        status = found.status.get(node) or ("warning" if node in self._problems else "")
        if (guard := found.guards.get(node)) is not None:
            heading = " \N{MIDDLE DOT} ".join(filter(None, [status, place_text(guard)]))
            look, lines = {"shape": "note", "style": "filled"}, [heading, guard_text(guard)]
        else:
            is_result = node in found.wiring.links and node.op != "placeholder"
            look, lines = {}, ["result" if is_result else _title(node, found), status]
        if node in self._problems:
            lines.append(self._problems[node].problem.partition("\n")[0])
        if node.op in ("placeholder", "output") or node in found.wiring.links:
            look["shape"] = "ellipse"
        return _statement(self._name(node), label=_label(lines), **{**look, **_LOOKS.get(status, {})})

    def _edge(self, source: Node, node: Node) -> str:
        edge, found = f"{self._name(source)} -> {self._name(node)}", self._found
        if node in found.guards:
            return _statement(
                edge, style="dashed", arrowhead="none", color=_LOOKS[found.status[node]]["color"]
            )
        shape = "" if source in found.wiring.appends else str(found.inferred[source])
        return _statement(edge, label=" " + _label([shape]), weight="8")


def _scaffolding(found: Overview) -> set[Node]:
    """The sizes, flags and comparisons that only guards use, which the guards' own text shows."""
    hidden: set[Node] = set()
    for node in reversed([node for node in found.wiring.order if node not in found.unlisted]):
        inferred = found.inferred[node]
        is_tensor = inferred.shape is not None or inferred.dtype is not None
        may_go = not (is_tensor or node in found.status or node.op in ("placeholder", "call_module"))
        serves_guards = node.users and all(user in found.guards or user in hidden for user in node.users)
        has_effect = any(user.target is keep for user in node.users)
        if node.target is keep or (may_go and serves_guards and not has_effect):
            hidden.add(node)
    return hidden


def _title(node: Node, found: Overview) -> str:
    operation = str(node.target) if node.op == "placeholder" else operation_text(node, found)
    return f"{node.target}: {operation}" if node.op == "call_module" else operation


def _label(paragraphs: list[str]) -> str:
    wrapped = (textwrap.wrap(text, _LINE_LENGTH, max_lines=_MOST_LINES) for text in paragraphs)
    return "\n".join(line for lines in wrapped for line in lines)


def _statement(element: str, **attributes: str) -> str:
    return f"  {element} [{', '.join(f'{name}={_quoted(value)}' for name, value in attributes.items())}]"


def _quoted(text: str) -> str:
    """A DOT string. Graphviz reads backslashes and entities in one, and SVG holds no control characters."""
    text = "".join(part if part.isprintable() or part == "\n" else ascii(part)[1:-1] for part in text)
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}
    return '"' + text.translate(str.maketrans(escapes)) + '"'


def _dot_program() -> str:
    program = shutil.which("dot")
    if program is None:
        raise FileNotFoundError(
            "drawing needs Graphviz's `dot` program, which is not on PATH. Install Graphviz with your "
            "system's package manager, such as `apt install graphviz` or `brew install graphviz`, "
            "or draw to a .dot file"
        )
    return program


def _rendered(source: str, suffix: str) -> bytes:
    run = subprocess.run([_dot_program(), f"-T{suffix[1:]}"], input=source.encode(), capture_output=True)
    if run.returncode != 0:
        raise RuntimeError(f"Graphviz's dot failed: {run.stderr.decode(errors='replace').strip()}")
    return run.stdout
