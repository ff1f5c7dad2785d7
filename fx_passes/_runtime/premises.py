"""The guard that stands in for proved ones. Saved modules name it and hold its arguments: a stored format."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from fx_passes._torch_private import is_any_autocast_enabled
from tensorlike._internal import (
    OFF,
    TORCH_NAMES,
    Clause,
    Origin,
    _nodes,
    current_level,
    failure,
    guard_target,
    recorded,
    slow_path_reasons,
    stored_in,
)

ADVICE = "a guard was removed because of a proof that rests on this; run the pass again, or use the original"
_HAS_MPS: bool = torch.backends.mps.is_built()


@stored_in("fx_passes._premises")
@guard_target("metadata")
def premises(
    anchor: Any,
    default_dtype: torch.dtype | None,
    state: tuple[Any, ...],
    clauses: tuple[Clause, ...],
    origin: tuple[Any, ...],
    assumed: bool = False,
) -> None:
    """Raises unless the module's tensors in `state` meet their clauses and, given a `default_dtype`, that is
    torch's and autocast is off. `anchor` is any input: it shows when the module is being traced again.
    """
    may_be_traced = isinstance(anchor, Proxy) or (not is_dynamo_compiling() and slow_path_reasons)
    if may_be_traced and recorded(premises, (anchor, default_dtype, state, clauses), origin, assumed):
        return
    if state:
        _nodes.match(state, clauses, assumed=assumed)
    if default_dtype is None:
        return
    if is_any_autocast_enabled() or (_HAS_MPS and torch.is_autocast_enabled("mps")):
        problem = "expected no autocast"
    elif torch.get_default_dtype() is not default_dtype:
        problem = f"expected the default dtype {TORCH_NAMES[default_dtype]}"
    else:
        return
    if assumed or current_level() != OFF:
        raise failure(Origin(*origin)._replace(message=ADVICE), problem, assumed)


def premises_text(default_dtype: torch.dtype | None, clauses: tuple[Clause, ...]) -> list[str]:
    precision = (
        [] if default_dtype is None else ["no autocast", f"the default dtype is {TORCH_NAMES[default_dtype]}"]
    )
    return precision + [f"{clause[1]} is {clause[0]}" for clause in clauses]
