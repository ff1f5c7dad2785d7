"""Lowers each kind of guard node, or says why it cannot."""

import operator
import re

import torch
from torch.fx import Node

from fx_passes._graph import guard_nodes
from fx_passes._graph.guard_nodes import Clause, GuardNode, view
from fx_passes._graph.nodes import (
    NameRead,
    expression_text,
    metadata_nodes,
    name_read,
    operation_name,
    replace_uses,
)
from fx_passes._graph.operations import MEASURES, Measure
from fx_passes._live.state_nodes import watch_of
from fx_passes._lowering.checks.broadcasting import check_broadcasting
from fx_passes._lowering.checks.containers import check_entries
from fx_passes._lowering.checks.shapes import Names, given
from fx_passes._lowering.checks.specs import ValueCheck
from fx_passes._lowering.emitter import Emitter, NotLowerableError, Template
from fx_passes._lowering.proxy import COMPARISONS, as_argument, is_traced, text_of
from fx_passes._runtime.control_flow import meets
from fx_passes._runtime.premises import ADVICE
from tensorlike._internal import TORCH_NAMES, Origin, filled

_GIVE_A_BOOL: tuple[object, ...] = (bool, operator.not_, operator.is_, operator.is_not)


def replace_guards(emit: Emitter) -> list[Node]:
    """Puts plain code in the place of each guard. Returns the other nodes that the graph had."""
    graph, lowering = emit.graph, _Lowering(emit)
    replaced: list[Node] = []
    others: list[Node] = []
    for node in list(graph.nodes):
        found = view(node) or name_read(node)
        (others if found is None and node.target is not meets else replaced).append(node)
        emit.pass_marker(node)
        with graph.inserting_before(node):
            try:
                if isinstance(found, NameRead):
                    lowering.read_name(node, found)
                elif found is not None:
                    lowering.lower(found)
                elif node.target is meets:
                    fits = ValueCheck(emit, Origin(), True).meets(
                        emit.operand(node.args[0]), *map(str, node.args[1:])
                    )
                    replace_uses(node, as_argument(fits))
            except NotLowerableError as cause:
                raise NotLowerableError(str(cause), node) from None
    for node in reversed(replaced):
        if node.users:
            raise NotLowerableError("its names are passed out of the graph", node)
        graph.erase_node(node)
    return others


