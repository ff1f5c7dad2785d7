"""Judges the faults that raise nothing: a broadcast into a square, and a reshape that moves an axis."""

import itertools
import math
from collections.abc import Container, Iterator

from fx_passes._check import wording
from fx_passes._check.findings import Effect
from fx_passes._check.running.broadcasts import Square
from fx_passes._check.running.reshapes import Scramble
from fx_passes._check.running.trial import Run, Trials
from tensorlike._internal import Site


def slips_in(trials: Trials, run: Run, known: Container[Site]) -> Iterator[tuple[Effect, str, Site, str]]:
    """The effect, code, place and problem of each, but for those at a `known` place."""
    for square in run.squares:
        effect = square.effect
        # What follows a failure might have shown it to be meant.
        is_unsure = run.failure is not None and (square.added or not run.failure.is_of_tensors)
        if effect and not is_unsure and square.site not in known and _stays_square(trials, run, square):
            first, second = (wording.shape_text(run, shape) for shape in square.shapes)
            size = wording.shape_text(run, [square.size])[1:-1]
            how = "indexed by {} makes" if square.is_indexed else "and {} broadcast into"
            yield (
                effect,
                "broadcast",
                square.site,
                f"{first} {how.format(second)} a square of {size} by {size}",
            )
    for site, scramble in run.scrambles.items() if run.failure is None else ():
        if site not in known and _stays_scrambled(trials, run, scramble):
            before, after = (wording.shape_text(run, shape) for shape in (scramble.before, scramble.after))
            yield "error", "reshape", site, f"{before} is read as {after}, which mixes up its elements"


def _stays_square(trials: Trials, run: Run, square: Square) -> bool:
    """Whether the two sides stay equal when the sizes that may have made them change."""
    sizes = [each for each in run.choices.sizes.values() if each.value > 1 and each.origin != "example"]
    causes = [
        each
        for each in sizes
        if square.size % each.value == 0 or each.value % square.size == 0 or abs(each.value - square.size) < 3
    ]
    is_named = False
    for size in causes:
        other = trials.run(run.plan.sized({size.name: size.value * 3}))
        sides = [each.size for each in other.squares if each.site == square.site]
        if other.progress >= run.progress and not sides:
            return False
        is_named |= sides != [square.size]
    return is_named or not square.added  # a constant square that was asked for, such as a rotation


def _stays_scrambled(trials: Trials, run: Run, scramble: Scramble) -> bool:
    """Whether no size that we chose is to blame, as three rows would be for `view(-1, 3)`."""
    count = math.prod(scramble.before)
    factor = next(each for each in itertools.count(2) if math.gcd(each, count) == 1)
    sizes = [
        each
        for each in run.choices.sizes.values()
        if not each.is_fixed and each.value > 1 and count % each.value == 0
    ]
    others = (trials.run(run.plan.sized({each.name: each.value * factor})) for each in sizes)
    return all(each.failure is not None or scramble.site in each.scrambles for each in others)
