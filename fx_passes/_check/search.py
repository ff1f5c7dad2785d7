"""Looks for a call that works, before a failure is blamed on the code."""

import itertools
from typing import NamedTuple

from fx_passes._check.inputs.choices import Size
from fx_passes._check.moves import Move, Moves
from fx_passes._check.running.failures import Failure
from fx_passes._check.running.trial import Run, Trials

_LONGEST_CLIMB = 16
_NAMING_BUDGET = 60  # calls to tell which two sizes a failure mixes up, which changes only its words


class Repair(NamedTuple):
    """The run that got furthest, and each failure on the way with the move that got past it."""

    run: Run
    steps: list[tuple[Failure, Move]]
    is_complete: bool  # False if the budget ran out with moves left to try


def repair(trials: Trials, run: Run, frozen: frozenset[str], budget: int) -> Repair:
    """Takes the first move that gets the call further, again and again."""
    steps: list[tuple[Failure, Move]] = []
    start = trials.cost
    while (failure := run.failure) is not None and len(steps) < _LONGEST_CLIMB:
        # A failure that cannot become an error is worth less of the budget.
        limit = start + (budget if failure.is_of_tensors and not run.choices.doubts else budget // 2)
        best: Move | None = None
        for move in Moves(trials, run, failure, frozen):
            if trials.cost > limit:
                return Repair(run, steps, move.is_long_shot)
            tried = trials.run(move.plan)
            if move.kind == "pick" and _is_a_detour(run, tried):
                continue
            if not tried.is_further_than(run):
                best = best or (move if _settles_one_axis(run, move, tried) else None)
            elif failure.nature == "rejected" or not _needs_only_equality(trials, run, move):
                best = move
                break
        if best is None:
            break
        run, steps = trials.run(best.plan), [*steps, (failure, best)]
    return Repair(run, steps, True)


def _is_a_detour(run: Run, tried: Run) -> bool:
    """Whether another option only ran more lines on its way to the very same failure."""
    changed = [
        each for name, each in tried.choices.picks.items() if run.choices.picks.get(name, each) != each
    ]
    return tried.failure == run.failure and any(each.role == "option" for each in changed)


def _settles_one_axis(run: Run, move: Move, tried: Run) -> bool:
    """Whether an operation that still fails now complains of other sizes than the model's that was taken."""
    before, after = run.failure, tried.failure
    if before is None or after is None or move.kind != "pin" or tried.progress != run.progress:
        return False
    is_named = all(value in before.numbers and value in run.choices.held for value in move.sizes.values())
    is_new = run.plan.sizes.keys().isdisjoint(move.sizes)
    return is_named and is_new and bool(after.numbers) and set(after.numbers).isdisjoint(move.sizes.values())


def _needs_only_equality(trials: Trials, run: Run, move: Move) -> bool:
    """Whether a move helped by making two axes equal, and not by giving them a size that a layer wants."""
    after = {**run.choices.values(), **move.sizes}
    axes = [
        each
        for each in run.choices.sizes.values()
        if each.is_free_axis and after[each.name] in move.sizes.values()
    ]
    if move.kind != "pin" or len({after[each.name] for each in axes}) == len(axes):
        return False
    if len(axes) == 2 and run.choices.are_named_apart(axes):
        return False
    return trials.run(move.plan.sized({each.name: after[each.name] * 2 for each in axes})).is_further_than(
        run
    )


def equal_sizes(trials: Trials, run: Run) -> tuple[Size, Size] | None:
    """Two different sizes such that a call which failed works once they are equal."""
    if run.failure is None or run.failure.nature != "shape":
        return None
    sizes = [each for each in run.choices.sizes.values() if each.origin != "unnamed" and each.value > 1]
    limit = trials.cost + _NAMING_BUDGET
    for first, second in itertools.combinations(reversed(sizes), 2):
        if trials.cost > limit:
            break
        moved, kept = (second, first) if first.is_fixed else (first, second)
        tied = {each.name: kept.value for each in sizes if each.value == moved.value and not each.is_fixed}
        if tied and moved.value != kept.value and trials.run(run.plan.sized(tied)).failure is None:
            return second, first
    return None
