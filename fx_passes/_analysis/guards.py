"""Gives each kind of guard node a verdict. That of a kind which is not named here stays open."""

from collections.abc import Callable, Collection

import torch
from torch.fx import Node

from fx_passes._analysis.memory import Memory
from fx_passes._analysis.shape_match import BoundSizes, VariadicSizes, given_names
from fx_passes._analysis.sizes.algebra import Boolean, Ne
from fx_passes._analysis.sizes.expressions import is_size
from fx_passes._analysis.sizes.facts import Dtypes, KnownType, TensorFacts, leaves, mapped
from fx_passes._analysis.spec_check import CATEGORY, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._graph.guard_nodes import Clause, GuardNode, HasType, Match, MatchOptions, Require
from tensorlike import SpecError
from tensorlike._internal import ParsedSpec, filled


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
        self._passed: set[object] = set()

    def visit(self, guard: GuardNode, token: Callable[[object], object]) -> tuple[object, Verdict]:
        """The node's value and its verdict. `token` gives arguments a key that only equal ones share."""
        verdict, value = Verdict(), None
        claim: object
        if isinstance(guard, Match):
            value = self._match(guard, verdict)
            claim = ([(clause.value, clause.pattern) for clause in guard.clauses], guard.scope, guard.sizes)
        elif isinstance(guard, MatchOptions):
            self._match_options(guard, verdict)
            claim = (guard.value, guard.options)
        elif isinstance(guard, Require):
            self._require(guard, verdict)
            claim = guard.condition
        elif isinstance(guard, HasType):
            self._has_type(guard, verdict)
            claim = (guard.value, guard.expected)
        else:
            return None, Verdict(is_open=True)
        # The same claim about the same values has the same answer, whatever we make of it.
        key = (type(guard), token(claim))
        if key in self._passed and not verdict.problems:
            return value, Verdict(is_repeat=True)
        self._passed.add(key)
        return value, verdict

    def _guarded(self, guard: GuardNode, clause: Clause, index: int | None, verdict: Verdict) -> GuardedValue:
        value = self._memory.read(clause.value)
        node = clause.value if isinstance(clause.value, Node) else None
        return GuardedValue(value, verdict, clause.origin, node, guard.node, index, node in self._inputs)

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

    def _require(self, guard: Require, verdict: Verdict) -> None:
        condition, values = self._memory.read((guard.condition, guard.shown))
        condition = Ne(condition, 0) if is_size(condition) else condition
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
