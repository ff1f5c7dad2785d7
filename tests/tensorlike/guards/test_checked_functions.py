"""`@checked` among other decorators, and on what runs or arrives later."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from typing import Annotated

import pytest
import torch
from beartype import beartype
from torch import Tensor, nn, ones
from torch.fx import symbolic_trace
from torch.utils.data import DataLoader
from typing_extensions import overload

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tests.tensorlike.captures import CAPTURES, captured

Pairs = Annotated[Tensor, Spec("n 2")]
N = Annotated[Tensor, Spec("n")]
GOOD, BAD = ones(3, 2), ones(3, 4)


def holds(call):
    call(GOOD)
    with pytest.raises(GuardError):
        call(BAD)


def decorator(behaviour, wraps=functools.wraps):
    def decorate(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            return behaviour(function, *args, **kwargs)

        return wrapper

    return decorate


def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        wrapper.calls += 1
        return result

    wrapper.calls = 0
    return wrapper


# A decorator for `act(step, x)`, and how to call the result with `x`.
DECORATORS = {
    "adds": (decorator(lambda f, x: f(1, x)), lambda act, x: act(x)),
    "drops": (decorator(lambda f, _, *rest: f(*rest)), lambda act, x: act(BAD, 1, x)),
    "reorders": (decorator(lambda f, x, step: f(step, x)), lambda act, x: act(x, 1)),
    "converts": (
        decorator(lambda f, s, x: f(s, torch.tensor(x)).tolist()),
        lambda act, x: act(1, x.tolist()),
    ),
    "no wraps": (decorator(lambda f, x: f(1, x), lambda _: lambda f: f), lambda act, x: act(x)),
    "timed": (timed, lambda act, x: act(1, x)),
    "no_grad": (torch.no_grad(), lambda act, x: act(1, x=x)),
    "autocast": (torch.autocast("cpu"), lambda act, x: act(1, x)),
    "stacked": (lambda f: torch.no_grad()(decorator(lambda f, x: f(1, x))(f)), lambda act, x: act(x)),
    "vmap": (lambda f: torch.vmap(f, (None, 0)), lambda act, x: act(1, x.expand(5, -1, -1))),
    "compile": (torch.compile(backend="eager"), lambda act, x: act(1, x)),
    "beartype": (beartype, lambda act, x: act(1, x)),
    "cache": (functools.cache, lambda act, x: act(1, x)),
    "partial": (lambda f: functools.partial(f, 1), lambda act, x: act(x)),
    "singledispatch": (functools.singledispatch, lambda act, x: act(1, x)),
    "checked": (tl.checked, lambda act, x: act(1, x)),
}


@pytest.mark.parametrize("is_above", [True, False], ids=["above", "below"])
@pytest.mark.parametrize("name", DECORATORS)
def test_with_another_decorator(name, is_above):
    def takes(step: int, x: Pairs):
        return x * step

    def returns(step: int, x) -> Pairs:
        return x * step

    decorate, call = DECORATORS[name]
    for act in (takes, returns):
        holds(functools.partial(call, tl.checked(decorate(act)) if is_above else decorate(tl.checked(act))))


def test_a_wrapper_keeps_what_it_offers():
    @tl.checked
    @functools.lru_cache(maxsize=3)
    def table(width: int) -> Pairs:
        return ones(1, width)

    @tl.checked
    @timed
    def act(x: Pairs): ...

    assert table(2) is table(2)
    assert table.cache_info()[:3] == (1, 1, 3)
    act(GOOD)
    assert act.calls == 1


def test_an_outer_compile_does_not_go_round_the_checks():
    @tl.checked
    @torch.compile(backend="eager")
    def act(x: Pairs):
        return x + 1

    holds(torch.compile(act, backend="eager"))


def test_a_wrapper_with_a_hidden_way_to_its_function_is_refused():
    class Counted:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *args):
            return self.__wrapped__(*args)

    def supplied(function):
        bound = functools.partial(function, 1)
        return functools.wraps(function)(lambda *args: function.__name__ and bound(*args))

    def act(step: int, x: Pairs): ...

    for decorate in (Counted, supplied):
        with pytest.raises(SpecError, match="swap the two"):
            tl.checked(decorate(act))


@pytest.mark.parametrize("trace", [symbolic_trace, lambda model: fx_passes.trace(model, (GOOD,), {"k": 1})])
def test_a_forwarding_decorator_on_a_root_with_keyword_only_arguments(trace):
    def logged(function):
        @functools.wraps(function)
        def wrapper(self, *args, **kwargs):
            result = function(self, *args, **kwargs)
            print("done")
            return result

        return wrapper

    class Model(nn.Module):
        @tl.checked
        @logged
        def forward(self, x: Pairs, *, k: int):
            return x * k

    holds(functools.partial(trace(Model()), k=1))


class Holder:
    def __init__(self, x=GOOD):
        self.x = x

    @property
    def stored(self):
        return self.x

    @tl.checked
    @stored.setter
    def stored(self, x: Pairs):
        self.x = x

    @tl.checked
    @functools.cached_property
    def cached(self) -> Pairs:
        return self.x

    @tl.checked
    @classmethod
    @functools.cache
    def made(cls, x: Pairs):
        return cls(x)

    def scaled(self, k, x: Pairs):
        return x * k

    doubled = tl.checked(functools.partialmethod(scaled, 2))

    @tl.checked
    @contextlib.contextmanager
    def lent(self) -> Iterator[Pairs]:
        yield self.x

    @tl.checked
    @functools.singledispatchmethod
    def merged(self, other, x: Pairs): ...

    @merged.register
    def _(self, other: str, x: Pairs): ...


@pytest.mark.parametrize(
    "call",
    [
        lambda x: setattr(Holder(), "stored", x),
        lambda x: Holder(x).cached,
        lambda x: Holder.made(x),
        lambda x: Holder().doubled(x),
        lambda x: tl.checked(Holder().scaled)(2, x),
        lambda x: Holder(x).lent().__enter__(),
        lambda x: Holder().merged(1, x),
        lambda x: Holder().merged("", x),
    ],
)
def test_above_descriptors(call):
    holds(call)


def test_implementations_of_a_generic_function():
    @functools.singledispatch
    def kind(value, x):
        return "other"

    @kind.register
    @tl.checked
    def _(value: list, x: Pairs):
        return "list"

    @tl.checked
    @kind.register
    def _(value: str, x: Pairs):
        return "str"

    @tl.checked
    @functools.singledispatch
    def later(value, x): ...

    @later.register(int)
    def _(value, x: Pairs): ...

    assert [kind([], GOOD), kind("", GOOD), kind(GOOD, BAD)] == ["list", "str", "other"]
    for call in (functools.partial(kind, []), functools.partial(kind, ""), functools.partial(later, 1)):
        holds(call)


def test_a_spec_on_an_overload_alone_is_refused():
    @overload
    def act(x: Pairs) -> int: ...
    @overload
    def act(x: float) -> int: ...
    def act(x):
        return 1

    with pytest.raises(SpecError, match="only an overload"):
        tl.checked(act)
    act.__annotations__["x"] = Pairs | float
    holds(tl.checked(act))


def test_a_generator_is_checked_in_every_direction():
    @tl.checked
    def echo(first: N, last) -> Generator[N, N, N]:
        sent = yield first
        yield torch.cat([sent, sent])[: tl.Dims.current()["n"] + int(sent[0])]
        return last

    def run(sent, last):
        steps = echo(ones(2), last)
        next(steps), steps.send(sent)
        with pytest.raises(StopIteration) as stop:
            next(steps)
        return stop.value.value

    assert run(torch.zeros(2), ones(2)).tolist() == [1, 1]
    for sent, last, label in [
        (ones(3), None, "sent to"),
        (ones(2), None, "item"),
        (torch.zeros(2), GOOD, "last"),
    ]:
        with pytest.raises(GuardError, match=label):
            run(sent, last)
    with pytest.raises(SpecError):
        tl.Dims.current()


def test_a_generator_stays_one():
    @torch.no_grad()
    @tl.checked
    def modes(log) -> Iterator[Pairs]:
        try:
            yield ones(8, 2)
        except KeyError:
            yield ones(3, 2)  # names that no argument binds may differ from item to item
        finally:
            log.append(torch.is_grad_enabled())

    steps = modes(log := [])
    assert [len(next(steps)), len(steps.throw(KeyError()))] == [8, 3]
    steps.close()
    assert log == [False]


@pytest.mark.parametrize("capture", CAPTURES)
def test_iterators_inside_a_model(capture):
    @tl.checked
    def produce(*xs) -> Iterator[Pairs]:
        yield from xs

    @tl.checked
    def consume(xs: Iterable[Pairs], weights: N):
        return torch.cat([x.flatten() for x in xs]).sum() + weights.sum()

    def model(x, y, weights):
        return torch.cat(list(produce(x))).sum() + consume((item for item in [y]), weights)

    run, error = captured(capture, model, (ones(3, 2), ones(3, 2), ones(3)))
    assert run(GOOD, GOOD, ones(3)) == 15
    for arguments in [(BAD, GOOD, ones(3)), (GOOD, BAD, ones(3)), (GOOD, GOOD, ones(4))]:
        with pytest.raises(error):
            run(*arguments)


def test_a_lazy_argument_is_used_no_further_than_the_function_uses_it():
    @tl.checked
    def first(xs: Iterator[Pairs] | float):
        return next(xs)

    @tl.checked
    def epochs(loader: Iterable[Pairs] | None):
        return len(loader), loader.batch_size, [len(x) for _ in range(2) for x in loader]

    source = (x for x in (GOOD, BAD, GOOD))
    holds(lambda _: first(source))
    assert next(source) is GOOD
    assert epochs(DataLoader(GOOD, batch_size=2)) == (2, 2, [2, 1, 2, 1])
    holds(lambda x: epochs(DataLoader(x, batch_size=2)))


def test_an_iterator_may_be_handed_on_for_ever():
    @tl.checked
    def advanced(xs: Iterator[Pairs]) -> Iterator[Pairs]:
        next(xs)
        return xs

    xs = iter([GOOD] * 600 + [BAD])
    for _ in range(600):
        xs = advanced(xs)
    with pytest.raises(GuardError):
        next(xs)


def test_an_iterator_out_of_reach_is_refused():
    @tl.checked
    def total(groups: list[Iterable[Pairs]]): ...

    holds(lambda x: total([[x]]))
    with pytest.raises(SpecError, match="without using them up"):
        total([iter([GOOD])])


def test_coroutines_keep_their_names_apart():
    @tl.checked
    async def resized(x: N, extra: int) -> N:
        await asyncio.sleep(0)
        return ones(tl.Dims.current()["n"] + extra)

    async def both():
        return await asyncio.gather(resized(ones(2), 0), resized(ones(5), 0))

    assert inspect.iscoroutinefunction(resized)
    assert [len(x) for x in asyncio.run(both())] == [2, 5]
    with pytest.raises(GuardError, match=r"^result"):
        asyncio.run(resized(ones(2), 1))


def test_asynchronous_generators():
    log = []

    @tl.checked
    async def produce(x) -> AsyncGenerator[Pairs, N]:
        try:
            await asyncio.sleep(0)
            yield x
        except KeyError:
            yield GOOD
        finally:
            log.append("closed")

    @tl.checked
    async def consume(xs: AsyncIterable[Annotated[Tensor, Spec("3 _")]]):
        return [x async for x in xs]

    async def converse(sent):
        async with contextlib.aclosing(produce(GOOD)) as steps:
            await anext(steps)
            assert await steps.athrow(KeyError()) is GOOD
            await steps.asend(sent)

    assert inspect.isasyncgenfunction(produce)
    holds(lambda x: asyncio.run(consume(produce(x))))
    assert log == ["closed"] * 2
    with pytest.raises(GuardError, match="an item of xs"):
        asyncio.run(consume(produce(ones(4, 2))))
    with pytest.raises(GuardError, match="sent to"):
        asyncio.run(converse(GOOD))
