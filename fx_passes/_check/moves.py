"""What to try after a failure: other values, other guesses and other sizes, the likeliest first."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from fx_passes._check.fairness import Fairness
from fx_passes._check.inputs import names
from fx_passes._check.inputs.choices import Choices, Pick, Plan, Size
from fx_passes._check.running.failures import Failure, essence
from fx_passes._check.running.trial import Run, Trials

# A "pin" gives sizes one exact value, and a "split" the one that a reshape asks for. A "scale" makes larger
# multiples, and a "shrink" gets under a limit.
Kind: TypeAlias = Literal["pick", "pin", "split", "scale", "shrink"]

_IMAGE_SIDES = (28, 32, 64, 84, 224)
_LARGEST_SIZE: int = 2**14
_LARGEST_FACTOR = 64
_FEW_ELEMENTS: int = 2**13
_MOST_ELEMENTS: int = 2**22
_MOST_ARRANGEMENTS = 60
_ABOUT_SIZES = r"\d|shape|size|len\(|divisi|multiple|%|[<>]"
_ABOUT_SPLITS = r"is invalid for input of size|can't divide|don't multiply up|Shape mismatch, \d"
_OF_ONE_INPUT = r"to have 1 channels| and 1x\d+\)|hidden\S* size \(1,"
_ABOUT_RANK = r"Dimension out of range|too many indices|[Nn]umber of dim|\d-?[Dd] (input|tensor)|and stride"


class Move(NamedTuple):
    """A change of plan."""

    kind: Kind
    plan: Plan
    sizes: Mapping[str, int]
    is_long_shot: bool = False  # slow and seldom needed, so a search that stops short of it still counts


class Moves:
    """The moves from one failed run. None of them changes what is `frozen`."""

    def __init__(self, trials: Trials, run: Run, failure: Failure, frozen: frozenset[str]) -> None:
        self._trials = trials
        self._run = run
        self._failure = failure
        self._frozen = frozen
        self._choices: Choices = run.choices
        self._fairness = Fairness(trials.target, run.choices)
        self._is_stated: bool = failure.nature == "rejected"  # so whatever satisfies the code is right
        sizes = run.choices.sizes.values()
        self._movable: list[Size] = [each for each in sizes if not each.is_fixed and each.name not in frozen]
        self._given: list[int] = [each.value for each in self._fairness.given]

    def __iter__(self) -> Iterator[Move]:
        nature, message = self._failure.nature, self._failure.message
        if nature in ("environment", "unbuildable"):
            return
        is_about_sizes = nature in ("shape", "minimum") or (
            self._is_stated and re.search(_ABOUT_SIZES, message + self._failure.site.source) is not None
        )
        yield from () if is_about_sizes else self._picks()
        is_sizeless = nature in ("dtype", "type", "none") or self._failure.is_of_names
        sizes = [] if is_sizeless or _is_about_rank(message) else self._relevant()
        slow: list[Move] = []
        for move in filter(self._is_fair, self._resizings(sizes) if sizes else ()):
            if self._is_stated or self._largest_after(move) <= max(
                _FEW_ELEMENTS, 8 * self._largest_after(None)
            ):
                yield move
            else:
                slow.append(move)
        yield from self._picks() if is_about_sizes else ()
        for move in itertools.chain(slow, filter(self._is_fair, self._long_shots(sizes))):
            yield move._replace(is_long_shot=True)

    def _picks(self) -> Iterator[Move]:
        """The options that the failure names, one change for all guesses that allow it, then each alone."""
        picks = self._choices.picks
        takers: dict[tuple[bool, str], list[str]] = {}
        for name, pick in picks.items():
            for label in pick.others() if name not in self._frozen and self._may_help(pick) else ():
                takers.setdefault((pick.role == "option", label), []).append(name)
        words: list[str] = re.findall(r"\w+", f"{self._failure.message} {self._failure.condition}")
        changes = [
            (is_option, dict.fromkeys(group, label))
            for (is_option, label), each in takers.items()
            for group in [each, *([name] for name in each if len(each) > 1)]
        ]

        def rank(change: tuple[bool, dict[str, str]]) -> tuple[bool, bool]:
            is_option, group = change
            is_named = is_option and all(name.rpartition(".")[2] in words for name in group)
            return not is_named, is_option == (len(group) > 1)  # all options at once make a monster

        for _, group in sorted(changes, key=rank):
            yield Move("pick", self._run.plan.picked(group), {})

    def _may_help(self, pick: Pick) -> bool:
        nature = self._failure.nature
        if pick.role == "option":
            return nature in ("rejected", "none", "other")
        if pick.role == "values" and self._failure.is_of_names:
            return False
        if pick.role == "values" and self._failure.is_of_tensors:
            # Only integers decide shapes rightly, as lengths do. A mask of ones would hide `x[mask]`.
            return pick.is_of_integers and nature != "dtype"
        return True

    def _resizings(self, sizes: Sequence[Size]) -> Iterator[Move]:
        numbers, given, held = self._failure.numbers, self._given, [*self._choices.held]
        axes = [each for each in sizes if each.origin != "constructor"]
        factors = [*dict.fromkeys(each for each in [*numbers, *given] if each <= _LARGEST_FACTOR)]
        if self._failure.nature in ("minimum", "value"):
            yield from self._scalings(sizes, (2, 4, 16))
            yield from self._shrinkings(sizes)
            yield from self._pins(axes, given)
            yield from (move for each in sizes for move in self._pins([each], self._tiny(each)))
            return
        yield from self._shrinkings(axes if held or given or self._is_stated else [])
        # Divisibility is the commonest precondition, and a multiple hides less than the divisor does.
        yield from self._scalings(sizes, factors[:6] if self._is_stated else ())
        if re.search(_ABOUT_SPLITS, self._failure.message):
            yield from self._exact_splits(sizes)
            ours = [each.value for each in self._movable if each.is_free_axis]
            yield from self._scalings(sizes, [each for each in factors if each not in ours][:3], singly=True)
        yield from self._pins(axes, [each for each in numbers if each in [*given, *held]])
        yield from self._scalings(sizes, [each for each in given if each in numbers][:4], singly=True)
        yield from self._pins(sizes, [*numbers, *given, *held[:8]])
        yield from self._arrangements(axes)
        yield from self._scalings(sizes, (2, 4, *(each for each in factors[:8] if each < 16), 8))
        yield from (move for each in reversed(sizes) for move in self._pins([each], self._solutions(each)))
        yield from self._squares(axes, [*given, *held[:8], *numbers])

    def _exact_splits(self, sizes: Sequence[Size]) -> Iterator[Move]:
        """A last axis may be made for one split, as 784 is for `view(-1, 28, 28)`."""
        message = self._failure.message
        written = re.search(r"(?:shape '\[|Provided sizes \[|Additional info: {)(.*?)[\]}]", message)
        wanted = [int(each) for each in re.findall(r"(?<![\w'])-?\d+", written[1] if written else "")]
        count = None if -1 in wanted else re.search(r"input of size ([1-9]\d*)", message)
        ours = [each.value for each in self._movable if each.is_free_axis]
        constants = [each for each in wanted if each > 1 and each not in ours]
        ends = [shape[-1] for shape in self._choices.shapes.values() if len(shape) > 1]
        for size in sizes if len(constants) > 1 else ():
            if (
                size.is_free_axis
                and size.value in ends
                and names.family(size.name) not in ("batch", "spatial")
            ):
                value = math.prod(wanted) * size.value // int(count[1]) if count else math.prod(constants)
                yield self._move("split", {size.name: value})

    def _long_shots(self, sizes: Sequence[Size]) -> Iterator[Move]:
        factors = [each for each in [*self._failure.numbers, *self._given] if 16 <= each <= _LARGEST_FACTOR]
        yield from self._squares([each for each in sizes if each.origin == "axis"], _IMAGE_SIDES)
        yield from self._scalings(sizes, [*dict.fromkeys((16, 32, *factors))][:6])

    def _squares(self, axes: Sequence[Size], sides: Sequence[int]) -> Iterator[Move]:
        """A model may be made for one size of image."""
        spatial = [each.name for each in axes if names.family(each.name) == "spatial"]
        is_possible = len(spatial) > 1 and (self._choices.held or self._given)
        return (self._move("pin", dict.fromkeys(spatial, side)) for side in sides if is_possible)

    def _relevant(self) -> list[Size]:
        """The sizes that the failure depends on, as far as it shows. The likeliest come last."""
        failure, sizes = self._failure, self._movable
        if failure.nature == "value":  # whose message depends on the elements
            is_stated = self._choices.has_only_stated_indices()  # and so they must fit at every size
            return [each for each in sizes if not (is_stated and each.is_free_axis)]
        if failure.numbers and not self._is_stated:
            return [each for each in sizes if self._matters(each)] or sizes
        words = re.findall(r"\w+", failure.message + failure.site.source)
        return sorted(sizes, key=lambda each: each.name in words)

    def _matters(self, size: Size) -> bool:
        other = self._trials.run(self._scaled([size], 2).plan).failure
        failure = self._failure
        return other is None or (other.site, essence(other.message)) != (
            failure.site,
            essence(failure.message),
        )

    def _solutions(self, size: Size) -> Iterator[int]:
        """Values that would make two numbers of the message agree, or that the other sizes add up to."""
        for got, wanted in itertools.permutations(self._failure.numbers[:5], 2):
            if size.value * wanted % got == 0:
                yield size.value * wanted // got
            yield size.value + wanted - got
        given = [each for each in self._given if each != size.value][:5]
        yield from (math.prod(group) for count in (2, 3) for group in itertools.combinations(given, count))
        yield from (size.value**2, *self._tiny(size))
        if self._is_stated or not self._failure.numbers:
            others = [each.value for each in self._choices.sizes.values() if each is not size]
            yield from (value + step for value in others for step in (0, 1, -1))
            yield from (value for a, b in itertools.combinations(others[:7], 2) for value in (a * b, a + b))

    def _tiny(self, size: Size) -> tuple[int, ...]:
        """Many a bug vanishes at 1, so only an integer that may be no size at all is tried there."""
        if size.origin == "unnamed" or self._is_stated:
            return 2, 1
        if size.origin == "axis" and re.search(_OF_ONE_INPUT, self._failure.message):
            return (1,) if self._choices.held else ()  # a layer with one input
        return (2, 1, 0, -1) if size.origin != "axis" and not self._fairness.is_size(size) else ()

    def _pins(self, sizes: Sequence[Size], values: Iterable[int]) -> Iterator[Move]:
        pairs = ((size, value) for value in values for size in reversed(sizes) if value != size.value)
        return (self._move("pin", {size.name: value}) for size, value in pairs)

    def _arrangements(self, axes: Sequence[Size]) -> Iterator[Move]:
        """Several axes at once take the constructor's sizes, as those that are concatenated must."""
        unused = [
            each.value for each in self._fairness.given if not each.tensors and self._fairness.is_size(each)
        ]
        moves = (
            self._move("pin", {each.name: value for each, value in zip(group, values, strict=True)})
            for count in (2, 3)
            for group in itertools.combinations(axes, count)
            for values in itertools.permutations(unused, count)
        )
        return itertools.islice(filter(self._is_fair, moves), _MOST_ARRANGEMENTS)

    def _shrinkings(self, sizes: Sequence[Size]) -> Iterator[Move]:
        """A limit, as on the length of a sequence, lets 3 and an even size through. Luck lets only one."""
        free = [each for each in (4, 2, 6) if each not in self._choices.values().values()][:2]
        for size in (each for each in sizes if each.value > 3):
            if size.origin != "axis" or self._trials.run(
                self._run.plan.sized({size.name: 3})
            ).is_further_than(self._run):
                yield from (self._move("shrink", {size.name: value}) for value in free)

    def _scalings(
        self, sizes: Sequence[Size], factors: Sequence[int], singly: bool = False
    ) -> Iterator[Move]:
        groups = [[each] for each in reversed(sizes)]
        axes = [each for each in self._movable if each.origin != "constructor"]
        axes = [each for each in axes if names.family(each.name) != "batch"]
        if not singly:  # the sides of an image or a volume, with its channels first or last
            # A message names only the first side that does not fit.
            sides = (axes[-2:], axes[-3:], axes[-3:-1])
            groups += [group for group in sides if len(group) > 1 and any(each in sizes for each in group)]
        return (
            self._scaled(group, each) for each in factors for group in groups if 1 < each != group[0].value
        )

    def _scaled(self, group: Sequence[Size], factor: int) -> Move:
        """Sizes that were made equal grow together."""
        equal = [each for each in self._movable if any(each.value == size.value for size in group)]
        return self._move("scale", {each.name: each.value * factor for each in equal})

    def _move(self, kind: Kind, sizes: Mapping[str, int]) -> Move:
        return Move(kind, self._run.plan.sized(sizes), sizes)

    def _largest_after(self, move: Move | None) -> float:
        """About how many elements the largest input would have."""
        changes = [(self._choices.sizes[name], value) for name, value in (move.sizes if move else {}).items()]
        counts = (
            math.prod([*shape, *(value / size.value for size, value in changes if tensor in size.tensors)])
            for tensor, shape in self._choices.shapes.items()
        )
        return max(counts, default=0)

    def _is_fair(self, move: Move) -> bool:
        changes = [(self._choices.sizes[name], value) for name, value in move.sizes.items()]
        if any(
            value > _LARGEST_SIZE or (value < 2 and value not in self._tiny(size)) for size, value in changes
        ):
            return False
        if self._largest_after(move) > max(_MOST_ELEMENTS, self._largest_after(None)):
            return False
        is_fixable = move.kind != "pin" or all(self._fairness.may_fix(size, value) for size, value in changes)
        return self._is_stated or (is_fixable and self._fairness.has_no_coincidence(move.sizes))


def _is_about_rank(message: str) -> bool:
    """Whether no size could help."""
    if ranks := re.search(r"expected [^\[]*\[([^\]*]*)\], got \w+\[([^\]]*)\]", message):
        return "..." not in ranks[1] and len(ranks[1].split()) != len(ranks[2].split())
    return re.search(_ABOUT_RANK, message) is not None
