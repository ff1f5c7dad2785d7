"""Splits a call into cases by its sizes, and finds the shapes that hold in all of them.

One run on fake tensors is no proof: it holds only for sizes from 2 up that take the same branches inside
torch. So each size is also tried at 0 and at 1, and each branch is taken the other way too.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fx_passes._analysis.fake.run import EXAMPLES, FakeCall, FakeResult, Layout, Setting, plain_run, run_fake
from fx_passes._analysis.sizes.algebra import Basic, Eq, Integer, Not, Symbol, sympify
from fx_passes._analysis.sizes.expressions import PYTHON, Condition, Size, fold, symbols_in
from fx_passes._analysis.sizes.solver import SizeSolver

_Sizes = Mapping[Symbol, int]
_Region = tuple[Condition, ...]

_MOST_SYMBOLS_IN_A_PROOF = 4
_MOST_RUNS = {True: 250, False: 24}
_MOST_GUESSES = 3000
_IS_ABOUT_RANK: re.Pattern[str] = re.compile(r"[Ee]xpected \d-?D\b")
_MOST_RESULTS = 16  # more, as from `unbind`, take seconds with symbolic sizes


class Case(NamedTuple):
    """The sizes that meet `conditions`, one example of them, and the run that stands for them all."""

    conditions: _Region
    example: _Sizes
    run: FakeResult


class Shapes(NamedTuple):
    """The result that some cases agree on. A shape is None where ranks differ, and a size where it does."""

    layout: Layout
    shapes: tuple[tuple[Size | None, ...] | None, ...]
    equalities: tuple[Condition, ...]


class _IncompleteError(Exception):
    """Some sizes are not covered. `example` holds sizes that may be worth sampling around."""

    def __init__(self, example: _Sizes) -> None:
        self.example = example


def first_run(call: FakeCall, setting: Setting) -> FakeResult:
    return plain_run(call, setting, tuple(zip(call.symbols, EXAMPLES, strict=False)))


@functools.lru_cache(maxsize=4096)
def cases_of(call: FakeCall, setting: Setting, domain: _Region, proving: bool) -> tuple[Case, ...] | None:
    """Cases that cover `domain`; None if that fails. Short of `proving`, 0 and 1 are left out."""
    if len(call.symbols) > (_MOST_SYMBOLS_IN_A_PROOF if proving else len(EXAMPLES)):
        return None
    if call.symbols and len(first_run(call, setting).outputs) > _MOST_RESULTS:
        return None if proving else _sampled(call, setting, dict(zip(call.symbols, EXAMPLES, strict=False)))
    choices = [(example, 1, 0) if proving else (example,) for example in EXAMPLES[: len(call.symbols)]]
    cases: list[Case] = []
    try:
        for corner in itertools.product(*choices):
            _explore(call, setting, dict(zip(call.symbols, corner, strict=True)), domain, proving, cases)
    except _IncompleteError as gap:
        return None if proving else _sampled(call, setting, gap.example)
    return tuple(cases)


def _explore(
    call: FakeCall, setting: Setting, start: _Sizes, domain: _Region, proving: bool, cases: list[Case]
) -> None:
    """Adds the cases in which the sizes that are 0 or 1 in `start` stay so, and the others are at least 2."""
    corner = tuple(Eq(name, size) if size < 2 else name >= 2 for name, size in start.items())
    pending: list[list[Condition]] = [] if _is_empty(corner + domain) else [list(domain)]
    unreached = False
    while pending:
        region = pending.pop(0)
        example = _example_in(region, start)
        if example is None:
            unreached = True
            continue
        model = next((case.run for case in cases if case.run.problem is None), None)
        run = None if proving or model is None else _spot_checked(call, setting, example, model)
        run = run or run_fake(call, setting, example, symbolic=True)
        varies_in_length = model is not None and run.problem is None and run.layout != model.layout
        if run.is_opaque or varies_in_length or len(cases) == _MOST_RUNS[proving]:
            raise _IncompleteError(example)
        known = SizeSolver([*corner, *region])
        for branch in run.branches:
            if known.decide(branch) is not True:
                beyond = [*region, Not(branch)]
                if not _is_empty([*corner, *beyond]):
                    pending.append(beyond)
                region.append(branch)
                known.learn(branch)
        cases.append(Case(tuple([*corner, *region] if proving else region), example, run))
    if unreached and (proving or all(case.run.problem for case in cases)):
        raise _IncompleteError(start)


def _is_empty(region: Sequence[Condition]) -> bool:
    known = SizeSolver(region)
    return any(known.decide(condition) is False for condition in region)


def _example_in(region: Sequence[Condition], start: _Sizes) -> _Sizes | None:
    """Sizes that meet every condition, near `start`. Those at 0 or 1 stay there."""
    free = [name for name in start if start[name] > 1 and any(name in symbols_in(part) for part in region)]
    numbers = {abs(int(n)) for part in region if isinstance(part, Basic) for n in part.atoms(Integer)}
    numbers |= {a * b for a in numbers for b in numbers} | {a // b for a in numbers for b in numbers if b}
    nearby = [number + step for number in [*start.values(), *sorted(numbers)] for step in (0, 1, -1)]
    guesses = [size for size in dict.fromkeys([*start.values(), *nearby, *range(100)]) if size > 1]
    for sizes in itertools.islice(_widening(free, guesses, start), _MOST_GUESSES):
        if all(_value_at(condition, sizes) for condition in reversed(region)):
            return sizes
    return None


def _widening(free: Sequence[Symbol], guesses: Sequence[int], start: _Sizes) -> Iterator[_Sizes]:
    """Changes one size at a time, then two, and so on."""
    for count in range(len(free) + 1):
        width = max(2, round((_MOST_GUESSES / 2 / math.comb(len(free), count)) ** (1 / max(count, 1))))
        for names in itertools.combinations(free, count):
            choices = guesses if count == 1 else dict.fromkeys([2, 3, 4, *guesses][:width])
            for sizes in itertools.product(choices, repeat=count):
                yield {**start, **dict(zip(names, sizes, strict=True))}


def _value_at(expression: Size | Condition | None, sizes: _Sizes) -> object:
    try:
        return fold(expression, sizes.__getitem__, PYTHON)
    except ZeroDivisionError:
        return None


def _spot_checked(call: FakeCall, setting: Setting, sizes: _Sizes, model: FakeResult) -> FakeResult | None:
    """`model`, if a run at plain sizes agrees. That is fast, and most branches only choose a kernel."""
    run = run_fake(call, setting, sizes, symbolic=False)
    if run.problem is not None:
        return run
    expected = [tuple(_value_at(size, sizes) for size in output.shape) for output in model.outputs]
    agrees = run.layout == model.layout and expected == [output.shape for output in run.outputs]
    return model._replace(branches=()) if agrees else None


def _sampled(call: FakeCall, setting: Setting, example: _Sizes) -> tuple[Case, ...] | None:
    """Guesses shapes from runs at plain sizes, which an LSTM's kernel needs. It finds linear formulas."""
    small = {name: 5 + EXAMPLES.index(size) if size in EXAMPLES else size for name, size in example.items()}
    if run_fake(call, setting, small, symbolic=False).outputs:
        example = small
    base: FakeResult = run_fake(call, setting, example, symbolic=False)
    if base.problem is not None and _IS_ABOUT_RANK.match(base.problem):
        return (Case((), example, base._replace(problem=base.problem.partition(", but")[0])),)
    if base.is_opaque or base.problem is not None:
        return None
    samples: dict[tuple[Symbol, int], FakeResult] = {
        (name, step): run_fake(call, setting, {**example, name: example[name] + step}, symbolic=False)
        for name in example
        for step in (1, 6, 2 - example[name])
    }
    samples = {key: run for key, run in samples.items() if run.problem is None}
    runs = (base, *samples.values())
    if len({(run.layout, tuple(len(output.shape) for output in run.outputs)) for run in runs}) > 1:
        return None

    def size(index: int, axis: int) -> Size | None:
        here = base.outputs[index].shape[axis]
        seen = {key: run.outputs[index].shape[axis] for key, run in samples.items()}
        formulas: list[Size | None] = [here]
        if here is not None:
            steps = [(name, there) for (name, step), there in seen.items() if step == 1 and there]
            formulas += [(sympify(there) - here) * (name - example[name]) + here for name, there in steps]
        at = {(name, step): {**example, name: example[name] + step} for name, step in seen}
        return next((f for f in formulas if all(_value_at(f, at[key]) == seen[key] for key in seen)), None)

    outputs = tuple(
        output._replace(shape=tuple(size(index, axis) for axis in range(len(output.shape))))
        for index, output in enumerate(base.outputs)
    )
    return (Case((), example, base._replace(outputs=outputs)),)


