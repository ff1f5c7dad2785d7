"""What a loop goes through, as a length and an item for each position."""

from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

from torch import Tensor

from fx_passes._torch_private.execution import unobserved
from fx_passes._tracer.recording.draws import TracedArray
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.values.scalars import Scalar, compute
from fx_passes._tracer.values.sequences import TracedList, TracedSequence, sequence_for
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import is_really


class Lazy(NamedTuple):
    """A call of `range`, `zip`, `enumerate`, `reversed` or `map` that has not been made yet."""

    function: Callable[..., Iterable[object]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def sources(self) -> tuple[object, ...]:
        """The arguments that it goes through."""
        function = self.function
        if function is enumerate or function is reversed:
            return self.args[:1]
        return self.args if function is zip else self.args[1:] if function is map else ()

    @property
    def start(self) -> int:
        """Of an `enumerate`."""
        first: int = self.args[1] if len(self.args) > 1 else self.kwargs.get("start", 0)
        return first


class Items(NamedTuple):
    """The length and the positions may be stand-ins."""

    length: int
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
    if source.function is range:
        return (
            0 < len(source.args) < 4
            and all(isinstance(each, int) for each in source.args)
            and not source.kwargs
        )
    return bool(source.sources) and all(map(has_items, source.sources))


def varies(recorder: PathRecorder, source: object) -> bool:
    """Whether its length may change from call to call."""
    if is_really(source, Tensor):
        return recorder.step_of(source).varies and not recorder.is_models(source)
    if type(source) is not Lazy:
        return True
    if source.function is not range:
        return any(varies(recorder, part) for part in source.sources)
    sizes = [(each.argument(), each.value) for each in source.args if is_really(each, Scalar)]
    return any(
        recorder.is_varying_size(step, value) or recorder.is_moving(step)
        for step, value in sizes
        if isinstance(step, Step)
    )


def items_of(recorder: PathRecorder, source: Any) -> Items:
    if is_really(source, Tensor):
        source = rows_of(recorder, source)
    if type(source) is not Lazy:
        return Items(source.__len__(), source.__getitem__)
    if source.function is range:
        return _range(*source.args)
    parts: list[Items] = [items_of(recorder, part) for part in source.sources]
    length: int = parts[0].length
    if source.function is reversed:
        return Items(length, lambda index: parts[0].at(length - 1 - index))
    if source.function is enumerate:
        first: int = source.start
        return Items(length, lambda index: (index + first if first else index, parts[0].at(index)))
    for part in parts[1:]:
        if source.kwargs.get("strict") and part.length != length:
            raise ValueError("zip() arguments differ in length")
        length = compute(min, length, part.length)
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
