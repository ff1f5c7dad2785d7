"""The record of one run: steps that become FX nodes once the run has proved faithful."""

import contextlib
import enum
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol, TypeVar, cast

from fx_passes._live.facts import Fact
from fx_passes._live.places import Place
from fx_passes._runtime.targets import keep
from fx_passes._sandbox.code.sites import current_site
from tensorlike._internal import Site

# Besides FX's opcodes: a read of the model's state, whose target is a place, and of what no graph can read.
READ, OUTSIDE = "read", "outside"
WATCH = "watch"  # checks facts about that state, after which the graph reads it anew
OPEN, ROUND, CLOSE, END = "open", "round", "close", "end"  # of a scope
_Result = TypeVar("_Result")
_NESTS: tuple[type[object], ...] = (tuple, list, dict, slice)
_VARIES: "operator.attrgetter[bool]" = operator.attrgetter("varies")


class Role(enum.Enum):
    LOOKUP = enum.auto()  # reads a size or computes with one; left out unless something uses it
    OPERATION = enum.auto()
    EFFECT = enum.auto()  # must run even if nothing uses its result
    GUARD = enum.auto()


class Step:
    """A future node. Its arguments are nests of literals and other steps."""

    __slots__ = ("args", "is_typed", "kwargs", "modules", "name", "op", "role", "site", "target", "varies")

    def __init__(
        self,
        op: str,
        target: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        role: Role,
        site: Site,
    ) -> None:
        self.op = op
        self.target: object = target
        self.args = args
        self.kwargs = kwargs
        self.role = role
        self.site = site
        self.name: str | None = None  # how messages refer to it
        self.is_typed = True  # whether, as a number, it is an int on every call or a float on every call
        self.modules: tuple[tuple[str, type[object]], ...] = ()
        self.varies: bool = op == "placeholder" or any(map(_VARIES, self.inputs()))  # between calls

    @property
    def place(self) -> Place:
        """What a READ reads."""
        assert isinstance(self.target, Place)
        return self.target

    @property
    def receiver(self) -> "Step | None":
        """The first argument, if that is a step."""
        first = self.args[0] if self.args else None
        return first if isinstance(first, Step) else None

    @property
    def cases(self) -> list[list[Fact]]:
        """What a WATCH checks: that all the facts of any one case hold."""
        return cast(list[list[Fact]], self.kwargs["cases"])

    def using(self, table: "Table") -> "Step":
        """A copy with other operands."""
        args, kwargs = substituted((self.args, self.kwargs), table)
        step = Step(self.op, self.target, args, kwargs, self.role, self.site)
        step.name, step.modules = self.name, self.modules
        return step

    def inputs(self) -> Iterator["Step"]:
        found, pending = [], [*self.args, *self.kwargs.values()]
        while pending:
            value = pending.pop()
            if type(value) is Step:
                found.append(value)
            elif type(value) is tuple or type(value) is list:
                pending += value
            elif type(value) is dict:
                pending += value.values()
            elif type(value) is slice:
                pending += (value.start, value.stop, value.step)
        return iter(found)


class Table(Protocol):
    """Gives a value for each step."""

    def __getitem__(self, step: Step, /) -> object: ...


def substituted(value: object, table: Table) -> Any:
    """A nest of arguments, with what the table gives for each step in it."""
    if type(value) is Step:
        return table[value]
    if type(value) is tuple or type(value) is list:
        parts = list(value)
        for position, part in enumerate(parts):  # this runs for each argument of each node
            if type(part) is Step:
                parts[position] = table[part]
            elif type(part) in _NESTS:
                parts[position] = substituted(part, table)
        return parts if type(value) is list else tuple(parts)
    if type(value) is dict:
        return dict(zip(value, substituted([*value.values()], table), strict=True)) if value else {}
    if type(value) is slice:
        return slice(*substituted((value.start, value.stop, value.step), table))
    return value


