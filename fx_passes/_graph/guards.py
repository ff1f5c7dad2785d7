"""Reads the guards off a graph."""

import dataclasses
import functools
import inspect
import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.state_nodes import read_by, reads_number, watch_of
from fx_passes._runtime.premises import premises, premises_text
from tensorlike import Spec, SpecError
from tensorlike._internal import (
    GUARD_TARGETS,
    OWN_NAMES,
    Origin,
    Pattern,
    Rules,
    _nodes,
    location,
    names_in,
    parsed_spec,
    subpatterns,
)

KINDS = ("type", "metadata", "value", "storage")

_METADATA_READS: frozenset[str] = frozenset(
    [
        "shape",
        "size",
        "ndim",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "dtype",
        "device",
        "layout",
        "is_cuda",
        "is_cpu",
        "requires_grad",
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "stride",
        "element_size",
        "len",
    ]
)


@dataclasses.dataclass(frozen=True)
class Guard:
    """One guard node.

    `kind` is "type", "metadata", "value" or "storage". `assumed` tells an assumption, without which the graph
    is wrong, from a check. `values` holds what is guarded, usually nodes, and `specs` what each must meet,
    with None where no Spec says it. `module` is the qualified name of the submodule in which it was traced.
    """

    node: Node
    kind: str
    assumed: bool
    values: tuple[Any, ...]
    specs: tuple[Spec | None, ...]
    description: str
    file: str
    line: int
    function: str
    module: str

    def __str__(self) -> str:
        where = f" at {location(self.file, self.line, self.function)}" if self.file else ""
        return f"{'assumption' if self.assumed else 'check'} {self.description}{where}"


def list_guards(traced: GraphModule) -> list[Guard]:
    """The guards of a traced module, checks and assumptions alike, in the order in which they run."""
    return [guard for guard in guards_in(require_graph_module(traced).graph, True) if guard.description]


def require_graph_module(traced: object) -> GraphModule:
    if not isinstance(traced, GraphModule):
        raise SpecError(
            f"expected a GraphModule, got {type(traced).__name__}; "
            "trace it first, with torch.fx.symbolic_trace or fx_passes.trace"
        )
    return traced


def is_guard(node: Node) -> bool:
    return node.op == "call_function" and node.target in GUARD_TARGETS


def arguments_of(node: Node) -> dict[str, Any]:
    """A guard node's arguments by name, defaults included."""
    arguments = _signature(node.target).bind(*node.args, **node.kwargs)
    arguments.apply_defaults()
    return dict(arguments.arguments)


@functools.lru_cache(maxsize=64)
def _signature(target: Any) -> inspect.Signature:
    return inspect.signature(target)


def is_unconditional(node: Node) -> bool:
    """Whether a guard runs at every level, as assumptions and type guards do."""
    target: Any = node.target
    return bool(arguments_of(node)["assumed"]) or GUARD_TARGETS[target] == "type"


def names_mentioned(pattern: Pattern) -> set[str]:
    if not isinstance(pattern, str):
        return set() if pattern[0] == OWN_NAMES else set().union(*map(names_mentioned, subpatterns(pattern)))
    axes = (axis for shape in parsed_spec(pattern).shapes for axis in shape.axes())
    return {name for axis in axes for name in names_in(axis.value)}


def input_nodes(graph: Graph) -> set[Node]:
    """The inputs, and their fields and entries by name, such as `batch.state` or `observation["image"]`."""
    found = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        is_entry = node.target is operator.getitem and isinstance(node.args[1], str)
        is_field = node.target is getattr and not inspect.isdatadescriptor(
            getattr(torch.Tensor, str(node.args[1]), None)
        )
        if (is_entry or is_field) and node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def opening(graph: Graph) -> list[Node]:
    """The nodes before the first that computes anything: inputs, guards, and the reads that guards need."""
    reads = (
        input_nodes(graph)
        | metadata_nodes(graph)
        | set(graph.find_nodes(op="call_function", target=current_values))
    )
    return list(itertools.takewhile(lambda n: n in reads or n.op == "get_attr" or is_guard(n), graph.nodes))


