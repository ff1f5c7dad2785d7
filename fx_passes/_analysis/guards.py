"""Gives each kind of guard node a verdict. That of a kind which is not named here stays open."""

from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from fx_passes._analysis.gradients import Gradients
from fx_passes._analysis.memory import Memory
from fx_passes._analysis.shape_match import BoundSizes, VariadicSizes, given_names
from fx_passes._analysis.sizes.algebra import Boolean, Ne
from fx_passes._analysis.sizes.expressions import Size, is_size
from fx_passes._analysis.sizes.facts import Dtypes, KnownType, TensorFacts, leaves, mapped
from fx_passes._analysis.spec_check import CATEGORY, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._graph.guard_nodes import (
    Broadcasts,
    Clause,
    DistributionShapes,
    GuardNode,
    HasType,
    Match,
    MatchOptions,
    Require,
)
from tensorlike import SpecError
from tensorlike._internal import INDEXING, ParsedSpec, expanded_pair, filled


class MatchResult:
    """The value of a `match` node: the names that it has bound."""

    def __init__(self, names: BoundSizes) -> None:
        self.names = names

    def size(self, name: str) -> object:
        """What `bound` gives, or None if that is not known."""
        keys = (name, f"*{name}", f"{{{name}}}")
        found = next((self.names[key] for key in keys if key in self.names), None)
        return found.exact if isinstance(found, VariadicSizes) else found


