"""Writes out branches and loops so that each variable has one type, as TorchScript demands.

A value such as `hidden = None` or `last = 0.0` changes its type in the first round. A loop therefore gets one
version of its body for each combination of types, in which the tests of types are decided.
"""

import contextlib
import operator
import types
import typing
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument, map_arg

from fx_passes._graph.blocks import Block, nodes_in
from fx_passes._graph.guard_nodes import HasType, Require, view
from fx_passes._graph.guard_writing import add_require
from fx_passes._live.module import FollowingModule
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.inlining import Inliner
from fx_passes._lowering.flow.scope import Arm, DeadEndError, Entry, Scope, Step
from fx_passes._lowering.targets.number_types import BOOL, DECLARED, INT, IS_SHAPE, ITEM_TYPES, NumberTypes
from fx_passes._lowering.targets.script import kinds
from fx_passes._lowering.targets.script.kinds import NUMBER, SHAPE, TENSOR, Constant, ListOf
from fx_passes._lowering.targets.script.loop_state import LoopState
from fx_passes._lowering.targets.script.sequences import (
    ends_of_range,
    extreme_tensor,
    only_tensor,
    summed,
    whole_numbers,
)
from fx_passes._runtime.control_flow import meets
from tensorlike._internal import Origin, Site

_MOST_VERSIONS = 8
_NO_TENSOR = "TorchScript needs one type of result, and after so few rounds of a loop this is still a number"
_FOLDED: tuple[object, ...] = (operator.eq, operator.ne, operator.is_, operator.is_not, operator.not_, bool)


class _Optional(NamedTuple):
    """An input that may be None."""

    is_absent: Node
    plain: Node  # the input, or else any value of its type


