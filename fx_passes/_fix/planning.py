"""Decides what replaces one `assert` or `if ...: raise`."""

import ast
import builtins
import dataclasses
from typing import NamedTuple, TypeAlias

from fx_passes._fix.conditions import (
    Certainties,
    LeftAloneError,
    comparison,
    condition,
    is_about_tensors,
    links,
)
from fx_passes._fix.evidence import Scope
from fx_passes._fix.flow import Check, assuming
from fx_passes._fix.formulas import Atom, Formula, Junction, atoms, conjuncts, disjuncts, formula_of, spelled
from fx_passes._fix.kinds import Facts, tested_for_tensor
from fx_passes._fix.messages import Piece, fixed_text, pieces_of, template_arguments
from fx_passes._fix.named_guards import Named, named_guard
from fx_passes._fix.names import DEFINED_HERE, path_of
from fx_passes._fix.narrowing import Narrowing, narrowed_by_equality, narrowed_until_a_call, narrowing_of


class GuardCall(NamedTuple):
    guard: str
    arguments: list[ast.expr]
    keywords: dict[str, ast.expr]
    gate: ast.expr | None = None  # the guard stands under `if gate:`
    target: str = ""  # its result is assigned to this name


class Kept(NamedTuple):
    """The original statement, with the part of its test that is not about tensors."""

    test: ast.expr


Step: TypeAlias = GuardCall | Kept


@dataclasses.dataclass
class Plan:
    steps: list[Step]  # the statements that take its place; none if it stays
    type_tests: dict[str, ast.expr]  # the calls that become `is_tensor_like`, as text, with their subjects
    obstacle: str | None = None  # why something about tensors stays as it is


class _Failure(NamedTuple):
    """What the check raises."""

    message: list[Piece]
    keywords: dict[str, ast.expr]


def plan_for(check: Check, facts: Facts, scope: Scope) -> Plan | None:
    """None if the statement is no check, or says nothing about tensors."""
    if isinstance(check, ast.If) and _raise_in(check) is None:
        return None
    demand = formula_of(check.test, isinstance(check, ast.Assert))
    planner = _Planner(check, facts, scope, demand)
    measures = planner.measures(demand, facts)
    tests = [atom for atom in atoms(demand) if planner.stock_subject(atom) is not None]
    # Demanding that something be no tensor is no tensor check, and a Proxy has always passed it.
    subjects = {
        ast.unparse(atom.test): planner.stock_subject(atom) for atom in tests if atom.holds or measures
    }
    plan = Plan([], {text: subject for text, subject in subjects.items() if subject is not None})
    if not measures and not plan.type_tests:
        return None
    if any(narrowing_of(subject, scope) is Narrowing.IMPOSSIBLE for subject in plan.type_tests.values()):
        return Plan([], {}, "pyre would take a subclass of Tensor for a plain one afterwards")
    if path := narrowed_until_a_call(check, scope):
        return Plan(
            [], {}, f"after the call of a guard, pyre would forget what it has just learnt of `{path}`"
        )
    try:
        plan.steps = planner.steps()
    except LeftAloneError as obstacle:
        plan.obstacle = str(obstacle) if measures else None
        demanded = {ast.unparse(atom.test) for atom in tests if atom.holds}
        plan.type_tests = {text: subject for text, subject in plan.type_tests.items() if text in demanded}
    return plan


def _raise_in(check: ast.If) -> ast.Raise | None:
    match check.body:
        case [ast.Raise() as statement] | [ast.Assign([ast.Name()]), ast.Raise() as statement]:
            return statement
    return None


