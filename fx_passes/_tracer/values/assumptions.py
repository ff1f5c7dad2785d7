"""Turns the decisions that Python takes from the example into guards, each the weakest that will do."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx.graph import magic_methods

from fx_passes._tracer.values.steps import OUTSIDE, Role, Step, StepLog
from tensorlike import Spec
from tensorlike._internal import Origin, Site, _nodes

Comparison = Callable[[float, float], bool]

ADD_TO_ALSO = "to serve such a call too, add its arguments to `also` of fx_passes.trace"

_COMPARISONS: tuple[Comparison, ...] = (
    operator.eq,
    operator.ne,
    operator.lt,
    operator.ge,
    operator.gt,
    operator.le,
)
_OPPOSITE: dict[object, Comparison] = {
    compare: _COMPARISONS[at ^ 1] for at, compare in enumerate(_COMPARISONS)
}
MIRRORED: dict[object, Comparison] = dict(
    zip(_COMPARISONS, _COMPARISONS[:2] + _COMPARISONS[4:] + _COMPARISONS[2:4], strict=True)
)
_SYMBOLS: dict[object, str] = {
    operator.is_: "is",
    operator.is_not: "is not",
    **{
        getattr(operator, name): form[3:-3]
        for name, form in magic_methods.items()
        if form.startswith("{} ") and hasattr(operator, name)
    },
}


def describe(value: object, depth: int = 4) -> str:
    """Roughly the Python that computes a step, for messages."""
    if (type(value) is tuple or type(value) is list) and any(type(part) in (Step, slice) for part in value):
        return f"({', '.join(describe(part, depth - 1) for part in value)})"
    if type(value) is slice:
        ends = (value.start, value.stop, value.step)
        return ":".join("" if end is None else describe(end, depth - 1) for end in ends).removesuffix(":")
    if type(value) is not Step:
        return repr(value)
    if value.name or value.op in ("placeholder", "get_attr", "call_module", OUTSIDE):
        return value.name or str(value.target).lstrip("*") + ("(...)" if value.op == "call_module" else "")
    if depth <= 0:
        return "..."
    parts = [describe(arg, depth - 1) for arg in value.args[:2]]
    for position, arg in enumerate(value.args[:2]):
        if type(arg) is Step and arg.target in _SYMBOLS and parts[position] != "...":
            parts[position] = f"({parts[position]})"
    if value.target in _SYMBOLS:
        return f" {_SYMBOLS[value.target]} ".join(parts)
    if value.target is bool:
        return describe(value.args[0], depth)
    if value.target is getattr:
        return f"{parts[0]}.{value.args[1]}"
    if value.target is operator.getitem:
        return f"{parts[0]}[{parts[1]}]"
    if value.target is operator.not_:
        return f"not {parts[0]}"
    if value.op == "call_method":
        return f"{parts[0]}.{value.target}({'...' if len(parts) > 1 else ''})"
    return f"{getattr(value.target, '__name__', 'call')}({parts[0] if len(parts) == 1 else '...'})"


@dataclasses.dataclass
class _SpecParts:
    """What one `match` guard says about a tensor."""

    sizes: dict[int, int] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def text(self, rank: int | None) -> str:
        if rank is not None:
            axes = [self.sizes.get(axis, self.sizes.get(axis - rank, "_")) for axis in range(rank)]
        else:
            front = range(max([-1, *self.sizes]) + 1)
            back = range(min([0, *self.sizes]), 0)
            axes = [*(self.sizes.get(i, "_") for i in front), "...", *(self.sizes.get(i, "_") for i in back)]
        return _spec_text(" ".join(map(str, axes)), **self.options)


@functools.lru_cache(maxsize=1024)
def _spec_text(shape: str, dtype: torch.dtype | None = None, device: torch.device | None = None) -> str:
    return str(Spec(shape, dtype=dtype, device=device))


class Learnt(NamedTuple):
    """What the assumptions so far have established."""

    known: dict[Step, object]
    bounds: dict[Step, tuple[float, float]]
    said: set[tuple[object, ...]]
    provisional: set[tuple[object, ...]]


class Assumptions:
    """Adds assumptions to a log of steps, and keeps what they have established."""

    def __init__(self, log: StepLog) -> None:
        self.log = log
        self.pins: dict[Site, str] = {}  # sizes of inputs that had to be fixed
        self.known: dict[Step, object] = {}
        self._bounds: dict[Step, tuple[float, float]] = {}
        self._axes: dict[Step, tuple[Step, int | None, int]] = {}  # tensor, axis (None: the rank), epoch
        self._said: set[tuple[object, ...]] = set()
        self._provisional: set[tuple[object, ...]] = set()
        self._open: tuple[Step, _SpecParts, int] | None = (
            None  # the latest `match`, which may take more facts
        )

    def rank_step(self, tensor: Step) -> Step:
        return self._measure(self.log.lookup("dim", tensor), tensor, None, self.log.epoch)

    def size_step(self, tensor: Step, shape: Step, axis: int, epoch: int) -> Step:
        """One entry of `shape`, which was read from `tensor` in `epoch`."""
        return self._measure(self.log.lookup(operator.getitem, shape, axis), tensor, axis, epoch)

    def _measure(self, step: Step, tensor: Step, axis: int | None, epoch: int) -> Step:
        self._axes.setdefault(step, (tensor, axis, epoch))
        self._bounds.setdefault(step, (0, math.inf))
        return step

    def is_size(self, step: Step) -> bool:
        """Whether this was computed from sizes alone, and not from the values in a tensor."""
        while step.role is Role.LOOKUP and step not in self._axes and step.target is not getattr:
            step = next(step.inputs(), step)
            if not step.args:
                break
        return step.role is Role.LOOKUP

    def is_of_ranks(self, step: Step) -> bool:
        """Whether this was computed from ranks alone."""
        if step in self._axes or step.target is len:
            return step.role is Role.LOOKUP if step.target is len else self._axes[step][1] is None
        return (
            step.role is Role.LOOKUP and step.target in _SYMBOLS and all(map(self.is_of_ranks, step.inputs()))
        )

    def is_written_out(self, step: Step, size: object) -> bool:
        """Whether the model has just spelt this size out, as 3 in `qkv.view(b, n, 3, -1).unbind(2)`."""
        tensor = self._axes.get(step, (None,))[0]
        while tensor is not None and tensor.target in ("permute", "transpose", "contiguous"):
            tensor = tensor.receiver
        if tensor is None or tensor.target not in ("view", "reshape", "unflatten"):
            return False
        sizes = tensor.args[-1]
        return size in (sizes if isinstance(sizes, (tuple, list)) else tensor.args)

    def implied(self, compare: Comparison, left: Step, right: object) -> bool | None:
        """The result of comparing two integers, if earlier guards settle it."""
        if left is right:
            return bool(compare(0, 0))
        if type(right) is not int or left not in self._bounds:
            return None
        low, high = self._bounds[left]
        if compare in (operator.eq, operator.ne) and low <= right <= high and low != high:
            return None
        return bool(compare(low, right)) if compare(low, right) == compare(high, right) else None

    def compared(self, compare: Comparison, left: Step, right: object, outcome: bool) -> None:
        """Assumes the outcome of comparing an integer with another."""
        compare = compare if outcome else _OPPOSITE[compare]
        if self.implied(compare, left, right) or self._was_said(compare, left, right):
            return
        if type(right) is Step:
            self._was_said(MIRRORED[compare], right, left)
        elif type(right) is int:
            self._narrow(compare, left, right)
        tensor, axis, epoch = self._axes.get(left, (left, None, -1))
        if compare is operator.eq and type(right) is int and epoch == self.log.epoch:
            self._match(tensor, {} if axis is None else {axis: right}, {})
        else:
            self.require(self.log.lookup(compare, left, right))

    def _narrow(self, compare: Comparison, step: Step, limit: int) -> None:
        low, high = self._bounds.get(step, (-math.inf, math.inf))
        if compare in (operator.eq, operator.ge, operator.gt):
            low = max(low, limit + (compare is operator.gt))
        if compare in (operator.eq, operator.le, operator.lt):
            high = min(high, limit - (compare is operator.lt))
        if compare is operator.ne:
            low, high = low + (low == limit), high - (high == limit)
        self._bounds[step] = (low, high)
        if low == high:
            self.known[step] = int(low)

    def learn(self, condition: Step, outcome: bool, integers: tuple[Comparison, Step, object] | None) -> None:
        """Notes what follows from a condition that a guard has fixed."""
        self.known[condition] = outcome
        if integers is not None and type(limit := integers[2]) is int:
            self._narrow(integers[0] if outcome else _OPPOSITE[integers[0]], integers[1], limit)

    def saved(self) -> Learnt:
        self._open = None
        return Learnt(dict(self.known), dict(self._bounds), set(self._said), set(self._provisional))

    def restore(self, saved: Learnt) -> None:
        self.known, self._bounds, self._said, self._provisional = saved
        self._open = None

    def decided(self, condition: Step, outcome: bool) -> None:
        """Assumes that a value is true, or that it is false."""
        self.require(condition if outcome else self.log.lookup(operator.not_, condition))

    def equal(self, step: Step, value: Any) -> None:
        if type(value).__module__ == "numpy" and value.ndim == 0:  # generated code cannot name its type
            value = value.item()
        if type(value) is int:
            self.compared(operator.eq, step, value, True)
        elif value is None or type(value) is bool:
            self.require(self.log.lookup(operator.is_, step, value))
        elif value != value:
            self.require(self.log.lookup(operator.ne, step, step))
        else:
            self.require(self.log.lookup(operator.eq, step, value))
        self.known[step] = value

    def require(self, condition: Step, expected: str | None = None) -> None:
        if self._was_said(condition):
            return
        is_comparison = condition.role is Role.LOOKUP and condition.target in _SYMBOLS
        shown = tuple(arg for arg in condition.args if type(arg) is Step) if is_comparison else ()
        if condition.target is operator.is_:
            shown = ()  # whatever came instead may be a whole tensor
        text = f"the graph holds only if {expected or describe(condition)}".replace("{", "{{").replace(
            "}", "}}"
        )
        template = text + (", got " + " and ".join(["{}"] * len(shown)) if shown else "")
        self._guard(_nodes.require, condition, template, shown, self._origin("", condition))

    def has_type(self, step: Step, kind: str) -> None:
        self._guard(_nodes.has_type, step, kind, self._origin(describe(step), step))

    def has_class(self, step: Step, kind: type[object]) -> None:
        """Assumes a class by its name, so that a saved module loads without the class."""
        name = self.log.lookup(getattr, self.log.lookup(type, step), "__qualname__")
        name.name = f"the type of {describe(step)}"
        self.equal(name, kind.__qualname__)

    def metadata(self, tensor: Step, name: str, value: object, withdrawable: bool) -> Callable[[], bool]:
        """Assumes a tensor's dtype or device. The result withdraws that, and says whether it could."""
        fact = (tensor, self.log.epoch, name)
        if self._was_said(*fact):
            self._provisional.discard(fact)  # this reader relies on it too
        elif withdrawable:
            self._open = None
            self._match(tensor, {}, {name: value})
            self._open = None
            self._provisional.add(fact)
            return functools.partial(self._withdraw, fact, self.log.steps[-1])
        else:
            self._match(tensor, {}, {name: value})
        return lambda: False

    def _withdraw(self, fact: tuple[object, ...], guard: Step) -> bool:
        if fact in self._provisional:
            self._said.remove(fact)
            guard.role = Role.LOOKUP  # which nothing uses
        return fact in self._provisional

    def _match(self, tensor: Step, sizes: dict[int, int], options: dict[str, object]) -> None:
        rank = self.known.get(self.rank_step(tensor))
        guard, facts = self._extensible(tensor, merging_sizes=rank is None and bool(sizes))
        facts.sizes.update(sizes)
        facts.options.update(options)
        guard.args = (
            (tensor,),
            ((facts.text(rank if isinstance(rank, int) else None), *self._origin(describe(tensor), tensor)),),
        )
        self._open = (guard, facts, len(self.log.steps))

    def _extensible(self, tensor: Step, merging_sizes: bool) -> tuple[Step, _SpecParts]:
        """One line's facts about one tensor share a guard."""
        if self._open is not None:
            guard, facts, position = self._open
            if (
                guard.args[0] == (tensor,)
                and guard.site == self.log.site()
                and not (merging_sizes and facts.sizes)
                and all(step.role is Role.LOOKUP for step in self.log.steps[position:])
            ):
                return guard, facts
        return self._guard(_nodes.match, (tensor,), ()), _SpecParts()

    def _guard(self, target: Callable[..., object], *args: object) -> Step:
        return self.log.add("call_function", target, args, {"assumed": True}, Role.GUARD)

    def _origin(self, label: str, about: Step) -> tuple[object, ...]:
        site, modules = self.log.site(), self.log.modules
        message = "\n  ".join(filter(None, (site.source, ADD_TO_ALSO * about.varies))) or None
        return tuple(Origin(label, *site[:3], modules[-1][0] if modules else "", message))

    def _was_said(self, *fact: object) -> bool:
        before = len(self._said)
        self._said.add(fact)
        return len(self._said) == before
