"""Looks for a call that works, before a failure is blamed on the code."""

import itertools
from typing import NamedTuple

from fx_passes._check.inputs.choices import Size
from fx_passes._check.moves import Move, Moves
from fx_passes._check.running.failures import Failure
from fx_passes._check.running.trial import Run, Trials

_LONGEST_CLIMB = 16


class Repair(NamedTuple):
    """The run that got furthest, and each failure on the way with the move that got past it."""

    run: Run
    steps: list[tuple[Failure, Move]]
    is_complete: bool  # False if the budget ran out with moves left to try


def repair(trials: Trials, run: Run, frozen: frozenset[str], budget: int) -> Repair:
    """Takes the first move that gets the call further, again and again."""
    steps: list[tuple[Failure, Move]] = []
    limit = trials.cost + budget
    while (failure := run.failure) is not None and len(steps) < _LONGEST_CLIMB:
        for move in Moves(trials, run, failure, frozen):
            if trials.cost > limit:
                return Repair(run, steps, False)
            tried = trials.run(move.plan)
            if tried.is_further_than(run) and (
                failure.nature == "rejected" or not _needs_only_equality(trials, run, move)
            ):
                run, steps = tried, [*steps, (failure, move)]
                break
        else:
            break
    return Repair(run, steps, True)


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
    return trials.run(move.plan.sized({each.name: after[each.name] * 2 for each in axes})).is_further_than(
        run
    )


def equal_sizes(trials: Trials, run: Run) -> tuple[Size, Size] | None:
    """Two different sizes such that a call which failed works once they are equal."""
    if run.failure is None or run.failure.nature != "shape":
        return None
    sizes = [each for each in run.choices.sizes.values() if each.origin != "unnamed"]
    for first, second in itertools.islice(itertools.combinations(reversed(sizes), 2), 45):
        moved, kept = (second, first) if first.is_fixed else (first, second)
        tied = {each.name: kept.value for each in sizes if each.value == moved.value and not each.is_fixed}
        if tied and moved.value != kept.value and trials.run(run.plan.sized(tied)).failure is None:
            return second, first
    return None
