"""Checks one target: finds a call that works, varies it, and judges each failure that nothing repairs."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from fx_passes._check import wording
from fx_passes._check.findings import Effect, Finding, Outcome
from fx_passes._check.inputs import names
from fx_passes._check.inputs.choices import Plan, Size
from fx_passes._check.running.failures import Failure
from fx_passes._check.running.trial import Run, Trials
from fx_passes._check.search import Repair, equal_sizes, repair
from fx_passes._check.slips import slips_in
from fx_passes._check.targets import Target
from tensorlike._internal import Site

# How many calls may go into repairing the first call, one variation, and all of them.
_FIRST_BUDGET, _LATER_BUDGET, _WHOLE_BUDGET = 600, 300, 1200
_INDEX = r"out of bounds|index out of range in self|Class values must be smaller"


class _Change(NamedTuple):
    """One step away from a call: another value of an option, a size at 1, or a default at another size."""

    kind: Literal["option", "one", "default"]
    name: str
    label: str = ""


def examine(target: Target, most_runs: int, before_call: Callable[[], None]) -> Outcome:
    return _Examination(Trials(target, before_call)).outcome(most_runs)


class _Examination:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._target: Target = trials.target
        self._findings: dict[Site, Finding] = {}
        # The failures that a search has not got past, and whether it tried every move.
        self._hopeless: dict[tuple[Site, str], bool] = {}
        self._has_worked = False

    def outcome(self, most_runs: int) -> Outcome:
        first = self._repaired(self._trials.run(Plan({}, {})), frozenset(), _FIRST_BUDGET)
        run, failure = first.run, first.run.failure
        if failure is None:
            self._judge_result_names(run)
        else:
            self._judge_first(first, failure)
        if failure is None or (run.entered and failure.nature != "environment"):
            self._vary(run, most_runs)
        findings = tuple(sorted(self._findings.values(), key=lambda each: each.site))
        if failure is None or self._has_worked or any(each.effect == "error" for each in findings):
            return Outcome(findings)
        return Outcome(findings, wording.skip(self._target, run, failure))

    def _report(self, run: Run, effect: Effect, kind: str, site: Site, problem: str) -> None:
        """A line gets one finding. What rests on a made-up argument is no error."""
        effect = "warning" if run.choices.doubts else effect
        known = self._findings.get(site)
        if known is None or (known.effect, effect) == ("warning", "error"):
            self._findings[site] = wording.finding(self._target, run, effect, kind, site, problem)

    def _report_failure(self, run: Run, failure: Failure, effect: Effect) -> None:
        if not run.entered and run.choices.shapes:  # a constructor that takes tensors is checked by itself
            return
        problem, kind = wording.problem_of(run, failure), failure.kind
        if failure.site not in self._findings and (pair := equal_sizes(self._trials, run)):
            problem, kind = f"works only when {pair[0].name} == {pair[1].name}; {problem}", "equal-sizes"
        self._report(run, effect, kind, failure.site, problem)

    def _repaired(self, run: Run, frozen: frozenset[str], budget: int) -> Repair:
        known = None if run.failure is None else self._hopeless.get((run.failure.site, run.failure.nature))
        budget = min(budget, _WHOLE_BUDGET - self._trials.cost)
        found = repair(self._trials, run, frozen, budget) if known is None else Repair(run, [], known)
        if (failure := found.run.failure) is None:
            self._has_worked = True
            self._judge_preconditions(found)
        else:
            self._hopeless[failure.site, failure.nature] = found.is_complete
        self._judge_slips(found.run)
        return found

    def _judge_first(self, found: Repair, failure: Failure) -> None:
        run = found.run
        if run.choices.doubts:
            return
        is_refused_by_callee = failure.nature == "rejected" and failure.kind == "call"
        if failure.is_of_tensors or is_refused_by_callee or self._is_always_out_of_range(run, failure):
            self._report_failure(run, failure, "error" if found.is_complete else "warning")

    def _is_always_out_of_range(self, run: Run, failure: Failure) -> bool:
        """Whether an index or a window does not fit, although no size or value that we chose decided it."""
        choices = run.choices
        if failure.nature == "minimum" and "more than 1" not in failure.message:  # eval mode would allow that
            doubled = {name: size.value * 2 for name, size in choices.sizes.items() if not size.is_fixed}
            other = self._trials.run(run.plan.sized(doubled)).failure
            return bool(failure.numbers) and other is not None and other.message == failure.message
        if any(pick.is_of_integers for pick in choices.picks.values()) or not re.search(
            _INDEX, failure.message
        ):
            return False
        values = [name for name, pick in choices.picks.items() if pick.role == "values"]
        others = (
            self._trials.run(run.plan.picked(dict.fromkeys(values, each))) for each in ("zeros", "ones")
        )
        return all(each.failure is not None and each.failure.site == failure.site for each in others)

    def _vary(self, start: Run, most_runs: int) -> None:
        """Tries each change alone, then in pairs and so on, until `most_runs` calls are made."""
        pending = collections.deque([(start, frozenset[_Change]())])
        seen: set[frozenset[_Change]] = set()
        dead_ends: set[_Change] = set()
        while pending:
            parent, made = pending.popleft()
            for change in _changes(parent, self._target, is_first=not made):
                changes = made | {change}
                if changes in seen or change in dead_ends or any(each.name == change.name for each in made):
                    continue
                if len(seen) >= most_runs - 1 or self._trials.cost > _WHOLE_BUDGET:
                    return
                seen.add(changes)
                run = self._try(parent, change, frozenset(each.name for each in changes))
                if run.failure is None and change.kind == "option":
                    pending.append((run, changes))
                elif run.failure is not None and not made and parent.failure is None:
                    dead_ends.add(change)

    def _try(self, parent: Run, change: _Change, changed: frozenset[str]) -> Run:
        if change.kind == "option":
            return self._try_option(parent, change, changed)
        size = parent.choices.sizes[change.name]
        return self._try_one(parent, size) if change.kind == "one" else self._try_default(parent, size)

    def _try_option(self, parent: Run, change: _Change, changed: frozenset[str]) -> Run:
        in_constructor = parent.choices.picks[change.name].in_constructor
        # The same model wants the same sizes, whatever the mode or the other arguments.
        tied = {name for name, value in parent.plan.sizes.items() if value in parent.choices.held}
        frozen = (
            changed
            if in_constructor
            else changed
            | (tied & {each.name for each in parent.choices.sizes.values() if each.origin == "axis"})
        )
        tried = self._trials.run(parent.plan.picked({change.name: change.label}))
        is_promising = parent.failure is None or tried.is_further_than(parent)
        found = self._repaired(tried, frozen, _LATER_BUDGET if is_promising else _LATER_BUDGET // 8)
        run, failure = found.run, found.run.failure
        if failure is None or (
            parent.failure is not None and (run.choices.doubts or not failure.is_of_tensors)
        ):
            return run
        # Where a layer fixes the size of a `*name`, as in an ensemble, it fixes its rank too.
        is_models = f"{change.name.removeprefix('rank of ')}[0]" in tied
        effect: Effect = "error" if found.is_complete and not is_models else "warning"
        if failure.is_of_tensors:
            self._report_failure(run, failure, effect)
        elif failure.nature in ("none", "other") and run.entered and not run.choices.doubts:
            is_sure = failure.nature == "none" or "UnboundLocalError" in failure.message
            is_sure &= not in_constructor or change.label == "False"  # a feature that is on may need more
            is_sure &= failure.nature != "none" or all(
                name in (change.name, "mode") or pick.role != "option" or pick.label == pick.labels[0]
                for name, pick in run.choices.picks.items()
            )
            problem = f"fails with {change.name}={change.label}: {failure.message}"
            self._report(run, effect if is_sure else "warning", "option", failure.site, problem)
        return run

    def _try_one(self, parent: Run, size: Size) -> Run:
        """Too small a size is a precondition. A rank that changes with a size is a bug."""
        equal = [
            each.name
            for each in parent.choices.sizes.values()
            if each is size or (each.value == size.value and not each.is_fixed)
        ]
        run = self._trials.run(parent.plan.sized(dict.fromkeys(equal, 1)))
        if run.failure is not None and run.failure.nature == "value":
            zeros = {name: "zeros" for name, pick in run.choices.picks.items() if pick.is_of_integers}
            run = self._trials.run(run.plan.picked(zeros))
        failure = run.failure
        if (
            failure is None
            or not run.entered
            or failure.nature not in ("shape", "type", "other")
            or run.made_empty
        ):
            return run
        problem = f"fails when {size.name} is 1: {wording.problem_of(run, failure)}"
        lost = next((step for step, rank in run.ranks.items() if rank < parent.ranks.get(step, rank)), None)
        if lost is not None:
            code, _, line, name = lost
            where = "" if line == failure.site.line else f" (line {failure.site.line})"
            self._report(
                run,
                "error",
                "size-one",
                Site.of_code(code, line),
                f"{name} drops an axis, and the call {problem}{where}",
            )
        elif failure.nature == "shape" and failure.kind == "result" and not run.lines <= parent.lines:
            self._report(run, "error", "size-one", failure.site, problem)
        return run

    def _try_default(self, parent: Run, size: Size) -> Run:
        """Two defaults that are equal hide a mix-up of the two."""
        sizes = parent.choices.sizes.values()
        half, double = size.value // 2, size.value * 2
        # A count of heads mostly divides another size.
        is_halved = size.value % 128 == 0 or (names.family(size.name) == "heads" and size.value % 4 == 0)
        other = half if is_halved else double
        equal = [each for each in sizes if each.value == size.value and each is not size]
        found = repair(
            self._trials,
            self._trials.run(parent.plan.sized({size.name: other})),
            frozenset(),
            _LATER_BUDGET // 3,
        )
        run, failure = found.run, found.run.failure
        if failure is None or failure.nature != "shape":
            return run
        problem = wording.problem_of(run, failure)
        for twin in (each for each in equal if each.origin == "default" and size.value > 1):
            tied = {each.name: other for each in (size, *equal) if each in (size, twin) or not each.is_fixed}
            if found.is_complete and self._trials.run(parent.plan.sized(tied)).failure is None:
                opposite = parent.plan.sized({size.name: double if is_halved else max(half, 1)})
                if size.value % 2 == 0 and self._trials.run(opposite).failure is None:
                    return run  # one must be the larger
                problem = f"works only when {size.name} == {twin.name}; {problem}"
                self._report(run, "error", "equal-sizes", failure.site, problem)
                return run
        if size.tensors or size.value == 1:
            self._report(
                run,
                "warning",
                "precondition",
                failure.site,
                f"works only at the default {size.name}; {problem}",
            )
        return run

    def _judge_preconditions(self, found: Repair) -> None:
        """Warns of each size that had to change, unless the code says so or a layer fixes it."""
        choices = found.run.choices
        explained = {*choices.held, *(each.value for each in choices.sizes.values() if not each.is_free_axis)}
        explained |= {size for path in choices.tensors_of_self for size in choices.shapes[path]}
        for failure, move in found.steps:
            changed = {
                name: value
                for name, value in move.sizes.items()
                if name in choices.sizes and choices.sizes[name].is_free_axis
            }
            is_explained = set(changed.values()) <= explained or (move.kind == "pin" and bool(choices.held))
            if (
                changed
                and failure.nature == "shape"
                and move.kind != "shrink"
                and not is_explained
                and not choices.doubts
            ):
                sizes = ", ".join(f"{name}={value}" for name, value in changed.items())
                problem = f"works with {sizes}, but not at every size: {failure.message}"
                self._report(found.run, "warning", "precondition", failure.site, problem)

    def _judge_result_names(self, run: Run) -> None:
        """A name that stands only in the result binds to anything, yet an argument may have that name."""
        sizes = run.choices.sizes
        for name, got in run.bound.items():
            size = sizes.get(name)
            if (
                size is not None
                and not size.tensors
                and size.origin != "unnamed"
                and len(name) > 1
                and got != size.value
            ):
                rounder = self._trials.run(run.plan.sized({name: size.value * 8}))
                if rounder.failure is None and rounder.bound.get(name) == size.value * 8:
                    continue
                other = next((each.name for each in sizes.values() if each.value == got), None)
                found = f"{got}, which is {other}" if other else got
                problem = f"the result's {name} is {found}, but the argument {name} is {size.value}"
                self._report(run, "error" if other else "warning", "result", run.return_site, problem)

    def _judge_slips(self, run: Run) -> None:
        for effect, kind, site, problem in slips_in(self._trials, run, self._findings):
            self._report(run, effect, kind, site, problem)


def _changes(run: Run, target: Target, is_first: bool) -> Iterator[_Change]:
    choices = run.choices
    options = [(name, pick) for name, pick in choices.picks.items() if pick.role == "option"]
    for name, pick in sorted(options, key=lambda each: each[1].in_constructor):  # building is the slow part
        yield from (_Change("option", name, label) for label in pick.others())
    for size in choices.sizes.values() if run.failure is None else ():
        is_named = size.is_free_axis or size.name in target.size_names or bool(size.tensors)
        if size.origin not in ("unnamed", "example") and is_named and size.value > 1:
            yield _Change("one", size.name)
        is_shared = any(
            each.value == size.value and each.is_fixed and each is not size for each in choices.sizes.values()
        )
        is_width = names.family(size.name) in ("features", "heads") or is_named
        if is_first and size.origin == "default" and is_width and (is_shared or is_named):
            yield _Change("default", size.name)
