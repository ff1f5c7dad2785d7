"""Follows what runs or arrives later: iterators, generators and coroutines."""

from collections import abc
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tensorlike._base.origin import Origin
from tensorlike._base.torch_private import inline_only
from tensorlike._guards.dims import Dims, bindings_of, thread
from tensorlike._match.patterns import EITHER, ITERABLE, OPTIONAL, STREAM, Pattern, claimants, is_lazy

# The three ways in which a value passes through a stream, in the words of a message.
_YIELDED, _SENT, _RETURNED = "an item of ", "a value sent to ", "the last value of "
_ROLES: tuple[str, ...] = (_YIELDED, _SENT, _RETURNED)
_Source = TypeVar("_Source")
_Body: TypeAlias = abc.Generator[object, object, object]


@inline_only
def admitted(value: Any, pattern: Pattern, origin: Origin, dims: Dims) -> object:
    """Checks `value` and returns it, or else a stand-in that checks its items as they come."""
    stream = _stream_for(value, pattern)
    if stream is None:
        bindings_of(dims).enforce(value, pattern, origin)
        return value
    demands = [_ItemDemand({_ROLES[index]: part for index, part in enumerate(stream[1:])}, origin, dims)]
    if isinstance(value, _CheckedStream):  # or one that a loop passes in and gets back would nest without end
        demands += [demand for demand in value._tl_demands if demand.origin != origin]
        value = value._tl_source
    if hasattr(value, "__anext__") and stream[0] == STREAM:
        return _AsyncIterator(value, demands)
    if hasattr(value, "__next__"):
        return _Generator(value, demands) if hasattr(value, "throw") else _Iterator(value, demands)
    if not hasattr(value, "__iter__"):
        return _AsyncIterable(value, demands)
    return _SizedIterable(value, demands) if hasattr(value, "__len__") else _Iterable(value, demands)


def _stream_for(value: object, pattern: Pattern) -> "Pattern | None":
    if pattern[0] == OPTIONAL and (inner := pattern[1]) is not None:
        return _stream_for(value, inner)
    if pattern[0] == EITHER and is_lazy(value, STREAM):
        members = claimants(value, tuple(pattern))
        return _stream_for(value, members[0]) if len(members) == 1 else None
    return pattern if pattern[0] in (ITERABLE, STREAM) and is_lazy(value, str(pattern[0])) else None


class _ItemDemand(NamedTuple):
    """What one `@checked` call demands of the items of a stream."""

    patterns: "dict[str, Pattern | None]"  # by the way in which the value passes
    origin: Origin
    dims: Dims


class _CheckedStream(Generic[_Source]):
    """Takes the place of a stream. It has the attributes of its source, such as a loader's `dataset`."""

    def __init__(self, source: _Source, demands: list[_ItemDemand]) -> None:
        self._tl_source = source
        self._tl_demands = demands

    @inline_only
    def _tl_checked(self, value: object, role: str = _YIELDED) -> object:
        """An item sees the call's names, and binds others for itself, since a last batch may be smaller."""
        for patterns, origin, dims in self._tl_demands:
            if (pattern := patterns.get(role)) is not None and not (role == _SENT and value is None):
                bindings_of(dims).fork().enforce(value, pattern, origin.named(role + origin.label))
        return value

    def __getattr__(self, name: str) -> object:
        if name.startswith(("_tl_", "__")):
            raise AttributeError(name)
        return getattr(self._tl_source, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_tl_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._tl_source, name, value)


class _Iterable(_CheckedStream[abc.Iterable[object]]):
    def __iter__(self) -> "_Iterator":
        return _Iterator(iter(self._tl_source), self._tl_demands)


class _SizedIterable(_Iterable):
    _tl_source: abc.Sequence[object]

    def __len__(self) -> int:
        return len(self._tl_source)

    def __getitem__(self, index: int) -> object:
        return self._tl_source[index]


class _Iterator(_CheckedStream[abc.Iterator[object]]):
    """This is a class, since a generator would close its source when it is dropped half used."""

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> object:
        return self._tl_checked(next(self._tl_source))


class _Generator(_Iterator):
    _tl_source: _Body

    def __next__(self) -> object:
        return self._step(next, self._tl_source)

    def send(self, value: object) -> object:
        return self._step(self._tl_source.send, self._tl_checked(value, _SENT))

    def throw(self, *error: object) -> object:
        return self._step(self._tl_source.throw, *error)

    def close(self) -> object:
        close: abc.Callable[[], object] = self._tl_source.close  # it has a result from Python 3.13 on
        return close()

    def _step(self, resume: abc.Callable[..., object], *arguments: object) -> object:
        try:
            item = resume(*arguments)
        except StopIteration as stop:
            self._tl_checked(stop.value, _RETURNED)
            raise
        return self._tl_checked(item)


class _AsyncIterable(_CheckedStream[abc.AsyncIterable[object]]):
    def __aiter__(self) -> "_AsyncIterator":
        return _AsyncIterator(aiter(self._tl_source), self._tl_demands)


class _AsyncIterator(_CheckedStream[Any]):
    def __aiter__(self) -> "_AsyncIterator":
        return self

    async def __anext__(self) -> object:
        return self._tl_checked(await anext(self._tl_source))

    async def asend(self, value: object) -> object:
        return self._tl_checked(await self._tl_source.asend(self._tl_checked(value, _SENT)))

    async def athrow(self, *error: object) -> object:
        return self._tl_checked(await self._tl_source.athrow(*error))


class Resumed:
    """Runs a generator's or a coroutine's body with its call's names as the current ones, step by step."""

    def __init__(self, body: _Body, dims: Dims) -> None:
        self._body = body
        self._dims = dims

    def __iter__(self) -> "Resumed":
        return self

    def __await__(self) -> abc.Generator[object, None, object]:
        return (yield from self)

    def __next__(self) -> object:
        return self._step(next, self._body)

    def send(self, value: object) -> object:
        return self._step(self._body.send, value)

    def throw(self, *error: object) -> object:
        return self._step(self._body.throw, *error)

    def close(self) -> object:
        return self._step(self._body.close)

    def _step(self, resume: abc.Callable[..., object], *arguments: object) -> object:
        thread.calls.append(self._dims)
        try:
            return resume(*arguments)
        finally:
            thread.calls.pop()


def resumed(step: abc.Awaitable[object], dims: Dims) -> abc.Awaitable[object]:
    return Resumed(step.__await__(), dims)
