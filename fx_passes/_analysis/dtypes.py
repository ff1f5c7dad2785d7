"""Works out the dtypes of a call's results, by running it with each that its operands may have."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from fx_passes._analysis.facts import ALL_DTYPES
from fx_passes._analysis.rehearsal import Example, Question, Setting, plain_run

Options: TypeAlias = tuple[frozenset[torch.dtype], ...]  # of each variable of a question

# The others, such as float8, are taken to be passed on or rejected, as torch computes little with them.
_COMMON = (torch.float32, torch.int64, torch.bool, torch.float64, torch.bfloat16, torch.float16, torch.uint8)
_COMMON += (torch.int32, torch.int16, torch.int8, torch.complex64, torch.complex128)
_MOST_SETTINGS = 24


class Promotion(NamedTuple):
    """For each result: its possible dtypes, and the variable that it always follows, if any."""

    options: tuple[frozenset[torch.dtype], ...]
    follows: tuple[int | None, ...]
    changes_shapes: bool  # as for `view(dtype)`


def _candidates(options: Options) -> list[list[torch.dtype]]:
    return [
        [dtype for dtype in _COMMON if dtype in allowed] or [min(allowed, key=str)] for allowed in options
    ]


def likely_dtypes(options: Options) -> Iterator[tuple[torch.dtype, ...]]:
    """A dtype for each variable: first all alike as far as they can be, then mixed."""
    candidates = _candidates(options)
    alike = (tuple(dtype if dtype in own else own[0] for own in candidates) for dtype in _COMMON)
    mixed = itertools.islice(itertools.product(*(own[:3] for own in candidates)), _MOST_SETTINGS)
    return iter(dict.fromkeys(itertools.chain(alike, mixed)))


@functools.lru_cache(maxsize=4096)
def promotion(
    question: Question, options: Options, example: Example, count: int, weights: torch.dtype | None = None
) -> Promotion:
    """`count` is the number of results. If no dtypes fit, each result has no options."""
    candidates = _candidates(options)
    is_complete = math.prod(map(len, candidates)) <= _MOST_SETTINGS
    tried = itertools.product(*candidates) if is_complete else likely_dtypes(options)
    runs = {dtypes: plain_run(question, Setting(dtypes, weights), example) for dtypes in tried}
    runs = {dtypes: run for dtypes, run in runs.items() if run.problem is None}
    readable = {dtypes: run for dtypes, run in runs.items() if not run.is_opaque}
    changes_shapes = len({tuple(output.shape for output in run.outputs) for run in readable.values()}) > 1
    if not is_complete or any(len(run.outputs) != count for run in readable.values()):
        return Promotion((ALL_DTYPES,) * count, (None,) * count, changes_shapes)
    results = [{dtypes: run.outputs[i].dtype for dtypes, run in readable.items()} for i in range(count)]
    return Promotion(
        tuple(_possible(result, options) if len(readable) == len(runs) else ALL_DTYPES for result in results),
        tuple(_followed(result, len(options)) for result in results),
        changes_shapes,
    )


def _possible(
    result: Mapping[Sequence[torch.dtype], torch.dtype], options: Options
) -> frozenset[torch.dtype]:
    seen = frozenset(result.values())
    return seen if len(seen) < 2 else seen.union(*(allowed.difference(_COMMON) for allowed in options))


def _followed(result: Mapping[Sequence[torch.dtype], torch.dtype], variables: int) -> int | None:
    followed = (
        index for index in range(variables) if all(dtypes[index] is result[dtypes] for dtypes in result)
    )
    return next(followed, None) if len(set(result.values())) > 1 else None
