"""Decides what replaces one `assert` or `if ...: raise`."""

import ast
import builtins
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fx_passes._fix.certainties import Certainties
from fx_passes._fix.conditions import LeftAloneError, comparison, condition, is_about_tensors, links
from fx_passes._fix.evidence import SourceScope
from fx_passes._fix.flow import Check, assuming
from fx_passes._fix.formulas import Atom, Formula, Junction, atoms, conjuncts, formula_of, spelled, terms
from fx_passes._fix.kinds import FlowFacts, tested_for_tensor
from fx_passes._fix.messages import MessagePart, fixed_text, pieces_of, template_arguments
from fx_passes._fix.named_guards import GuardCall, named_guard
from fx_passes._fix.narrowing import Narrowing, narrowed_by_equality, narrowed_until_a_call, narrowing_of
from fx_passes._fix.syntax import DEFINED_HERE, callee_of, path_of, rank_owner


class Kept(NamedTuple):
    """The original statement, with the part of its test that is not about tensors."""

    test: ast.expr


Replacement: TypeAlias = GuardCall | Kept


class CheckPlan(NamedTuple):
    steps: Sequence[Replacement] = ()  # the statements that take the check's place; none if it stays
    type_tests: Mapping[str, ast.expr] = {}  # the calls that become `is_tensor_like`: text, and subject
    obstacle: str | None = None  # why something about tensors stays as it is

    @property
    def calls(self) -> list[GuardCall]:
        return [step for step in self.steps if isinstance(step, GuardCall)]


class _Failure(NamedTuple):
    """What the check raises."""

    message: list[MessagePart]
    keywords: dict[str, ast.expr]

    def raised_by(self, call: GuardCall) -> GuardCall:
        """For a guard that takes a fixed message."""
        message = {"message": ast.Constant(fixed_text(self.message))} if self.message else {}
        return call._replace(keywords={**message, **self.keywords})


def plan_for(check: Check, facts: FlowFacts, scope: SourceScope) -> CheckPlan | None:
    """None if the statement is no check, or says nothing about tensors."""
    if isinstance(check, ast.If) and _raise_in(check) is None:
        return None
    demand = formula_of(check.test, isinstance(check, ast.Assert))
    measures = _measures(demand, facts)
    tests = [(atom, subject) for atom in atoms(demand) if (subject := _stock_subject(atom, facts))]
    # Demanding that something be no tensor is no tensor check, and a Proxy has always passed it.
    demanded = {ast.unparse(atom.test): subject for atom, subject in tests if atom.holds}
    type_tests = {ast.unparse(atom.test): subject for atom, subject in tests} if measures else demanded
    if not measures and not type_tests:
        return None
    if any(narrowing_of(subject, scope) is Narrowing.IMPOSSIBLE for subject in type_tests.values()):
        return CheckPlan(obstacle="pyre would take a subclass of Tensor for a plain one afterwards")
    if path := narrowed_until_a_call(check, scope):
        words = f"after the call of a guard, pyre would forget what it has just learnt of `{path}`"
        return CheckPlan(obstacle=words)
    try:
        return CheckPlan(_Planner(check, facts, scope, demand).steps(), type_tests)
    except LeftAloneError as obstacle:
        return CheckPlan((), demanded, str(obstacle) if measures else None)


def _stock_subject(atom: Atom, facts: FlowFacts) -> ast.expr | None:
    """The subject of a type test that a Proxy fails."""
    is_ours = facts.names.resolve(callee_of(atom.test)).startswith("tensorlike.")
    return None if is_ours else tested_for_tensor(atom.test, facts.names)


def _measures(formula: Formula, facts: FlowFacts) -> bool:
    """Whether any part is about a tensor's rank, sizes, dtype or device."""
    if isinstance(formula, Atom):
        return is_about_tensors(formula, facts)
    for part in formula.parts:
        if _measures(part, facts):
            return True
        facts = assuming(facts, spelled(part), formula.needs_all)
    return False


def _choice(demand: Formula, facts: FlowFacts) -> ast.expr | None:
    """`a in (1, 2)` for `a == 1 or 2 == a`."""
    options: list[dict[str, tuple[ast.expr, ast.expr]]] = []  # each both ways round, by its left side
    for option in terms(demand, needs_all=False):
        if not (
            isinstance(option, Atom) and is_about_tensors(option, facts) and len(links(option, facts)) == 1
        ):
            return None
        match comparison(option, facts):
            case ast.Compare(left, [ast.Eq()], [right]):
                options.append({_measure_text(left): (left, right), _measure_text(right): (right, left)})
            case _:
                return None
    shared = next((text for text in options[0] if all(text in each for each in options)), None)
    if shared is None or len(options) < 2:
        return None
    return ast.Compare(options[0][shared][0], [ast.In()], [ast.Tuple([each[shared][1] for each in options])])


def _measure_text(node: ast.expr) -> str:
    """The same for `x.dim()` and `x.ndim`."""
    owner = rank_owner(node)
    return ast.unparse(node if owner is None else ast.Attribute(owner, "ndim"))


def _raise_in(check: ast.If) -> ast.Raise | None:
    match check.body:
        case [ast.Raise() as statement] | [ast.Assign([ast.Name()]), ast.Raise() as statement]:
            return statement
    return None


