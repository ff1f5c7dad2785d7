"""What the analysis finds at a node. It comes to one in a loop several times, and merges the findings."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from torch.fx import Node

from fx_passes._analysis.joins import Join
from fx_passes._analysis.knowledge import Step, Way
from fx_passes._analysis.sizes.algebra import And, Basic, Eq, Not, Or
from fx_passes._analysis.sizes.expressions import Condition, plain
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.sizes.torch_private import FloorDiv, Mod
from fx_passes._analysis.spec_check import Verdict


@dataclasses.dataclass(eq=False)
class Visit:
    """One node on one path. Its sizes are to be read with `solver`."""

    node: Node
    path: tuple[Step, ...]  # the sides and rounds that it lies in
    chosen: tuple[Step, ...]  # the sides that the scenario has chosen before it
    solver: SizeSolver
    operands: Mapping[Node, object]
    value: object = None
    verdict: Verdict | None = None  # of a guard
    problem: str | None = None  # of an operation whose arguments cannot fit
    equalities: tuple[Condition, ...] = ()  # that an operation needs
    is_infallible: bool = False  # it cannot raise, or only where an earlier node has

    @property
    def fails(self) -> bool:
        return self.problem is not None or bool(self.verdict and self.verdict.problems)


def merged_verdict(visits: Sequence[Visit]) -> Verdict:
    """What a guard needs of a whole call: what it needs on each path, if the call takes that."""
    result = Verdict(is_open=not visits, is_repeat=bool(visits))
    for visit in visits:
        verdict, path = visit.verdict or Verdict(is_open=True), [step.condition for step in visit.path]
        result.is_open |= verdict.is_open
        result.is_repeat &= verdict.is_repeat
        result.problems = result.problems or verdict.problems
        result.reads |= verdict.reads
        if all(condition is True for condition in path):
            result.conditions += verdict.conditions
            result.dtypes += verdict.dtypes
        elif verdict.conditions or verdict.dtypes:
            stated = [condition for condition in path if condition is not None]
            is_exact = len(stated) == len(path) and not verdict.dtypes
            result.is_open |= not is_exact or any(map(_may_raise, stated + verdict.conditions))
            implied = plain(Or(Not(And(*stated)), And(*verdict.conditions)))
            result.conditions += [implied] * (implied is not True)
    return result


def _may_raise(condition: Condition) -> bool:
    """Whether it divides by a size, which may be 0 on another path."""
    divisions = condition.atoms(FloorDiv) | condition.atoms(Mod) if isinstance(condition, Basic) else ()
    return any(division.args[1].free_symbols for division in divisions)


def merged_value(visits: Sequence[Visit], symbols: Symbols) -> object:
    """What is known of a node's value in every round."""

    def solver_of(visit: Visit) -> SizeSolver:
        solver = visit.solver.forked()
        for step in visit.path:
            if step.counter is not None and step.way is not Way.LATER:
                solver.learn(Eq(step.counter, int(step.way is Way.SECOND)))
        return solver

    def joined(later: tuple[object, SizeSolver], visit: Visit) -> tuple[object, SizeSolver]:
        return Join(symbols, later[1], solver_of(visit), {}).values(later[0], visit.value), symbols.solver

    *earlier, last = visits
    if not earlier:
        return last.value
    return functools.reduce(joined, reversed(earlier), (last.value, solver_of(last)))[0]
