"""What to try after a failure: other values, other guesses and other sizes, the likeliest first."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from fx_passes._check.inputs import names
from fx_passes._check.inputs.choices import Plan, Size
from fx_passes._check.running.failures import Failure
from fx_passes._check.running.trial import Run, Trials

_FACTORS = (2, 4, 8, 16, 32)
_IMAGE_SIDES = (28, 32, 64, 84, 224)
_LARGEST, _MOST_ELEMENTS = 2**14, 2**21
_MOST_ARRANGEMENTS = 60


class Move(NamedTuple):
    """A change of plan. A "pin" gives sizes one exact value, and a "scale" makes them larger multiples."""

    kind: Literal["pick", "pin", "scale"]
    plan: Plan
    sizes: Mapping[str, int]


class Moves:
    """The moves from one failed run. None of them changes what is `frozen`, or hides a bug by coincidence."""

    def __init__(self, trials: Trials, run: Run, failure: Failure, frozen: frozenset[str]) -> None:
        self._trials, self._run, self._failure, self._frozen = trials, run, failure, frozen
        self._choices = run.choices
        self._is_stated: bool = failure.nature == "rejected"  # so whatever satisfies the code is right
        sizes = run.choices.sizes.values()
        self._movable: list[Size] = [each for each in sizes if not each.is_fixed and each.name not in frozen]
        self._given: list[Size] = [each for each in sizes if each.origin not in ("axis", "unnamed")]

    def __iter__(self) -> Iterator[Move]:
        nature = self._failure.nature
        if nature in ("environment", "unbuildable"):
            return
        about_sizes = nature in ("shape", "minimum") or (
            self._is_stated and not re.search("None|dtype", self._failure.message)
        )
        yield from () if about_sizes else self._picks()
        if nature not in ("dtype", "type", "none") and not _is_about_rank(self._failure):
            yield from (move for move in self._resizings() if self._is_innocent(move))
        yield from self._picks() if about_sizes else ()

    def _picks(self) -> Iterator[Move]:
        """Other guesses: first the same change for all that allow it, then one at a time."""
        is_of_tensors = self._failure.is_of_tensors or self._failure.nature == "minimum"
        takers: dict[str, list[str]] = {}
        for name, pick in self._choices.picks.items():
            if name in self._frozen or (
                pick.role == "option" and (is_of_tensors or self._failure.nature == "value")
            ):
                continue
            # Only integers decide shapes rightly, as lengths do. A mask of ones would hide `x[mask]`.
            if (
                pick.role != "values"
                or not is_of_tensors
                or ("counting" in pick.labels and self._failure.nature != "dtype")
            ):
                for label in pick.others():
                    takers.setdefault(label, []).append(name)
        together = [dict.fromkeys(each, label) for label, each in takers.items() if len(each) > 1]
        for picks in (*together, *({name: label} for label, each in takers.items() for name in each)):
            yield Move("pick", self._run.plan.picked(picks), {})

    def _resizings(self) -> Iterator[Move]:
        sizes = self.relevant()
        numbers, held = self._failure.numbers, [*self._choices.held]
        given = [each.value for each in self._given]
        axes = [each for each in sizes if each.origin != "constructor"]
        if self._failure.nature in ("minimum", "value"):
            yield from self._scalings(sizes, (2, 4, 16))
            yield from self._pins(
                [(each, value) for each in sizes for value in (*given, 2, *self._tiny(each))]
            )
            return
        if self._is_stated:  # divisibility is the commonest, and a multiple hides less than the divisor does
            yield from self._scalings(
                sizes, [*dict.fromkeys(each for each in (*numbers, *given) if each <= 64)][:6]
            )
        # A layer names the size that it wants, as a rule.
        yield from self._pins(
            [(each, value) for value in numbers if value in (*given, *held) for each in reversed(axes)]
        )
        yield from self._scalings(sizes, [value for value in given if value in numbers][:4], singly=True)
        yield from self._pins(
            [(each, value) for value in (*numbers, *given, *held[:8]) for each in reversed(sizes)]
        )
        yield from self._arrangements(axes)
        yield from self._scalings(
            sizes, [*dict.fromkeys((2, *given, *(each for each in numbers if each <= 64), *_FACTORS))][:12]
        )
        yield from self._pins([(each, value) for each in reversed(sizes) for value in self._solutions(each)])
        spatial = [each.name for each in axes if names.family(each.name) == "spatial"]
        for side in (
            (*given, *held[:8], *numbers, *_IMAGE_SIDES) if len(spatial) > 1 and (held or given) else ()
        ):
            yield self._move("pin", dict.fromkeys(spatial, side))

    def relevant(self) -> list[Size]:
        """The sizes that the failure depends on, as far as its message shows; those that it names first."""
        words = re.findall(r"\w+", self._failure.message + self._failure.site.source)
        if self._failure.numbers and not self._is_stated:
            probes = [
                (each, self._trials.run(self._scaled([each], 2).plan).failure) for each in self._movable
            ]
            found = [
                each for each, other in probes if other is None or other.message != self._failure.message
            ]
            return found or self._movable
        return sorted(self._movable, key=lambda each: each.name not in words)

    def _solutions(self, size: Size) -> Iterator[int]:
        """Values that would make two numbers of the message agree, or that the other sizes add up to."""
        others = [each.value for each in self._choices.sizes.values() if each is not size]
        for got, wanted in itertools.permutations(self._failure.numbers[:5], 2):
            if size.value * wanted % got == 0:
                yield size.value * wanted // got
            if self._choices.held or self._is_stated or abs(wanted - got) == 1:
                yield size.value + wanted - got
        given = [each.value for each in self._given if each is not size]
        yield from (
            math.prod(group) for count in (2, 3) for group in itertools.combinations(given[:5], count)
        )
        yield from (size.value**2, *self._tiny(size))
        if self._is_stated or not self._failure.numbers:
            yield from (value + step for value in others for step in (0, 1, -1))
            yield from (value for a, b in itertools.combinations(others[:7], 2) for value in (a * b, a + b))

    def _tiny(self, size: Size) -> tuple[int, ...]:
        """Many a bug vanishes at 1, so only an integer that may be no size at all is tried there."""
        if size.origin == "unnamed" or self._is_stated:
            return 2, 1
        if size.origin == "axis" and re.search(r"to have 1 channels| and 1x\d+\)", self._failure.message):
            return (1,) if self._choices.held else ()  # a layer with one input
        return (2, 1, 0, -1) if size.origin != "axis" and not self._is_size(size) else ()

    def _is_size(self, size: Size) -> bool:
        is_named = (
            bool(size.tensors) or size.name in self._trials.target.size_names or names.is_size_like(size.name)
        )
        return size.origin != "unnamed" and is_named

    def _pins(self, pairs: Sequence[tuple[Size, int]]) -> Iterator[Move]:
        return (self._move("pin", {size.name: value}) for size, value in pairs if value != size.value)

    def _arrangements(self, axes: Sequence[Size]) -> Iterator[Move]:
        """Several axes at once take the constructor's sizes, as those that are concatenated must."""
        unused = [each.value for each in self._given if not each.tensors and self._is_size(each)]
        groups = (group for count in (2, 3) for group in itertools.combinations(axes, count))
        moves = (
            self._move("pin", {each.name: value for each, value in zip(group, values, strict=True)})
            for group in groups
            for values in itertools.permutations(unused, len(group))
        )
        return itertools.islice(filter(self._is_innocent, moves), _MOST_ARRANGEMENTS)

    def _scalings(
        self, sizes: Sequence[Size], factors: Sequence[int], singly: bool = False
    ) -> Iterator[Move]:
        groups = [[each] for each in reversed(sizes)]
        axes = [each for each in sizes if each.origin != "constructor" and names.family(each.name) != "batch"]
        if not singly:
            groups += [axes[-count:] for count in (2, 3) if len(axes) >= count] + [axes[-3:-1]] * (
                len(axes) > 2
            )
        for factor in factors:
            yield from (self._scaled(group, factor) for group in groups if 1 < factor != group[0].value)

    def _scaled(self, group: Sequence[Size], factor: int) -> Move:
        """Sizes that were made equal grow together."""
        values = {each.value for each in group}
        return self._move(
            "scale", {each.name: each.value * factor for each in self._movable if each.value in values}
        )

    def _move(self, kind: Literal["pin", "scale"], sizes: Mapping[str, int]) -> Move:
        return Move(kind, self._run.plan.sized(sizes), sizes)

    def _is_innocent(self, move: Move) -> bool:
        """Whether a caller may fairly be expected to choose these sizes."""
        sizes, after = self._choices.sizes, {**self._choices.values(), **move.sizes}
        for tensor, shape in self._choices.shapes.items():
            growth = math.prod(
                after[name] / sizes[name].value for name in move.sizes if tensor in sizes[name].tensors
            )
            if growth > 1 and growth * math.prod(shape) > _MOST_ELEMENTS:
                return False
        for name, value in move.sizes.items():
            size = sizes[name]
            if value > _LARGEST or (value < 2 and value not in self._tiny(size)):
                return False
            if self._is_stated:
                continue
            if move.kind == "pin" and not self._may_pin(size, value):
                return False
            newly = [
                each for each in sizes.values() if after[each.name] == value and each.value != size.value
            ]
            if not all(self._may_equal(size, other, value) for other in newly):
                return False
        return True

    def _may_pin(self, size: Size, value: int) -> bool:
        target = self._trials.target
        if size.origin == "constructor" and self._is_size(size):
            return value in target.stated_sizes or (value == 2 and self._failure.nature == "minimum")
        if size.namesake is not None:
            return value % self._choices.sizes[size.namesake].value == 0
        if not size.is_free_axis or any(each.value == value for each in self._given):
            return True
        is_hard_coded = value > 4 and value in target.literals and value not in self._choices.held
        return names.family(size.name) != "batch" and not is_hard_coded

    def _may_equal(self, size: Size, other: Size, value: int) -> bool:
        if any(each.origin != "axis" and not self._is_size(each) for each in (size, other)):
            return True
        if size.is_free_axis and other.is_free_axis:
            is_image = {names.family(size.name), names.family(other.name)} == {"spatial"}
            is_given = value in (
                *self._choices.held,
                *(each.value for each in self._given if not each.tensors),
            )
            return is_image if size.tensors & other.tensors else is_given
        axis, given = (size, other) if size.origin == "axis" else (other, size)
        if axis.origin != "axis":
            return "argument" in (size.origin, other.origin)
        return (
            not axis.tensors & given.tensors
            and axis.namesake is None
            and names.may_stand_for(axis.name, given.name)
        )


def _is_about_rank(failure: Failure) -> bool:
    """Whether no size could help."""
    if ranks := re.search(r"expected [^\[]*\[([^\]*.]*)\], got \w+\[([^\]]*)\]", failure.message):
        return len(ranks[1].split()) != len(ranks[2].split())
    return bool(
        re.search(
            r"Dimension out of range|too many indices|number of dim|\d-?[Dd] (input|tensor)", failure.message
        )
    )
