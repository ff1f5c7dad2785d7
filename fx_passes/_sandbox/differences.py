"""Takes results apart, and says where two of them differ."""

import enum
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fx_passes._live.places import ITEM
from fx_passes._sandbox.state.objects import children
from fx_passes._sandbox.state.structures import require_small
from tensorlike import SpecError

Observation = dict[str, object]  # the parts of what a call gave, by words that say where each is
_MOST_PARTS = 1_100_000  # more than a structure within the limits has, unless it has cycles


def observed(**values: object) -> Observation:
    """Every part of some values, by a path that starts with the keyword."""
    return {path: part for name, value in values.items() for path, part in flattened(value, name).items()}


def flattened(value: object, path: str) -> Observation:
    """Every part of a value by its path. A structure appears as its type. Past the limits it raises."""
    require_small(value, path)
    parts: Observation = {}

    def add(part: object, at: str, inside: tuple[int, ...]) -> None:
        if isinstance(part, (Tensor, enum.Enum, torch.Size)):
            parts[at] = part
        elif id(part) in inside or callable(part):
            parts[at] = type(part).__name__
        elif (found := (ITEM, dict(part.items())) if isinstance(part, Mapping) else children(part)) is None:
            parts[at] = part
        elif len(parts) > _MOST_PARTS:
            raise SpecError(f"{path} has too many ways round its cycles to be compared")
        else:
            parts[f"the type of {at}"] = type(part).__name__.removeprefix("immutable_")
            inside = (*inside, id(part))
            for key, child in found[1].items():
                add(child, f"{at}[{key!r}]" if found[0] == ITEM else f"{at}.{key}", inside)

    add(value, path, ())
    return parts


def frozen(parts: Observation) -> Observation:
    """The same with copies of the tensors, which later writes leave alone."""
    return {
        path: part.detach().clone().requires_grad_(part.requires_grad) if isinstance(part, Tensor) else part
        for path, part in parts.items()
    }


def first_difference(eager: Observation, traced: Observation) -> str | None:
    """Says which part is the first to differ, and how. None if all agree."""
    for path in {**eager, **traced}:
        if path not in eager or path not in traced:
            return f"{path} is missing {'eagerly' if path in traced else 'when traced'}"
        if problem := _difference(eager[path], traced[path]):
            return f"{path} {problem}"
    return None


def _difference(eager: object, traced: object) -> str | None:
    if isinstance(eager, Tensor) and isinstance(traced, Tensor):
        return _tensor_difference(eager, traced)
    if isinstance(eager, float) and isinstance(traced, float):
        same = math.isclose(eager, traced, rel_tol=1e-4) or (math.isnan(eager) and math.isnan(traced))
    elif isinstance(eager, (Tensor, Proxy)) or isinstance(traced, (Tensor, Proxy)):
        return f"is a {type(eager).__name__} eagerly and a {type(traced).__name__} when traced"
    else:
        equal: Any = eager is traced or eager == traced
        same = bool(equal.all() if hasattr(equal, "all") else equal)
    return None if same else f"is {eager!r} eagerly and {traced!r} when traced"


def _tensor_difference(eager: Tensor, traced: Tensor) -> str | None:
    if eager.is_nested and traced.is_nested:
        return next(filter(None, map(_tensor_difference, eager.unbind(), traced.unbind())), None)
    for name in ("shape", "dtype", "device", "layout", "requires_grad"):
        if getattr(eager, name) != getattr(traced, name):
            return f"has {name} {getattr(eager, name)} eagerly and {getattr(traced, name)} when traced"
    if eager.is_floating_point() and eager.element_size() == 1:  # which torch cannot compare
        eager, traced = eager.float(), traced.float()
    if eager.is_meta or (eager.layout is torch.strided and torch.equal(eager, traced)):
        return None
    # Some kernels add in another order each time.
    rtol = max(1e-4, 4 * torch.finfo(eager.dtype).eps) if eager.is_floating_point() else None
    try:
        torch.testing.assert_close(traced, eager, rtol=rtol, atol=rtol and rtol / 10, equal_nan=True)
    except AssertionError as error:
        return "differs: " + "; ".join(line for line in str(error).splitlines()[1:] if line)
    return None