def guards_in(graph: Graph, of_model: bool = False) -> list[Guard]:
    """Those on what the graph takes and computes. `of_model` adds those on the model's Python state."""
    metadata = metadata_nodes(graph)
    nodes = (node for node in graph.nodes if is_guard(node) and (of_model or node.target is not unchanged))
    return [_read(node, metadata) for node in nodes]


def metadata_nodes(graph: Graph) -> set[Node]:
    """The nodes that compute from shapes, dtypes and the like, never from a tensor's data."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
        package = str(getattr(node.target, "__module__", None)).partition(".")[0]
        is_torch_operator = package == torch.__name__ and "sym_" not in str(name)
        derived = node.all_input_nodes and all(source in found for source in node.all_input_nodes)
        if (
            name in _METADATA_READS
            or reads_number(node)
            or node.target is _nodes.bound
            or (derived and not is_torch_operator)
        ):
            found.add(node)
    return found


def _read(node: Node, metadata: set[Node]) -> Guard:
    target: Any = node.target
    arguments = arguments_of(node)
    kind = GUARD_TARGETS[target]
    if node.target is _nodes.match:
        patterns = [clause[0] for clause in arguments["clauses"]]
        origins = [Origin(*clause[1:]) for clause in arguments["clauses"]]
        origin, values = origins[0], tuple(arguments["values"])
        specs = tuple(Spec.parse(pattern) if isinstance(pattern, str) else None for pattern in patterns)
        kind = "value" if any(map(_reads_values, patterns)) else "metadata"
        description = ", ".join(f"{o.label}: {pattern}" for o, pattern in zip(origins, patterns, strict=True))
    else:
        origin, values, specs = Origin(*arguments["origin"]), node.args[:1], (None,)
        detail = target.__name__.replace("_", " ")
        if node.target is _nodes.require:
            condition = arguments["condition"]
            kind = "value" if isinstance(condition, Node) and condition not in metadata else "metadata"
            detail = expression_text(condition)
        elif node.target is _nodes.match_options:
            options = {name: value for name, value in arguments["options"].items() if value is not False}
            kind = "value" if options.keys() & set(Rules._fields) else "metadata"
            detail = " ".join(f"{name}={expression_text(value)}" for name, value in options.items())
        elif node.target is _nodes.has_type:
            detail = arguments["kind"]
        elif (watch := watch_of(node)) is not None:  # how the model is put together is not listed
            detail = ", ".join(str(fact) for fact in watch.cases[0] if fact.is_decision)
        elif node.target is premises:
            detail = "that the proofs hold: " + ", ".join(
                premises_text(arguments["default_dtype"], arguments["clauses"])
            )
        description = f"{origin.label}: {detail}" if origin.label else detail
    where = (origin.file, origin.line, origin.function, origin.module)
    return Guard(node, kind or "metadata", arguments["assumed"], values, specs, description, *where)


def _reads_values(pattern: Pattern) -> bool:
    if isinstance(pattern, str):
        return parsed_spec(pattern).rules is not None
    return any(map(_reads_values, subpatterns(pattern)))


def expression_text(value: Any, depth: int = 6) -> str:
    """A short computation as Python would write it, such as `x.shape[1] == 4`."""
    if not isinstance(value, Node):
        return repr(value)
    if depth == 0 or value.op not in ("call_function", "call_method"):
        return str(value.target) if value.op == "get_attr" else value.name
    if read_by(value) is not None:
        return str(value.args[1])
    parts = [expression_text(argument, depth - 1) for argument in value.args]
    name = str(getattr(value.target, "__name__", value.target))
    if value.target is getattr:
        return f"{parts[0]}.{value.args[1]}"
    if value.target is _nodes.bound:
        return str(value.args[1])
    form = torch.fx.graph.magic_methods.get(name) if value.target is getattr(operator, name, None) else None
    if form is not None:
        text = form.format(*parts)
        return text if depth == 6 or name == "getitem" else f"({text})"
    if value.op == "call_method":
        return f"{parts[0]}.{name}({', '.join(parts[1:])})"
    return f"{name}({', '.join(parts)})"