class TypedInliner(Inliner):
    splits_results = indexes_tensors = True

    def __init__(self, module: FollowingModule, pins_loops: bool) -> None:
        super().__init__(module, pins_loops)
        self._types = NumberTypes()
        self._has_versions = False
        self._kinds: dict[Node, Hashable] = {}  # where it is sure
        self._optional: dict[Node, _Optional] = {}
        self._tests_of_names: dict[object, Node] = {}  # by the type's name of such an input, and a text
        self._containers: set[Node] = set()  # the inputs that the target refuses later
        self._blank_lists: set[Node] = set()  # of whose items nothing has been assumed yet

    # Kinds

    def kind_of(self, value: Argument) -> Hashable:
        if isinstance(value, (tuple, list)):
            parts = tuple(map(self.kind_of, value))
            return parts if isinstance(value, tuple) else ListOf(next(iter(parts), TENSOR))
        if not isinstance(value, Node):
            return (
                kinds.OTHER if isinstance(value, (dict, slice)) else self._types.of(value) or Constant(value)
            )
        self._blank_lists.discard(value)
        if value in self._kinds:
            return self._kinds[value]
        if found := self._types.of(value):
            return found if len(found) == 1 else NUMBER
        return SHAPE if self._types.is_shape(value) else TENSOR

    def _declare(self, node: Node, kind: Hashable) -> Node:
        self._kinds[node] = kind
        if isinstance(kind, frozenset) or kind == SHAPE:
            node.meta.update({IS_SHAPE: True} if kind == SHAPE else {DECLARED: kind})
        elif isinstance(kind, ListOf) and isinstance(kind.item, frozenset):
            node.meta[ITEM_TYPES] = kind.item
        self._types.add(node)
        return node

    def mark(self, function: Callable[..., object], *args: Argument) -> Node:
        self._types.add(node := super().mark(function, *args))
        return node

    def read(self, variable: Node, position: int, kind: Hashable) -> Node:
        return self._declare(super().read(variable, position, kind), kind)

    def condition(self, value: Argument) -> Argument:
        return value if self._types.of(value) == BOOL else self.mark(bool, value)

    def require_one_result(self, leaves: list[Node]) -> None:
        """A sum that starts at 0 stays an int if its loop has no round. That call raises instead."""
        tensors = {leaf: repr(self.kind_of(leaf.args[1])).count(TENSOR) for leaf in leaves}
        for leaf in leaves if self._has_versions else ():
            if tensors[leaf] < max(tensors.values()) and not _has_none(leaf):
                with self.graph.inserting_before(leaf):
                    add_require(
                        self.graph, False, _NO_TENSOR, (), Origin.at(Site.of_node(leaf) or Site()), True
                    )
                    self.mark(markers.unreachable)
                self.graph.erase_node(leaf)

    # Inputs

    def take_input(self, node: Node, scope: Scope) -> None:
        super().take_input(node, scope)
        new, classes = scope.values[node], kinds.classes_tested(node)
        only: Any = kinds.annotation_of(node) if classes is None and kinds.may_be_none(node) else None
        classes = {only, types.NoneType} if typing.get_origin(only) in (tuple, list) else classes
        if not classes:
            self._containers.update([new] * (classes is None))
            return
        (only,) = classes - {types.NoneType} or {Tensor}
        kind = kinds.kind_of_annotation(only)
        if types.NoneType in classes:
            new.type = only | None
            plain = self.mark(markers.or_default, new, kinds.sample_of(kind, self.mark))
            self._optional[new] = _Optional(self.mark(markers.is_absent, new), self._declare(plain, kind))
            self._kinds[new] = new
        else:
            new.type = None if only is Tensor else only
            self._declare(new, kind)

    def value(self, argument: Argument, scope: Scope) -> Any:
        def narrowed(node: Node) -> Argument:
            optional = self._optional.get(node)
            is_absent = None if optional is None else scope.truth_of(optional.is_absent)
            return node if optional is None or is_absent is None else None if is_absent else optional.plain

        return map_arg(super().value(argument, scope), narrowed)

    def _tested_optional(self, node: Node, args: tuple[Any, ...], scope: Scope) -> Argument:
        """A test of an input of which it is not known yet whether it is None."""
        is_absent = self._optional[args[0]].is_absent
        if node.target is operator.is_ and args[1] is None:
            return is_absent
        if node.target is type:
            names = [each.__name__ for each in typing.get_args(args[0].type)]
            name = self.mark(operator.getitem, names, self.mark(int, is_absent))
            self._tests_of_names[name, names[0]] = self.mark(operator.not_, is_absent)
            return name
        inner = scope.inner()
        inner.learn(is_absent, False)
        is_given = self.mark(operator.not_, is_absent)
        if isinstance(guard := view(node), HasType):
            add_require(self.graph, is_given, "expected a tensor", (), guard.origin, guard.assumed)
            scope.learn(is_absent, False)
            return None
        return (
            is_given if (fits := self.copy(node, inner)) is True else self.mark(operator.and_, is_given, fits)
        )

    # Single nodes

    def copy(self, node: Node, scope: Scope) -> Argument:
        args, guard = self.value(node.args, scope), view(node)
        first = next(iter(args), None)
        needs_tensor = isinstance(guard, HasType) and guard.wants_tensor and not guard.admits_none
        if isinstance(first, Node) and first in self._containers:
            return self.add(node, scope)
        if node.target is operator.eq and isinstance(args[1], str) and args in self._tests_of_names:
            return self._tests_of_names[args]
        if isinstance(first, Node) and first in self._optional:
            if needs_tensor or node.target in (operator.is_, type, meets):
                return self._tested_optional(node, args, scope)
        elif (folded := self._folded(node, args)) is not None:
            return folded.value
        if isinstance(guard, Require) and scope.truth_of(first):
            return None
        if isinstance(guard, Require) and scope.truth_of(first) is False:
            self._fail(node, False, scope)
        if (needs_tensor and self._class_of(first) not in (Tensor, None)) or (
            needs_tensor and self._types.of(first)
        ):
            self._fail(node, None, scope)
        if node.target is sum and len(args) == 1 and self.kind_of(first) == ListOf(TENSOR):
            return self.mark(summed, *args)
        if node.target in (min, max) and len(args) == 1 and self.kind_of(first) == ListOf(TENSOR):
            return self.mark(extreme_tensor, node.target is max, first)
        if node.target is range:
            return self._declare(self.mark(whole_numbers, *ends_of_range(args)), ListOf(INT))
        new = super().copy(node, scope)
        if isinstance(guard, Require):
            scope.learn(first, True)
        if isinstance(new, Node) and new.next.op == "root" and new not in self._kinds:
            self._types.add(new)
            return self._with_items(new)
        return new

    def _fail(self, guard: Node, value: Argument, scope: Scope) -> None:
        new = self.add(guard, scope)
        new.update_arg(0, value)
        self.mark(markers.unreachable)
        raise DeadEndError

    def _class_of(self, value: Argument) -> type[object] | None:
        """None unless it is sure."""
        is_sure = not isinstance(value, Node) or value in self._kinds or self.kind_of(value) != TENSOR
        return kinds.class_of(self.kind_of(value)) if is_sure else None

    def _folded(self, node: Node, args: tuple[Any, ...]) -> Constant | None:
        """The result of a node that the kinds decide."""
        target = node.target
        if target in _FOLDED and callable(target) and not nodes_in(args):
            return Constant(bool(target(*args)))
        if target is getattr and args[1] == "__qualname__":
            is_name = isinstance(args[0], str) or (args[0] in self.own and args[0].target is operator.getitem)
            return Constant(args[0]) if is_name else None
        if target is len:
            kind = self._kinds.get(args[0]) if isinstance(args[0], Node) else args[0]
            return Constant(len(kind)) if isinstance(kind, tuple) else None
        if target not in (type, meets, hasattr, operator.is_, operator.eq):
            return None
        if target in (type, meets) and self.kind_of(args[0]) == TENSOR and self._class_of(args[0]) is None:
            self.mark(only_tensor, args[0])
            self._kinds[args[0]] = TENSOR
        kind, known = self.kind_of(args[0]), self._class_of(args[0])
        if target is type:
            return None if known is None else Constant(known.__qualname__)
        if target is hasattr:
            return Constant(hasattr(known, args[1])) if known in (int, float, bool) else None
        if known is None and kind != NUMBER and not (target is operator.eq and args[1] is ...):
            return None
        if target is meets:
            return Constant(known is Tensor) if known is not Tensor or len(args) == 1 else None
        return Constant(False) if args[1] is None or args[1] is ... else None

    def _with_items(self, node: Node) -> Node:
        """Follows the kinds of lists and of their items."""
        first = next(iter(node.args), None)
        if node.target is list and first == []:
            self._kinds[node] = ListOf(TENSOR)
            self._blank_lists.add(node)
        elif (
            node.target in ("append", "insert", "extend") and isinstance(first, Node) and first in self._kinds
        ):
            added = self.kind_of(node.args[-1])
            self._takes(first, added if node.target == "extend" else ListOf(added), node)
        elif node.target in (min, max, sum) and len(node.args) == 1:
            if isinstance(kind := self.kind_of(first), ListOf):
                self._declare(node, kind.item if kind.item == TENSOR or node.target is not sum else NUMBER)
        elif node.target in (list, operator.add, operator.getitem, "pop") and isinstance(first, (Node, list)):
            kind = self.kind_of(first)
            takes_one = node.target == "pop" or (
                node.target is operator.getitem and type(node.args[1]) is not slice
            )
            if isinstance(kind, ListOf):
                if takes_one and kind.item == Constant(None) and not self.pins_loops:
                    raise NotLowerableError("TorchScript needs one type for the items of this list", node)
                self._declare(node, kind.item if takes_one else kind)
            elif isinstance(kind, tuple) and takes_one and type(position := node.args[1]) is int:
                self._declare(node, kind[position])
        return node

    def _takes(self, items: Node, kind: Hashable, at: Node) -> None:
        if kind != self._kinds[items] and isinstance(kind, ListOf):
            if items not in self._blank_lists:
                raise NotLowerableError("TorchScript needs one type for the items of this list", at)
            with self.graph.inserting_before(items):
                if not self.pins_loops:
                    items.update_arg(0, kinds.sample_of(kind, self.mark))
            self._declare(items, kind)
        self._blank_lists.discard(items)

    # Loops

    def loop(self, entry: Entry, scope: Scope) -> list[Arm]:
        control, count, carried, _ = entry
        body: Block = control.blocks[0]
        versions = [tuple(map(self.kind_of, carried))]
        if count is not None and self._types.of(count) != INT:
            count = self.mark(operator.index, count)
        while len(versions) <= _MOST_VERSIONS:
            state = LoopState(self, self.mark(markers.variable), versions)
            state.assign(carried)
            index = self._declare(self.mark(markers.repeat, count), INT)

            def enter(values: tuple[Argument, ...], inner: Scope, index: Node = index) -> list[Step]:
                return self.enter(body, [index, *values, *entry.operands], inner)

            with contextlib.suppress(DeadEndError):
                self.write_arms(state.arms(enter), [], scope, body.results, state.end_round, control.node)
            self.mark(markers.end)
            if state.met == versions:
                return state.arms(entry.leave)
            self.erase_from(state.variable)
            versions, self._has_versions = state.met, True
        raise NotLowerableError("the values of this loop take too many types for TorchScript", control.node)


def _has_none(assignment: Node) -> bool:
    """Which TorchScript can join with any other type."""
    (result,) = markers.assigned(assignment)
    return any(part is None for part in (result if isinstance(result, tuple) else (result,)))
