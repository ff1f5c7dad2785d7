"""What a loop goes through, as a length and an item for each position."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple, cast

from torch import Tensor

from fx_passes._torch_private.execution import unobserved
from fx_passes._tracer.recording.draws import TracedArray
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.values.scalars import Scalar, compute, stand_in
from fx_passes._tracer.values.sequences import TracedList, TracedSequence, TracedTuple, sequence_for
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import is_really

_COUNTING: tuple[object, ...] = (range, itertools.count)
# These take an item once and hand it on twice, or take one that they skip.
_TAKE_OTHERWISE: tuple[object, ...] = (itertools.islice, itertools.pairwise, itertools.product)


class Lazy(NamedTuple):
    """A call such as `range(n)` or `zip(a, b)` that has not been made yet."""

    function: Callable[..., Iterable[object]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def sources(self) -> tuple[object, ...]:
        """The arguments that it goes through."""
        function = self.function
        if function in (enumerate, reversed, itertools.islice):
            return self.args[:1]
        return () if function in _COUNTING else self.args[1:] if function is map else self.args

    @property
    def numbers(self) -> tuple[Any, ...]:
        """The arguments that say how far it goes."""
        if self.function is itertools.islice:
            return tuple(each for each in self.args[1:] if each is not None)
        return self.args if self.function in _COUNTING else ()

    @property
    def start(self) -> int:
        """Of an `enumerate`."""
        first: int = self.args[1] if len(self.args) > 1 else self.kwargs.get("start", 0)
        return first


class Items(NamedTuple):
    """The length and the positions may be stand-ins. Without a length there is no end."""

    length: Any
    at: Callable[[int], object]


def made(source: Any) -> Any:
    return source.function(*map(made, source.args), **source.kwargs) if type(source) is Lazy else source


def has_items(source: object) -> bool:
    """Whether a graph can go through this."""
    if type(source) is not Lazy:
        with unobserved():  # the rank is no decision of the model's
            is_array = (is_really(source, Tensor) and source.dim() > 0) or (
                is_really(source, TracedArray) and source.value.ndim > 0
            )
        return is_array or is_really(source, TracedSequence)
    if not all(isinstance(each, int) for each in source.numbers):
        return False
    if source.function in _COUNTING:
        return not source.kwargs
    if source.function in _TAKE_OTHERWISE and (source.kwargs or not _is_settled(source)):
        return False
    return bool(source.sources) and all(map(has_items, source.sources))


def _is_settled(source: object) -> bool:
    """Whether it makes no difference when, and how often, an item is taken."""
    if type(source) is Lazy:
        return source.function is not map and all(map(_is_settled, source.sources))
    return is_really(source, Tensor) or is_really(source, TracedTuple)


def varies(recorder: PathRecorder, source: object) -> bool:
    """Whether its length may change from call to call."""
    if is_really(source, Tensor):
        return recorder.step_of(source).varies and not recorder.is_models(source)
    if type(source) is not Lazy:
        return True
    sizes = [(each.argument(), each.value) for each in source.numbers if is_really(each, Scalar)]
    return any(varies(recorder, part) for part in source.sources) or any(
        recorder.is_varying_size(step, value) or recorder.is_moving(step)
        for step, value in sizes
        if isinstance(step, Step)
    )


def items_of(recorder: PathRecorder, source: Any) -> Items:
    if is_really(source, Tensor):
        source = rows_of(recorder, source)
    if is_really(source, TracedTuple) and source.step.target is range:  # export would fix a real range
        return _range(*_arguments_of_range(recorder, source))
    if type(source) is not Lazy:
        return Items(source.__len__(), source.__getitem__)
    if source.function is range:
        return _range(*source.args)
    if source.function is itertools.count:
        return _count(*source.args)
    parts: list[Items] = [items_of(recorder, part) for part in source.sources]
    length: Any = parts[0].length
    if source.function is itertools.islice:
        return _part_of(parts[0], slice(*source.args[1:]))
    if source.function is itertools.pairwise:
        pairs = None if length is None else compute(max, length - 1, 0)
        return Items(pairs, lambda index: (parts[0].at(index), parts[0].at(index + 1)))
    if source.function is itertools.product:
        return _product(parts)
    if source.function is reversed:
        return Items(length, lambda index: parts[0].at(length - 1 - index))
    if source.function is enumerate:
        first: int = source.start
        return Items(length, lambda index: (index + first if first else index, parts[0].at(index)))
    for part in parts[1:]:
        if source.kwargs.get("strict") and part.length != length:
            raise ValueError("zip() arguments differ in length")
        length = _shorter(length, part.length)
    combine: Callable[..., object] = source.args[0] if source.function is map else lambda *items: items
    return Items(length, lambda index: combine(*[part.at(index) for part in parts]))


def lists_in(source: object) -> list[Sized]:
    """The real lists that a loop goes through. Python would notice if it changed their lengths."""
    if type(source) is Lazy:
        return [each for part in source.sources for each in lists_in(part)]
    return [source.value] if is_really(source, TracedList) else []


def rows_of(recorder: PathRecorder, tensor: Tensor) -> TracedSequence:
    result, step, _ = recorder.call("call_method", "unbind", Tensor.unbind, (tensor,), {})
    return sequence_for(recorder, result, step)


def _range(start: int, stop: int | None = None, stride: int = 1) -> Items:
    if stop is None:
        return Items(start, lambda index: index)
    is_rising = bool(stride > 0)
    count = (stop - start + stride - (1 if is_rising else -1)) // stride
    return Items(compute(max, count, 0), lambda index: start + index * stride)


def _arguments_of_range(recorder: PathRecorder, made: TracedTuple) -> list[int]:
    real, arguments = made.value, made.step.args
    numbers = (real.stop,) if len(arguments) == 1 else (real.start, real.stop, real.step)
    pairs = zip(numbers, arguments, strict=False)
    return [stand_in(recorder, number, step) if isinstance(step, Step) else number for number, step in pairs]


def _count(start: int = 0, stride: int = 1) -> Items:
    return Items(None, lambda index: start + index * stride)


def _shorter(length: Any, other: Any) -> Any:
    return other if length is None else length if other is None else compute(min, length, other)


def _part_of(whole: Items, part: "slice[Any, Any, Any]") -> Items:
    start, stride = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if start < 0 or stride < 1 or (part.stop is not None and part.stop < 0):
        raise ValueError("the indices of islice() must not be negative, and its step must be positive")
    stop = _shorter(whole.length, part.stop)
    positions: Items = _count(start, stride) if stop is None else _range(start, stop, stride)
    return Items(positions.length, lambda index: whole.at(cast(int, positions.at(index))))


def _product(parts: list[Items]) -> Items:
    def at(index: int) -> tuple[object, ...]:
        items = []
        for part in reversed(parts[1:]):
            items.append(part.at(index % part.length))
            index = index // part.length
        return parts[0].at(index), *reversed(items)

    return Items(functools.reduce(operator.mul, [compute(max, part.length, 0) for part in parts]), at)
