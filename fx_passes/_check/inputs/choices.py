"""The sizes and options of one call.

Whatever makes an argument asks `Choices` for each decision, and gets the first answer unless the plan holds
another. So a call is made again from its plan, and its record says what else could be tried.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import nn

from fx_passes._check.findings import GIVE_EXAMPLE
from fx_passes._check.inputs import names

# Where a size comes from: an annotation's named or unnamed axis, an integer that the function or a
# constructor requires, the default of such an integer, or the user's example.
Origin: TypeAlias = Literal["axis", "unnamed", "argument", "constructor", "default", "example"]
# An "option" is a case that the signature promises to handle. The others are our guesses.
Role: TypeAlias = Literal["option", "guess", "values"]

_ROOMY = 64  # for a limit such as `max_len`, which every other size must stay under


class CannotBuild(Exception):
    """No argument can be made."""

    def __init__(self, reason: str, remedy: str = GIVE_EXAMPLE) -> None:
        super().__init__(reason)
        self.remedy = remedy


class UnfitSizes(ValueError):
    """An annotation or a layer has no shape at these sizes, as `d/2` has none when `d` is odd."""


class Plan(NamedTuple):
    """The decisions that differ from the first answers."""

    sizes: Mapping[str, int]
    picks: Mapping[str, str]

    def sized(self, sizes: Mapping[str, int]) -> "Plan":
        return Plan({**self.sizes, **sizes}, self.picks)

    def picked(self, picks: Mapping[str, str]) -> "Plan":
        return Plan(self.sizes, {**self.picks, **picks})

    @property
    def key(self) -> object:
        return frozenset(self.sizes.items()), frozenset(self.picks.items())


@dataclasses.dataclass
class Size:
    """A size that was chosen."""

    name: str
    value: int
    origin: Origin
    tensors: set[str] = dataclasses.field(default_factory=set)  # the inputs that have it as an axis
    namesake: str | None = None  # the constructor's argument that it was taken for
    image: int | None = None  # of a height or a width, the size of image that the constructor was given

    @property
    def is_free_axis(self) -> bool:
        """Whether the annotations let a caller choose it, as far as we can tell."""
        return self.origin == "axis" or (self.origin == "argument" and bool(self.tensors))

    @property
    def is_fixed(self) -> bool:
        return self.origin in ("default", "example")


class Pick(NamedTuple):
    """A choice among alternatives."""

    labels: tuple[str, ...]
    label: str
    role: Role
    in_constructor: bool

    @property
    def is_of_integers(self) -> bool:
        """Whether it is about the elements of an integer tensor whose range nothing states."""
        return "counting" in self.labels

    def others(self) -> list[str]:
        return [label for label in self.labels if label != self.label]


class Primes:
    """Gives each name of one function its own prime, the same in every call.

    No two products of different primes are equal, so sizes that are mixed up fail to fit.
    """

    def __init__(self, avoided: Iterable[int]) -> None:
        self.given: dict[str, int] = {}
        self._avoided: set[int] = set(avoided)

    def of(self, name: str, avoided: Iterable[int], least: int = 3) -> int:
        if name not in self.given:
            taken = {*self._avoided, *avoided, *self.given.values()}
            odd = (number for number in itertools.count(least | 1, 2) if number not in taken)
            self.given[name] = next(n for n in odd if all(n % k for k in range(3, math.isqrt(n) + 1, 2)))
        return self.given[name]


class Choices:
    """Answers from a plan, and keeps a record."""

    def __init__(self, plan: Plan, primes: Primes) -> None:
        self.plan = plan
        self.primes = primes
        self.sizes: dict[str, Size] = {}
        self.picks: dict[str, Pick] = {}
        self.shapes: dict[str, list[int]] = {}  # of the tensors so far
        self.batched: set[str] = set()  # the tensors that have a `*name`
        self.tensors_of_self: set[str] = set()  # those that went to the constructor
        self.batch_name: str | None = None  # the first such name
        self.doubts: list[str] = []  # what was made up without an annotation to go by
        self.has_stated_indices = False  # whether the Spec of an integer tensor gives its range
        self.has_zero_default = False  # whether a size is 0 by default, so that a layer may be empty
        self.in_constructor = False
        self.attributes: dict[str, int] = {}  # the integer attributes of the objects that were built
        self.held: dict[int, None] = {}  # those integers, and the sizes of the objects' tensors
        self.work = 0  # about how many elements were made

    def pick(self, name: str, labels: Sequence[str], role: Role) -> int:
        """The index of the alternative to take."""
        if len(labels) == 1:
            return 0
        wanted = self.plan.picks.get(name)
        index = labels.index(wanted) if wanted in labels else 0
        self.picks[name] = Pick(tuple(labels), labels[index], role, self.in_constructor)
        return index

    def size(self, name: str, origin: Origin, first: int | None = None) -> int:
        """The value of a size. Unless the plan has one, it is `first`, or else a prime."""
        if name not in self.sizes:
            if first is None:
                is_limit = origin != "axis" and names.family(name) == "limit"
                taken = [*self.held, *self.values().values()]
                first = self.primes.of(name, taken, _ROOMY if is_limit else 3)
            self.sizes[name] = Size(name, self.plan.sizes.get(name, first), origin)
        return self.sizes[name].value

    def axis(self, name: str, tensor: str) -> int:
        """The size of a named axis, which is that of an argument or an attribute of that name, if any."""
        if name not in self.sizes:
            given = [each.name for each in self.sizes.values() if each.origin in ("constructor", "default")]
            twin = names.namesake(name, given)
            attribute = name if name in self.attributes else names.namesake(name, self.attributes)
            first = self.attributes.get(attribute or "") if twin is None else self.sizes[twin].value
            self.size(name, "axis", first)
            self.sizes[name].namesake = twin
        self.sizes[name].tensors.add(tensor)
        return self.sizes[name].value

    def note_sides(self, axes: Sequence[str]) -> None:
        """A model that is made for one `image_size` gets that as the height and the width."""
        image = next((each.value for each in self.sizes.values() if names.is_image_size(each.name)), None)
        for side in names.sides_among(axes) if image is not None else ():
            if side not in self.sizes:
                self.size(side, "axis", image)
                self.sizes[side].image = image

    def fix(self, sizes: Mapping[str, object]) -> None:
        """Takes the sizes that the user's example has, with a tuple for each `*name`."""
        for name, size in sizes.items():
            if isinstance(size, tuple):
                name = name.lstrip("*#")
                self.fix({f"{name}[{index}]": each for index, each in enumerate(size)})
                self.picks[f"rank of {name}"] = Pick((str(len(size)),), str(len(size)), "option", False)
            elif isinstance(size, int):
                self.size(name, "example", size)

    def has_only_stated_indices(self) -> bool:
        return self.has_stated_indices and not any(pick.is_of_integers for pick in self.picks.values())

    def doubt_batches_of_records(self) -> None:
        """A record's `*batch` is for all its users, and each may take only some of its forms."""
        holders = {path.rpartition(".")[0] for path in self.shapes}
        rank = self.picks.get(f"rank of {self.batch_name}")
        if any("." in path for path in self.batched) and (len(holders) > 1 or (rank and rank.label != "1")):
            self.doubts.append("nothing says which batch axes a record has here")

    def are_named_apart(self, sizes: Iterable[Size]) -> bool:
        """Whether some are axes of a constructor and the others of a method, which share no names."""
        return len({size.tensors <= self.tensors_of_self for size in sizes if size.tensors}) > 1

    def values(self) -> dict[str, int]:
        return {name: size.value for name, size in self.sizes.items()}

    def learn(self, built: object) -> None:
        """Notes the sizes that an object holds, since the axes of the inputs may have to match them."""
        own = getattr(built, "__dict__", {})
        configs = [value for name, value in own.items() if dataclasses.is_dataclass(value) or "conf" in name]
        for holder in (built, *configs):
            for name, value in getattr(holder, "__dict__", {}).items():
                if type(value) is int and value > 1 and not name.startswith("_"):
                    self.attributes.setdefault(name, value)
                    self.held[value] = None
        for module in [built] if isinstance(built, nn.Module) else own.values():
            if isinstance(module, nn.Module):
                for tensor in itertools.chain(module.parameters(), module.buffers()):
                    if not nn.parameter.is_lazy(tensor):
                        self.held |= dict.fromkeys(size for size in reversed(tensor.shape) if size > 1)
                        self.work += tensor.numel() // 8  # for using them
