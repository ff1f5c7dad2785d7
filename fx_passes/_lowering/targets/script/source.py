"""Edits the code that FX generates, which is what TorchScript compiles."""

import re
import sys
from collections.abc import Callable

from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode
from torch.fx.node import Argument, map_aggregate

from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.flow.markers import STATEMENTS, is_read
from fx_passes._lowering.regions import is_entry, is_exit, stretch_of_regions
from fx_passes._lowering.targets.number_types import NumberTypes
from fx_passes._lowering.torch_private import hide_from_dynamo
from fx_passes._runtime.targets import keep
from tensorlike._internal import stored_in

_ENTER: re.Pattern[str] = re.compile(r"\w+ = (\w+)\.__enter__\(\)")
_EXIT: re.Pattern[str] = re.compile(r"\w+ = \w+\.__exit__\(")
_MARKER: re.Pattern[str] = re.compile(r"(?m)^(\w+) = fx_passes__lowering_markers_(\w+)\((.*)\)")
# TorchScript misreads the ends of a `slice()` that may run backwards.
_SLICE: re.Pattern[str] = re.compile(r"^(\w+ = \w+)\[slice\((-?\w+), (-?\w+), (-\d+|[a-z]\w*)\)\]")
_RELEASE: re.Pattern[str] = re.compile(r"(?m);  (\w+ = )+None$")
# The code for each marker, and how the indentation changes before it and after it.
_STATEMENTS: dict[str, tuple[str, int, int]] = {
    "variable": ("pass", 0, 0),
    "assign": ("{first} = {second}", 0, 0),
    "when": ("if {first}:", 0, 1),
    "otherwise": ("else:", -1, 1),
    "repeat": ("for {result} in range({count}):", 0, 1),
    "end": ("pass", 0, -1),
    "leave_unless": ("if not {first}: break", 0, 0),
    "unreachable": ("raise AssertionError()", 0, 0),
    "is_absent": ("{result} = {first} is None", 0, 0),
    "or_default": ("{result} = {second} if {first} is None else {first}", 0, 0),
}
# TorchScript takes this for a type comment even inside a string, which is the only place for it here.
_TYPE_COMMENT: re.Pattern[str] = re.compile(r"#(?=\s*type)")


def require_nested_regions(graph: Graph) -> None:
    opened = []
    for node in graph.nodes:
        if is_entry(node):
            opened.append(node)
        elif is_exit(node) and not (opened and opened.pop().args[0] is node.args[0]):
            raise NotLowerableError("TorchScript needs regions that nest; use `with`", node)
    if opened:
        raise NotLowerableError("TorchScript needs this region to end; use `with`", opened[-1])


def keep_regions_apart(emit: Emitter, types: NumberTypes) -> None:
    """TorchScript merges equal operations across a `no_grad`. A list hides that their inputs are equal."""
    depth, renamed = 0, dict[Node, Node]()
    for node in list(emit.graph.nodes):
        depth += is_entry(node) - is_exit(node)
        if depth == 0 or node.target in STATEMENTS:
            renamed.clear()
        elif not (is_entry(node) or is_exit(node) or node.target is keep or is_read(node)):
            for source in node.all_input_nodes:
                if source not in renamed and not types.of(source):
                    with emit.graph.inserting_before(node):
                        renamed[source] = emit.call(list, [source]).pop().node
                node.replace_input_with(source, renamed.get(source, source))
            if node.op != "get_attr":
                renamed[node] = node


@stored_in("fx_passes._lowering.script_source")
class _Default(str):
    """A parameter's default text, which escapes itself, since its line is out of `_edited`'s reach."""

    def __repr__(self) -> str:
        return _TYPE_COMMENT.sub(r"\\x23", super().__repr__())


def keep_text_loadable(emit: Emitter) -> None:
    """TorchScript saves a carriage return in a way that it cannot read, so the program computes each one."""

    def joined(value: Argument) -> Argument:
        if not (isinstance(value, str) and "\r" in value):
            return value
        return emit.call(with_returns, value.split("\r")).node

    for node in list(emit.graph.nodes):
        if node.op != "placeholder":
            with emit.graph.inserting_before(node):
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), joined)
        elif node.args and isinstance(default := node.args[0], str):
            if "\r" in default:
                raise NotLowerableError("TorchScript cannot save a default with a carriage return", node)
            node.args = (_Default(default),)


@stored_in("fx_passes._lowering.scriptable")
def with_returns(parts: list[str]) -> str:
    return chr(13 + 0 * len(parts)).join(parts)  # a constant would be folded


def recompile(module: GraphModule, generate: Callable[[], PythonCode]) -> PythonCode:
    module.graph.on_generate_code(lambda _: _edited)
    code = generate()
    if stretch_of_regions(module.graph):
        hide_from_dynamo(type(module).forward)
    return code


def _edited(pieces: list[str]) -> list[str]:
    """Markers become statements, and regions `with` blocks, which TorchScript closes on an error too."""
    lines, depth, text = [], 0, "".join(pieces)
    # FX lets go of a value after its last use, which a later round or the other side would then lack.
    for line in (_RELEASE.sub("", text) if _MARKER.search(text) else text).split("\n"):
        indent = "    " * depth
        line = _TYPE_COMMENT.sub(r"\\x23", line)
        line = _SLICE.sub(lambda at: f"{at[1]}[{':'.join(at.groups()[1:]).replace('None', '')}]", line)
        if marker := _MARKER.match(line):
            form, before, after = _STATEMENTS[marker[2]]
            first, _, second = marker[3].partition(", ")
            parts = {"result": marker[1], "first": first, "second": second}
            parts["count"] = str(sys.maxsize) if first == "None" else first
            depth += before
            lines += ["    " * depth + each for each in form.format(**parts).split("\n")]
            depth += after
        elif entry := _ENTER.match(line):
            lines.append(f"{indent}with {entry[1]}:")
            depth += 1
        elif _EXIT.match(line):
            lines.append(indent + "pass")
            depth -= 1
        else:
            lines.append(indent + line)
    return ["\n".join(lines)]