@functools.lru_cache(maxsize=4096)
def agreement(runs: tuple[tuple[_Region, FakeResult], ...]) -> Shapes:
    """What holds in each of these successful runs, given the conditions under which it does."""
    solvers: list[SizeSolver] = [SizeSolver(conditions) for conditions, _ in runs]
    layouts = {run.layout for _, run in runs}
    if len(layouts) > 1:
        return Shapes(None, (), ())

    def common(sizes: Sequence[Size | None]) -> Size | None:
        known = [size for size in sizes if size is not None]
        pairs = list(zip(solvers, known, strict=False))
        fitting = (f for f in dict.fromkeys(known) if all(s.decide(Eq(f, size)) for s, size in pairs))
        return next(fitting, None) if len(known) == len(sizes) else None

    def shape(index: int) -> tuple[Size | None, ...] | None:
        shapes = [run.outputs[index].shape for _, run in runs]
        return None if len(set(map(len, shapes))) > 1 else tuple(map(common, zip(*shapes, strict=True)))

    equalities = [condition for condition in runs[0][0] if isinstance(condition, Eq)]
    return Shapes(
        layouts.pop(),
        tuple(map(shape, range(len(runs[0][1].outputs)))),
        tuple(condition for condition in equalities if all(known.decide(condition) for known in solvers)),
    )