class _Lowering:
    """Emits the code for one guard after another, and carries the bound names between them."""

    def __init__(self, emit: Emitter) -> None:
        self._emit = emit
        self._metadata: set[Node] = metadata_nodes(emit.graph)
        self._pinned: set[tuple[Node, bool]] = set()
        self._scopes: dict[object, Names] = {None: {}}  # by the `match` node that bound them

    def lower(self, guard: GuardNode) -> None:
        emit, check = self._emit, ValueCheck(self._emit, guard.origin, guard.assumed)
        if isinstance(guard, guard_nodes.Match):
            sizes = given({name: emit.operand(size) for name, size in guard.sizes.items()})
            self._scopes[guard.node] = self._match(guard.clauses, self._names_of(guard.scope) | sizes, check)
        elif isinstance(guard, guard_nodes.MatchOptions):
            options = {name: emit.operand(option) for name, option in guard.options.items()}
            check.options(emit.operand(guard.value), options)
        elif isinstance(guard, guard_nodes.HasType) and guard.wants_tensor:
            check.pattern(emit.operand(guard.value), "[...] optional" if guard.admits_none else "[...]", {})
        elif isinstance(guard, guard_nodes.HasType):
            check.expect(emit.negated(emit.is_none(emit.operand(guard.value))), "a value, got None")
        elif isinstance(guard, guard_nodes.HasEntries):
            check_entries(check, emit.operand(guard.tree), guard.keys, guard.path)
        elif isinstance(guard, guard_nodes.Require):
            self._require(guard, check)
        elif isinstance(guard, guard_nodes.Broadcasts):
            operands = [
                each for each in guard.operands if isinstance(each, Node) and each not in self._metadata
            ]
            check_broadcasting(check, list(map(emit.proxy, operands)), guard.operation)
        elif isinstance(guard, guard_nodes.DistributionShapes):
            self._distribution(guard, check)
        elif isinstance(guard, guard_nodes.Premises):
            self._premises(guard, check.at(guard.origin._replace(message=ADVICE)))
        elif isinstance(guard, guard_nodes.Unchanged) and watch_of(guard.node) is not None:
            self._unchanged(guard, check)
        else:
            raise NotLowerableError("only this library can check it")

    def read_name(self, node: Node, read: NameRead) -> None:
        names, name = self._names_of(read.scope), read.name
        known = names.get(name) or names.get(f"*{name}") or names.get(f"{{{name}}}")
        if known is None:
            raise NotLowerableError(f"no check has bound {name!r}")
        self._emit.require(known.bound, f"no check has bound {name!r}")
        replace_uses(node, size := as_argument(known.size))
        if isinstance(size, Node):
            self._metadata.add(size)

    def _names_of(self, scope: object) -> Names:
        if not isinstance(scope, Node | None) or scope not in self._scopes:
            raise NotLowerableError("its names come from outside the graph")
        return self._scopes[scope]

    def _match(self, clauses: tuple[Clause, ...], names: Names, check: ValueCheck) -> Names:
        for value, pattern, origin in clauses:
            names = check.at(origin).pattern(self._emit.operand(value), pattern, names)
        return names

    def _distribution(self, guard: guard_nodes.DistributionShapes, check: ValueCheck) -> None:
        """Each shape is checked as that of a tensor, which needs no memory of its own."""
        emit, shapes = self._emit, guard.shapes
        if not isinstance(shapes, tuple):
            raise NotLowerableError("the distribution comes from outside the graph; make it inside the model")
        names: Names = {}
        self._pin_what_is_read(guard.node, counts_axes=True)
        for shape, spec, sizes, origin in zip(shapes, guard.specs, guard.sizes, guard.origins, strict=True):
            like = emit.call(torch.zeros, []).expand(
                emit.operand(list(shape) if isinstance(shape, tuple) else shape)
            )
            names = names | given({name: emit.operand(size) for name, size in sizes.items()})
            names = check.at(origin).pattern(like, spec, names)

    def _pin_what_is_read(self, node: Node, counts_axes: bool = False) -> None:
        """Export takes the ranks and dtypes that a node's metadata comes from as constants of the example."""
        measure = MEASURES.get(operation_name(node)) if node.op != "placeholder" else None
        for source in node.all_input_nodes:
            if source in self._metadata:
                if (key := (source, counts_axes or measure is Measure.LENGTH)) not in self._pinned:
                    self._pinned.add(key)
                    self._pin_what_is_read(*key)
            elif measure in (Measure.RANK, Measure.DTYPE) or (measure is Measure.SHAPE and counts_axes):
                tensor = self._emit.tensor_or_scalar(self._emit.proxy(source))
                self._emit.pin(tensor, rank=measure is not Measure.DTYPE, dtype=measure is Measure.DTYPE)

    def _require(self, guard: guard_nodes.Require, check: ValueCheck) -> None:
        if isinstance(guard.condition, Node) and guard.condition in self._metadata:
            self._pin_what_is_read(guard.condition)
        emit, node = self._emit, guard.condition
        shown = [f"<{text_of(part)}>" if is_traced(part) else part for part in map(emit.operand, guard.shown)]
        # The values of a `check` without a template have a line each, which says nothing without the value.
        message = check.message(re.sub(r"\n  .* is <.*>(?=\n|$)", "", filled(guard.template, shown)))
        emit.template = self._template(guard, check)
        if not isinstance(node, Node):
            emit.require(bool(node), message)
        elif node.target in _GIVE_A_BOOL or (node in self._metadata and node.target in COMPARISONS):
            emit.require(emit.proxy(node), message)
        elif node in self._metadata:
            emit.require(emit.truth(emit.proxy(node)), message)
        else:
            emit.require_true(emit.proxy(node), message)
        emit.template = None

    def _template(self, guard: guard_nodes.Require, check: ValueCheck) -> Template | None:
        """For a user's check whose fields need nothing of this library."""
        values = [*map(self._emit.operand, guard.shown)]
        fields = re.findall(r"\{\{|\}\}|(\{.*?\}|[{}])", guard.template)
        is_plain = [field in ("{}", "{!r}") for field in fields if field] == [True] * len(values)
        if guard.assumed or not is_plain or not is_traced(values):
            return None
        if any(node.target == "item" for node in self._emit.graph.find_nodes(op="call_method")):
            return None  # a compiler could not choose the message by a number that only the data decides
        return check.message("\0").replace("{", "{{").replace("}", "}}").replace("\0", guard.template), values

    def _premises(self, guard: guard_nodes.Premises, check: ValueCheck) -> None:
        emit, dtype = self._emit, guard.default_dtype
        self._match(guard.clauses, {}, check)
        if dtype is not None:
            tensors = [emit.proxy(value) for value, _, _ in guard.clauses if isinstance(value, Node)]
            check.expect(emit.negated(emit.is_autocasting(tensors)), "no autocast")
            default = emit.call(torch.empty, [0]).dtype
            check.expect(default == dtype, f"the default dtype {TORCH_NAMES[dtype]}")

    def _unchanged(self, guard: guard_nodes.Unchanged, check: ValueCheck) -> None:
        """The module runs the watch. A graph cannot search a class, so it admits none but torch's."""
        emit, advice = self._emit, "pass a plain tensor, or lower the module that the pass was given"
        check = check.at(guard.origin._replace(message=advice))
        for value in guard.inputs:
            is_torchs = emit.call(getattr, emit.call(type, value), "__module__").startswith("torch")
            fits = emit.any_of(emit.negated(emit.call(torch.is_tensor, value)), is_torchs)
            premise = f"{expression_text(value)} is no subclass of Tensor, other than torch's own"
            emit.require_type(fits, check.message(guard.words.format(premise)))
        assert isinstance(guard.watch, Node)
        emit.disown(guard.watch)