class GuardChecker:
    """Visits the guards in their order, and learns from each what holds once it has passed."""

    def __init__(self, checker: SpecChecker, memory: Memory, inputs: Collection[Node]) -> None:
        self._checker = checker
        self._memory = memory
        self._inputs = inputs
        self._gradients: dict[Graph, Gradients] = {}

    def enter(self, block: Graph) -> None:
        """Forgets the guards on gradients that have passed in another round."""
        self._gradients.pop(block, None)

    def visit(
        self,
        guard: GuardNode,
        token: Callable[[object], object],
        passed: set[object],
        truth: Callable[[object], object],
    ) -> tuple[object, Verdict]:
        """The node's value and its verdict. It adds its claim to those that have `passed` on this path.

        `token` gives arguments a key that only equal ones share, and `truth` settles a condition if it can.
        """
        verdict, value = Verdict(), None
        claim: object
        if isinstance(guard, Match):
            value = self._match(guard, verdict)
            claim = ([(clause.value, clause.pattern) for clause in guard.clauses], guard.scope, guard.sizes)
        elif isinstance(guard, MatchOptions):
            self._match_options(guard, verdict)
            claim = (guard.value, guard.options)
        elif isinstance(guard, Require):
            self._require(guard, truth, verdict)
            claim = guard.condition
        elif isinstance(guard, HasType):
            self._has_type(guard, verdict)
            claim = (guard.value, guard.expected)
        elif isinstance(guard, Broadcasts):
            self._broadcasts(guard, verdict)
            claim = (guard.operands, guard.operation == INDEXING)
        elif isinstance(guard, DistributionShapes) and isinstance(guard.shapes, tuple):
            self._distribution(guard, verdict)
            claim = (guard.shapes, guard.specs, guard.sizes)
        else:
            return None, Verdict(is_open=True)
        if guard.reads_gradients:  # which the mode decides, and not the values alone
            return value, verdict
        # The same claim about the same values has the same answer, whatever we make of it.
        key = (type(guard), token(claim))
        if key in passed and not verdict.problems:
            return value, Verdict(is_repeat=True)
        passed.add(key)
        return value, verdict

    def _guarded(self, guard: GuardNode, clause: Clause, index: int | None, verdict: Verdict) -> GuardedValue:
        value = self._memory.read(clause.value)
        node = clause.value if isinstance(clause.value, Node) else None
        gradients = self._gradients_in(guard.node.graph) if guard.reads_gradients else None
        is_input = node in self._inputs
        return GuardedValue(value, verdict, clause.origin, node, guard.node, index, is_input, gradients)

    def _gradients_in(self, graph: Graph) -> Gradients:
        if graph not in self._gradients:
            self._gradients[graph] = Gradients(graph, self._memory.calls, self._memory.effects)
        return self._gradients[graph]

    def _broadcasts(self, guard: Broadcasts, verdict: Verdict) -> None:
        solver = self._checker.symbols.solver
        operands = [each for each in self._memory.read(guard.operands) if isinstance(each, TensorFacts)]
        operands = [each for each in operands if each.shape != ()]
        shapes = [
            [solver.simplified(size) for size in each.shape] for each in operands if each.shape is not None
        ]
        if len(shapes) < len(operands):
            verdict.is_open = len(operands) > 1
        elif len({*map(len, shapes)}) > 1:
            verdict.is_open = not any(all(_fits_into(shape, whole) for shape in shapes) for whole in shapes)
            pair = expanded_pair(shapes, lambda size, number: bool(size == number))
            if pair is not None and guard.operation != INDEXING and not self._memory.proving:
                first, second = (self._checker.text(operands[index]) for index in pair)
                verdict.problems.append(
                    (guard.origin, f"{guard.operation} expands both {first} and {second}")
                )

    def _distribution(self, guard: DistributionShapes, verdict: Verdict) -> None:
        """Each shape is checked as that of a tensor."""
        names: BoundSizes = {}
        shapes, sizes = self._memory.read((guard.shapes, guard.sizes))
        for shape, spec, given, origin in zip(
            shapes, guard.specs, map(given_names, sizes), guard.origins, strict=True
        ):
            is_known = isinstance(shape, tuple) and all(map(is_size, shape))
            facts = TensorFacts(KnownType.TENSOR, tuple(shape) if is_known else None)
            verdict.is_open |= None in given.values()
            guarded = GuardedValue(facts, verdict, origin, None, guard.node, None, is_input=False)
            names = self._checker.check(guarded, spec, {**names, **given})

    def _match(self, guard: Match, verdict: Verdict) -> object:
        scope, given = self._memory.read(guard.scope), given_names(self._memory.read(guard.sizes))
        names: BoundSizes = {}
        if isinstance(scope, MatchResult):
            names = scope.names
        elif scope is not None:  # from outside the graph, so it may have bound any of them
            names = {key: None for name in guard.names for key in (name, "*" + name)}
        names = {**names, **given}
        verdict.is_open = None in given.values()
        for index, clause in enumerate(guard.clauses):
            names = self._checker.check(self._guarded(guard, clause, index, verdict), clause.pattern, names)
        return MatchResult(names) if scope is None or isinstance(scope, MatchResult) else TensorFacts()

    def _match_options(self, guard: MatchOptions, verdict: Verdict) -> None:
        value, options = self._memory.read((guard.value, guard.options))
        if isinstance(value, TensorFacts) and options.get("dtype") is value.dtypes:
            del options["dtype"]
            verdict.reads |= {DTYPE, CATEGORY}
        options = mapped(options, lambda part: (part.only or part) if isinstance(part, Dtypes) else part)
        constant = {
            name: option
            for name, option in options.items()
            if name in ("rank", "dtype", "optional")
            and all(isinstance(part, (int, str, torch.dtype)) for part in leaves(option))
        }
        verdict.is_open = len(constant) < len(options)
        try:
            clause = Clause(guard.value, ParsedSpec.from_options(constant).text, guard.origin)
        except SpecError:  # which the guard will raise too
            verdict.is_open = True
        else:
            self._checker.check(self._guarded(guard, clause, None, verdict), clause.pattern, {})

    def _require(self, guard: Require, truth: Callable[[object], object], verdict: Verdict) -> None:
        condition, values = self._memory.read((guard.condition, guard.shown))
        condition = Ne(condition, 0) if is_size(condition) else truth(condition)
        if not isinstance(condition, (bool, Boolean)):
            verdict.is_open = True
            return
        shown = [v if isinstance(v, (int, float, str)) else self._checker.symbols.inferred(v) for v in values]
        if not self._checker.require([condition], verdict):
            verdict.problems.append((guard.origin, filled(guard.template, shown)))

    def _has_type(self, guard: HasType, verdict: Verdict) -> None:
        value = self._memory.read(guard.value)
        wanted = KnownType.TENSOR if guard.wants_tensor else KnownType.NOT_NONE
        if isinstance(value, TensorFacts):
            verdict.is_open = value.kind < wanted
            if not guard.admits_none or value.kind >= KnownType.NOT_NONE:
                value.kind = max(value.kind, wanted)
        elif not (guard.admits_none if value is None else not guard.wants_tensor):
            expected = "a tensor" if guard.wants_tensor else "a value"
            verdict.problems.append((guard.origin, f"expected {expected}, got {self._checker.text(value)}"))


def _fits_into(shape: list[Size], whole: list[Size]) -> bool:
    """Whether broadcasting with `shape` surely leaves `whole` as many elements."""
    padded = [1] * (len(shape) - len(whole)) + whole
    return all(size in (1, other) for size, other in zip(reversed(shape), reversed(padded), strict=False))
