"""What a graph's guards say about each tensor among its inputs."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, GraphModule, Node

from fx_passes._analysis.interpreter import Analysis, Scenario
from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._graph.guard_nodes import HasType, Match, views_in
from fx_passes._graph.nodes import is_tensor_attribute
from fx_passes._lowering.torch_private import Path
from fx_passes._passes.infer import inferences
from tensorlike._internal import Axis, ParsedPattern, ParsedSpec, Pattern, Shape, values_at


class InputFacts(NamedTuple):
    """The Specs on one input tensor, and what follows for it from them and from the layers."""

    specs: list[ParsedSpec]
    inferred: Inferred

    @property
    def has_rules(self) -> bool:
        return any(spec.rules is not None for spec in self.specs)

    def shapes(self) -> list[Shape]:
        return [shape for spec in self.specs if spec.says_shape() for shape in spec.shapes]

    def axis_names(self, rank: int) -> dict[int, str | None]:
        """The name of each axis that is described: None if its size is fixed, and "" if it has no name."""
        found: dict[int, str | None] = {}
        for spec in self.specs:
            choices = [_names_in(shape, rank) for shape in spec.shapes if shape.allows_rank(rank)]
            for axis in choices[0] if choices else ():
                name, *others = {names.get(axis, "") for names in choices}
                if isinstance(name, int) and not others:
                    found[axis] = None
                elif found.get(axis, "") == "":
                    found[axis] = "" if others else str(name)
        shape = self.inferred.shape or ()
        for axis, size in enumerate(shape if len(shape) == rank else ()):
            if isinstance(size, int):
                found[axis] = None
            elif found.get(axis) == "" and re.fullmatch(r"[^\W_]\w*", size):  # as for `(x.shape[0], 4)`
                found[axis] = size
        return found


def _names_in(shape: Shape, rank: int) -> dict[int, str | int]:
    def name_of(axis: Axis) -> str | int:
        is_literal = isinstance(axis.value, int) and not axis.broadcasts
        return cast("str | int", axis.value) if axis.kind == "name" or is_literal else ""

    names = dict(enumerate(map(name_of, shape.head)))
    names.update(enumerate(map(name_of, shape.tail), rank - len(shape.tail)))
    if shape.variadic is not None and (stem := str(shape.variadic.value)).isidentifier():
        run = range(len(shape.head), rank - len(shape.tail))
        names.update({axis: f"{stem}_{n}" if len(run) > 1 else stem for n, axis in enumerate(run)})
    return names


def input_facts(traced: GraphModule) -> dict[Path, InputFacts]:
    """For each input tensor that a guard mentions, by its parameter's name and the keys that lead to it."""
    paths = _input_paths(traced.graph)
    specs: dict[Path, list[ParsedSpec]] = {}
    for guard in views_in(traced.graph).values():
        if isinstance(guard, HasType) and guard.wants_tensor and isinstance(guard.value, Node):
            for path in filter(None, [paths.get(guard.value)]):
                specs.setdefault(path, [])
        for value, pattern, _ in guard.clauses if isinstance(guard, Match) else ():
            if isinstance(value, Node) and value in paths:
                for path, spec in _specs_in(pattern, paths[value]):
                    specs.setdefault(path, []).append(spec)
    found = inferences(Analysis(traced, Scenario(run_lengths=(1,))))
    inferred = {paths[node]: found[node] for node in reversed(paths) if node in found and found[node].known}
    return {
        path: InputFacts(own, inferred.get(path, Inferred()))
        for path, own in specs.items()
        if not any(path[:length] in specs for length in range(len(path)))  # a row of a tensor is no input
    }


def _input_paths(graph: Graph) -> dict[Node, Path]:
    paths: dict[Node, Path] = {
        node: (str(node.target).lstrip("*"),) for node in graph.find_nodes(op="placeholder")
    }
    for node in graph.nodes:
        if node.target not in (operator.getitem, getattr) or not isinstance(source := node.args[0], Node):
            continue
        key = node.args[1]
        if source.target is values_at and (tree := source.all_input_nodes[0]) in paths:
            paths[node] = paths[tree] + cast(tuple[Path, ...], source.args[1])[cast(int, key)]
        elif source in paths and isinstance(key, (str, int)) and not _reads_tensor_attribute(node):
            paths[node] = (*paths[source], key)
    return paths


def _reads_tensor_attribute(node: Node) -> bool:
    return node.target is getattr and is_tensor_attribute(str(node.args[1]))


def _specs_in(pattern: Pattern, path: Path) -> Iterator[tuple[Path, ParsedSpec]]:
    parsed = ParsedPattern(pattern)
    if parsed.spec is not None:
        yield path, parsed.spec
    elif parsed.form in ("keys", "items", "fields"):
        for child in parsed.children():
            yield from _specs_in(child.pattern, (*path, child.key))
    elif parsed.form in ("optional", "own names", "all"):
        for child in parsed.children():
            yield from _specs_in(child.pattern, path)


def nested(values: Mapping[Path, object]) -> object:
    """Dicts and tuples that have each value at its path."""
    if () in values:
        return values[()]
    keys = dict.fromkeys(path[0] for path in values)
    parts = {key: nested({path[1:]: v for path, v in values.items() if path[0] == key}) for key in keys}
    indices = [key for key in keys if isinstance(key, int)]
    return tuple(parts.get(index) for index in range(max(indices) + 1)) if indices else parts


def dynamic_shapes(traced: GraphModule) -> dict[str, object]:
    """The argument of that name for `torch.onnx.export`. A `*name` counts as one axis."""
    axes: dict[Path, object] = {}
    for path, facts in input_facts(traced).items():
        ranks = [len(shape.axes()) for shape in facts.shapes()]
        names = facts.axis_names(ranks[0]) if ranks else {}
        axes[path] = {axis: name or torch.export.Dim.AUTO for axis, name in names.items() if name is not None}
    found = cast(dict[str, object], nested(axes))
    inputs = [str(node.target) for node in traced.graph.find_nodes(op="placeholder") if not node.args]
    return {**dict.fromkeys(inputs), **found}
