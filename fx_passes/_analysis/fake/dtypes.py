"""Works out the dtypes of a call's results, by running it with each that its operands may have."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from fx_passes._analysis.fake.run import MIXED_PRODUCT, Example, FakeCall, Setting, plain_run
from fx_passes._analysis.sizes.facts import ALL_DTYPES, FLOATS

Options: TypeAlias = tuple[frozenset[torch.dtype], ...]  # of each variable of a call
_Dtypes: TypeAlias = tuple[torch.dtype, ...]

# The others, such as float8, are taken to be passed on or rejected, as torch computes little with them.
_COMMON: list[torch.dtype] = [torch.float32, torch.int64, torch.bool, torch.float64, torch.bfloat16]
_COMMON += [torch.float16, torch.uint8, torch.int32, torch.int16, torch.int8, torch.cfloat, torch.cdouble]
_MOST_SETTINGS = 24


class Promotion(NamedTuple):
    """For each result: its possible dtypes, and the variable that it always follows, if any."""

    options: tuple[frozenset[torch.dtype], ...]
    follows: tuple[int | None, ...]
    changes_shapes: bool = False  # as for `view(dtype)`


def loosened(options: frozenset[torch.dtype], autocast: bool) -> frozenset[torch.dtype]:
    """The dtypes that are possible where autocast may turn any float into another."""
    return options | FLOATS if autocast and options & FLOATS else options


def candidates(options: Options) -> list[list[torch.dtype]]:
    return [[dtype for dtype in _COMMON if dtype in own] or [min(own, key=str)] for own in options]


def likely_dtypes(options: Options) -> Iterator[tuple[torch.dtype, ...]]:
    """A dtype for each variable: first all alike as far as they can be, then mixed."""
    choices = candidates(options)
    alike = (tuple(dtype if dtype in own else own[0] for own in choices) for dtype in _COMMON)
    mixed = itertools.islice(itertools.product(*(own[:3] for own in choices)), _MOST_SETTINGS)
    return iter(dict.fromkeys(itertools.chain(alike, mixed)))


@functools.lru_cache(maxsize=4096)
def promotion(
    call: FakeCall,
    options: Options,
    examples: tuple[Example, ...],
    count: int,
    proving: bool,
    weights: torch.dtype | None = None,
) -> Promotion:
    """The dtypes of the call's `count` results. If no dtypes fit, each result has no options.

    A proof does not count on a dtype's being rejected, since many kernels check nothing of an empty tensor.
    """
    choices = candidates(options)
    is_complete = math.prod(map(len, choices)) <= _MOST_SETTINGS
    results: list[tuple[_Dtypes, _Dtypes]] = []
    has_gaps = changes_shapes = False
    for example in examples if is_complete else examples[:1]:
        tried = itertools.product(*choices) if is_complete else likely_dtypes(options)
        runs = {dtypes: plain_run(call, Setting(dtypes, weights), example) for dtypes in tried}
        fitting = {dtypes: run.outputs for dtypes, run in runs.items() if len(run.outputs) == count}
        results += [(dtypes, tuple(output.dtype for output in fitting[dtypes])) for dtypes in fitting]
        changes_shapes |= len({tuple(output.shape for output in outputs) for outputs in fitting.values()}) > 1
        has_gaps |= any(
            not (run.problem or "").startswith(MIXED_PRODUCT) for d, run in runs.items() if d not in fitting
        )
        if has_gaps:
            break
    found = summarised(results, options, count, is_complete and not (proving and has_gaps))
    return found._replace(changes_shapes=changes_shapes)


def summarised(
    results: Sequence[tuple[_Dtypes, _Dtypes]], options: Options, count: int, is_complete: bool
) -> Promotion:
    """What runs say, each of which pairs the variables' dtypes with those of the results."""
    if not is_complete:
        return Promotion((ALL_DTYPES,) * count, (None,) * count)
    columns = [[(dtypes, result[index]) for dtypes, result in results] for index in range(count)]
    return Promotion(
        tuple(_possible({dtype for _, dtype in column}, options) for column in columns),
        tuple(_followed(column, len(options)) for column in columns),
    )


def _possible(seen: set[torch.dtype], options: Options) -> frozenset[torch.dtype]:
    return frozenset(seen).union(*(allowed.difference(_COMMON) for allowed in options if len(seen) > 1))


def _followed(column: list[tuple[_Dtypes, torch.dtype]], variables: int) -> int | None:
    followed = (index for index in range(variables) if all(given[index] is dtype for given, dtype in column))
    return next(followed, None) if len({dtype for _, dtype in column}) > 1 else None
