"""`draw`: a graph as a picture, through Graphviz."""

import dataclasses
import os
import shutil
import subprocess
import textwrap
from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule, Node

from fx_passes._display.overview import Overview, guard_text, operation_text, overview, place_text
from fx_passes._passes.infer import Specs
from fx_passes._runtime.targets import keep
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
    statements = _statements(traced, overview(traced, specs))
    source = "\n".join([f"digraph {_quoted(type(traced).__name__)} {{", _DEFAULTS, *statements, "}\n"])
    if path is not None:
        data: bytes = source.encode() if suffix in _SOURCES else _rendered(source, suffix)
        write_atomically(path, lambda file: file.write(data))
    return Drawing(source)


def _statements(traced: GraphModule, found: Overview) -> Iterator[str]:
    problems = {finding.node: finding for finding in reversed(found.findings)}
    guards, hidden = found.guards, _scaffolding(found)
    shown_for: dict[Node, list[Node]] = {}  # the drawn nodes that stand for a value
    for node in found.nodes:
        inputs = [source for source in node.all_input_nodes if node not in guards or source not in guards]
        sources = list(dict.fromkeys(shown for source in inputs for shown in shown_for.get(source, ())))
        shown_for[node] = sources if node in hidden else [node]
        if node in hidden:
            continue
        status = found.status.get(node) or ("warning" if node in problems else "")
        if node in guards:
            heading = " \N{MIDDLE DOT} ".join(filter(None, [status, place_text(guards[node])]))
            look, lines = {"shape": "note", "style": "filled"}, [heading, guard_text(guards[node])]
        else:
            look, lines = {}, [_title(node, traced), status]
        if node in problems:
            lines.append(problems[node].problem.partition("\n")[0])
        if node.op in ("placeholder", "output"):
            look["shape"] = "ellipse"
        yield _statement(_quoted(node.name), label=_label(lines), **{**look, **_LOOKS.get(status, {})})
        for source in sources:
            edge = f"{_quoted(source.name)} -> {_quoted(node.name)}"
            if node in guards:
                yield _statement(edge, style="dashed", arrowhead="none", color=_LOOKS[status]["color"])
            else:
                yield _statement(edge, label=" " + _label([str(found.inferred[source])]), weight="8")


def _scaffolding(found: Overview) -> set[Node]:
    """The sizes, flags and comparisons that only guards use, which the guards' own text shows."""
    hidden: set[Node] = set()
    for node in reversed(found.nodes):
        inferred = found.inferred[node]
        is_tensor = inferred.shape is not None or inferred.dtype is not None
        may_go = not (is_tensor or node in found.status or node.op in ("placeholder", "call_module"))
        serves_guards = node.users and all(user in found.guards or user in hidden for user in node.users)
        has_effect = any(user.target is keep for user in node.users)
        if node.target is keep or (may_go and serves_guards and not has_effect):
            hidden.add(node)
    return hidden


def _title(node: Node, root: GraphModule) -> str:
    operation = str(node.target) if node.op == "placeholder" else operation_text(node, root)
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