class StepLog:
    """The steps of one recorded run, in order."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.modules: tuple[tuple[str, type[object]], ...] = ()  # the submodules now running, outermost first
        self._site: Site | None = None
        self.epoch = 0  # how often a tensor's shape or type has been changed in place
        self._lookups: dict[tuple[object, ...], Step] = {}

    def site(self) -> Site:
        return self._site or current_site()

    def seen_from(self, frame: FrameType, function: Callable[..., _Result], *args: object) -> _Result:
        """Calls a function that works for `frame`, and spares it the search for the site."""
        outer = self._site
        self._site = outer or current_site(frame)
        try:
            return function(*args)
        finally:
            self._site = outer

    @contextlib.contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """For the steps that no running line causes, such as those before and after the model runs."""
        outer, self._site = self._site, site
        try:
            yield
        finally:
            self._site = outer

    def add(
        self,
        op: str,
        target: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        role: Role = Role.OPERATION,
    ) -> Step:
        step = Step(op, target, args, kwargs or {}, role, self.site())
        step.modules = self.modules
        self.steps.append(step)
        return step

    def call(self, target: object, *args: object, role: Role = Role.OPERATION) -> Step:
        """Adds a call of a function, or of the method that `target` names."""
        return self.add(
            "call_method" if isinstance(target, str) else "call_function", target, args, None, role
        )

    def item(self, container: Step, key: object) -> Step:
        return self.call(operator.getitem, container, key, role=Role.LOOKUP)

    def lookup(self, target: object, *args: object) -> Step:
        """Like `call`, for a result that is the same whenever it is asked for."""
        key = (self.epoch, target, *[arg if type(arg) is Step else _identity(arg) for arg in args])
        if key not in self._lookups:
            self._lookups[key] = self.call(target, *args, role=Role.LOOKUP)
        return self._lookups[key]

    def forget_lookups(self) -> None:
        self.epoch += 1

    def finish(self, output: Step, without: Collection[Step] = ()) -> list[Step]:
        """The steps of the graph."""
        return with_keeps(
            without_unused([*(s for s in self.steps if s is not output and s not in without), output])
        )


def without_unused(steps: list[Step]) -> list[Step]:
    """Leaves out the lookups that nothing uses."""
    used: set[Step] = set()
    backwards = []
    for step in reversed(steps):
        if step.role is not Role.LOOKUP or step in used:
            backwards.append(step)
            used.update(step.inputs())
    return backwards[::-1]


def with_keeps(steps: list[Step]) -> list[Step]:
    """Makes the steps that have an effect safe from dead-code elimination."""
    feeds_output = {steps[-1]}  # not through guards, which a pass may remove
    backwards = []
    for step in reversed(steps):
        if step.role is Role.EFFECT and step not in feeds_output:
            backwards.append(Step("call_function", keep, (step,), {}, Role.GUARD, step.site))
            backwards[-1].modules = step.modules
            feeds_output.add(step)
        backwards.append(step)
        if step in feeds_output:
            feeds_output.update(step.inputs())
    return backwards[::-1]


def _identity(value: object) -> object:
    """A key that tells 1 from 1.0 and True."""
    if type(value) is tuple or type(value) is list:
        return (type(value), *map(_identity, value))
    return value if type(value) is Step else repr(value)


def _meanings(
    steps: list[Step], given: Mapping[Step, object], table: dict[object, int], known: dict[Step, object]
) -> dict[Step, object]:
    """A key for each step, equal for those that compute the same, in any log that uses this `table`."""
    meanings: dict[Step, object] = {}
    for step in steps:
        content = given.get(step) or (
            step.op,
            step.target,
            repr(substituted((step.args, step.kwargs), meanings)),
        )
        meanings[step] = known[step] if step in known else (Ellipsis, table.setdefault(content, len(table)))
    return meanings


def first_difference(ours: list[Step], theirs: list[Step]) -> Step | None:
    """The first step at which two runs did something else."""
    positions: dict[Step, object] = {
        step: (Ellipsis, index) for steps in (ours, theirs) for index, step in enumerate(steps)
    }

    def content(step: Step) -> tuple[object, ...]:
        return step.op, step.target, repr(substituted((step.args, step.kwargs), positions))

    # Both end with the output, so lists of different lengths differ before the shorter one ends.
    pairs = zip(ours, theirs, strict=False)
    return next((other for one, other in pairs if content(one) != content(other)), None)


def same_use_of_inputs(
    ours: list[Step], theirs: list[Step], values: dict[Step, int], stored: dict[Step, object], kept: set[Step]
) -> bool:
    """Whether two runs agree in all that depends on an input, and in the steps that are `kept`.

    Steps with equal `values` count as one. `stored` maps their reads to the arguments that we stored there.
    """
    table: dict[object, int] = {}
    first = _meanings(ours, values, table, {})
    second = _meanings(theirs, values, table, {step: substituted(arg, first) for step, arg in stored.items()})
    one, other = (
        [meaning for step, meaning in meanings.items() if step.varies or step.op == "output" or step in kept]
        for meanings in (first, second)
    )
    return one == other