class _Planner(NamedTuple):
    check: Check
    facts: FlowFacts
    scope: SourceScope
    demand: Formula

    def steps(self) -> list[Replacement]:
        if isinstance(self.check, ast.If) and self.check.orelse:
            raise LeftAloneError("it has an else branch")
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(self.check)):
            raise LeftAloneError("it assigns a name")
        failure, facts = self._failure(), self.facts
        steps: list[Replacement] = []
        plain: list[Formula] = []
        for part in conjuncts(self.demand):
            guards = self._guards(part, facts, failure)
            if guards:
                steps += [*self._kept(plain), *guards]
            plain = [] if guards else [*plain, part]
            facts = assuming(facts, spelled(part))
        return steps and [*steps, *self._kept(plain)]

    def _kept(self, parts: list[Formula]) -> list[Kept]:
        holds = isinstance(self.check, ast.Assert)
        return [Kept(spelled(Junction(True, tuple(parts)), holds))] if parts else []

    def _failure(self) -> _Failure:
        check, facts = self.check, self.facts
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
            text = ast.unparse(error)
            raise LeftAloneError(f"`{text}` is not surely an exception class that takes a message")
        return _Failure(message, {} if standard is AssertionError else {"error": error})

    def _is_class(self, error: ast.expr) -> bool:
        """A guard looks the class up on every call, and wants no function that makes an error."""
        name = self.facts.names.resolve(error).removeprefix(DEFINED_HERE)
        is_function = any(isinstance(node, ast.FunctionDef) and node.name == name for node in self.scope.top)
        return isinstance(error, ast.Name) and not is_function and Certainties([], self.facts).include(error)

    def _is_read_elsewhere(self, name: str) -> bool:
        nodes = self.scope.nodes
        raised = {part for node in nodes if isinstance(node, ast.Raise) for part in ast.walk(node)}
        reads = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return any(node.id == name and node not in raised for node in reads)

    def _guards(self, part: Formula, facts: FlowFacts, failure: _Failure) -> list[GuardCall]:
        """The guards for one of the things that the check demands; none if that part should stay."""
        if isinstance(part, Atom) and part.holds and (subject := _stock_subject(part, facts)):
            narrowing = narrowing_of(subject, self.scope)
            if narrowing is Narrowing.BY_TEST or fixed_text(failure.message) is None:
                return []
            target = path_of(subject) if narrowing is Narrowing.BY_ASSIGNMENT else ""
            return [failure.raised_by(GuardCall("assert_is_tensor_like", [subject], target=target))]
        if not _measures(part, facts):
            return []
        # `mask is None or mask.dim() == 2` becomes a guard under `if mask is not None:`.
        excuses: list[Formula] = []
        options = list(terms(part, needs_all=False))
        while not _measures(options[0], facts):
            excuses.append(options.pop(0))
            facts = assuming(facts, spelled(excuses[-1]), False)
        gate = spelled(Junction(False, tuple(excuses)), False) if excuses else None
        demands = conjuncts(options[0]) if len(options) == 1 else (Junction(False, tuple(options)),)
        if not all(_measures(demand, facts) for demand in demands):
            raise LeftAloneError("it mixes tests of tensors with others too closely")
        guards = (self._measuring_guards(demand, excuses, facts, failure) for demand in demands)
        return [guard._replace(gate=gate) for group in guards for guard in group]

    def _measuring_guards(
        self, demand: Formula, excuses: list[Formula], facts: FlowFacts, failure: _Failure
    ) -> list[GuardCall]:
        parts = atoms(demand)
        certain = Certainties(map(spelled, [*excuses, parts[0]]), facts)
        if not all(certain.include(part.test) for part in parts[1:]):
            raise LeftAloneError("its `and` and `or` guard against errors in an order that must stay")
        # A choice between values of one measure is that measure `in` a tuple, which a named guard may take.
        is_fixed = fixed_text(failure.message) is not None
        if is_fixed and (choice := _choice(demand, facts)) and (named := named_guard(choice, facts)):
            return [failure.raised_by(named)]
        if isinstance(demand, Atom) and (demand.holds or len(links(demand, facts)) == 1):
            test = comparison(demand, facts)
            if name := narrowed_by_equality(test, self.check.end_lineno or 0, self.scope):
                raise LeftAloneError(f"mypy learns from it that `{name}` is not None")
            if is_fixed and (named := named_guard(test, facts)):
                return [failure.raised_by(named)]
        each = links(demand, facts) if isinstance(demand, Atom) and demand.holds else [demand]
        if is_fixed:  # without a template, `check` shows the sizes by itself
            return [failure.raised_by(GuardCall("check", [condition(part, facts)])) for part in each]
        # When the check passes, everything that it demands outright has been evaluated.
        outright = [part for part in conjuncts(self.demand) if isinstance(part, Atom) and part.holds]
        chains = [link for part in outright if is_about_tensors(part, facts) for link in links(part, facts)]
        certain = Certainties(map(spelled, [*excuses, *conjuncts(self.demand), *chains, parts[0]]), facts)
        shown = template_arguments(failure.message, certain, facts)
        return [GuardCall("check", [condition(part, facts), *shown], failure.keywords) for part in each]