class _Planner:
    def __init__(self, check: Check, facts: Facts, scope: Scope, demand: Formula) -> None:
        self._check = check
        self._facts = facts
        self._scope = scope
        self._demand = demand

    def stock_subject(self, formula: Formula) -> ast.expr | None:
        """The subject of a type test that a Proxy fails."""
        if not isinstance(formula, Atom) or not isinstance(formula.test, ast.Call):
            return None
        is_ours = self._facts.names.resolve(formula.test.func).startswith("tensorlike.")
        return None if is_ours else tested_for_tensor(formula.test, self._facts.names)

    def measures(self, formula: Formula, facts: Facts) -> bool:
        """Whether any part is about a tensor's rank, sizes, dtype or device."""
        if isinstance(formula, Atom):
            return is_about_tensors(formula, facts)
        for part in formula.parts:
            if self.measures(part, facts):
                return True
            facts = assuming(facts, spelled(part), formula.needs_all)
        return False

    def steps(self) -> list[Step]:
        if isinstance(self._check, ast.If) and self._check.orelse:
            raise LeftAloneError("it has an else branch")
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(self._check)):
            raise LeftAloneError("it assigns a name")
        failure, facts = self._failure(), self._facts
        steps: list[Step] = []
        plain: list[Formula] = []
        for part in conjuncts(self._demand):
            guards = self._guards(part, facts, failure)
            if guards:
                steps += [*self._kept(plain), *guards]
            plain = [] if guards else [*plain, part]
            facts = assuming(facts, spelled(part))
        return steps and [*steps, *self._kept(plain)]

    def _kept(self, parts: list[Formula]) -> list[Kept]:
        holds = isinstance(self._check, ast.Assert)
        return [Kept(spelled(Junction(True, tuple(parts)), holds))] if parts else []

    def _failure(self) -> _Failure:
        check, facts = self._check, self._facts
        if isinstance(check, ast.Assert):
            return _Failure(pieces_of(check.msg, facts) if check.msg else [], {})
        raising = _raise_in(check)
        raised = raising.exc if raising is not None and raising.cause is None else None
        if isinstance(raised, ast.Call) and len(raised.args) <= 1 and not raised.keywords:
            error, arguments = raised.func, raised.args
        elif isinstance(raised, ast.Name):
            error, arguments = raised, []
        else:
            raise LeftAloneError("a guard cannot raise this way: it gives a class one message and no cause")
        if isinstance(preparation := check.body[0], ast.Assign):
            name = path_of(preparation.targets[0])
            if list(map(path_of, arguments)) != [name] or self._is_read_elsewhere(name):
                raise LeftAloneError("it does more than raise")
            arguments = [preparation.value]
        message = [piece for argument in arguments for piece in pieces_of(argument, facts)]
        name = facts.names.resolve(error)
        standard = getattr(builtins, name.removeprefix("builtins."), None)
        is_standard = isinstance(standard, type) and issubclass(standard, Exception)
        takes_text = name.endswith(("Error", "Exception")) and any(isinstance(each, str) for each in message)
        if not (is_standard or (takes_text and self._is_class(error))):
            raise LeftAloneError(
                f"`{ast.unparse(error)}` is not surely an exception class that takes a message"
            )
        return _Failure(message, {} if standard is AssertionError else {"error": error})

    def _is_class(self, error: ast.expr) -> bool:
        """A guard looks the class up on every call, and wants no function that makes an error."""
        name = self._facts.names.resolve(error).removeprefix(DEFINED_HERE)
        is_function = any(isinstance(node, ast.FunctionDef) and node.name == name for node in self._scope.top)
        return isinstance(error, ast.Name) and not is_function and Certainties([], self._facts).include(error)

    def _is_read_elsewhere(self, name: str) -> bool:
        nodes = self._scope.nodes
        raised = {part for node in nodes if isinstance(node, ast.Raise) for part in ast.walk(node)}
        reads = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return any(node.id == name and node not in raised for node in reads)

    def _guards(self, part: Formula, facts: Facts, failure: _Failure) -> list[GuardCall]:
        """The guards for one of the things that the check demands; none if that part should stay."""
        if isinstance(part, Atom) and part.holds and (subject := self.stock_subject(part)) is not None:
            narrowing = narrowing_of(subject, self._scope)
            if narrowing is Narrowing.BY_TEST or fixed_text(failure.message) is None:
                return []
            target = path_of(subject) if narrowing is Narrowing.BY_ASSIGNMENT else ""
            return [_called(Named("assert_is_tensor_like", [subject]), failure)._replace(target=target)]
        if not self.measures(part, facts):
            return []
        # `mask is None or mask.dim() == 2` becomes a guard under `if mask is not None:`.
        excuses: list[Formula] = []
        options = list(disjuncts(part))
        while not self.measures(options[0], facts):
            excuses.append(options.pop(0))
            facts = assuming(facts, spelled(excuses[-1]), False)
        gate = spelled(Junction(False, tuple(excuses)), False) if excuses else None
        demands = conjuncts(options[0]) if len(options) == 1 else (Junction(False, tuple(options)),)
        if not all(self.measures(demand, facts) for demand in demands):
            raise LeftAloneError("it mixes tests of tensors with others too closely")
        return [
            guard._replace(gate=gate)
            for demand in demands
            for guard in self._measuring_guards(demand, excuses, facts, failure)
        ]

    def _measuring_guards(
        self, demand: Formula, excuses: list[Formula], facts: Facts, failure: _Failure
    ) -> list[GuardCall]:
        parts = list(atoms(demand))
        certain = self._certain(excuses, parts[0], facts)
        if not all(certain.include(part.test) for part in parts[1:]):
            raise LeftAloneError("its `and` and `or` guard against errors in an order that must stay")
        if isinstance(demand, Atom) and (demand.holds or len(links(demand, facts)) == 1):
            test = comparison(demand, facts)
            if name := narrowed_by_equality(test, self._check.end_lineno or 0, self._scope):
                raise LeftAloneError(f"mypy learns from it that `{name}` is not None")
            if fixed_text(failure.message) is not None and (named := named_guard(test, facts)):
                return [_called(named, failure)]
        each = links(demand, facts) if isinstance(demand, Atom) and demand.holds else [demand]
        # When the check passes, everything that it demands outright has been evaluated.
        outright = [part for part in conjuncts(self._demand) if isinstance(part, Atom) and part.holds]
        shown = template_arguments(
            failure.message,
            self._certain(
                [*excuses, *conjuncts(self._demand), *_all_links(outright, facts)], parts[0], facts
            ),
            facts,
        )
        return [GuardCall("check", [condition(part, facts), *shown], failure.keywords) for part in each]

    def _certain(self, earlier: list[Formula], first: Formula, facts: Facts) -> Certainties:
        return Certainties(map(spelled, [*earlier, first]), facts)


def _all_links(parts: list[Atom], facts: Facts) -> list[Atom]:
    return [link for part in parts if is_about_tensors(part, facts) for link in links(part, facts)]


def _called(named: Named, failure: _Failure) -> GuardCall:
    message = {"message": ast.Constant(fixed_text(failure.message))} if failure.message else {}
    return GuardCall(named.guard, named.arguments, {**message, **failure.keywords})
