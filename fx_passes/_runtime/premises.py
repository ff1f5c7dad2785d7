"""The guard that stands in for proved ones. Saved modules name it and hold its arguments: a stored format."""

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from fx_passes._torch_private.execution import is_any_autocast_enabled
from tensorlike._internal import (
    TORCH_NAMES,
    NodeTarget,
    Origin,
    StoredClause,
    StoredOrigin,
    _nodes,
    is_enforced,
    recorded,
    slow_path_reasons,
    stored_in,
)

ADVICE = "a guard was removed because of a proof that rests on this; run the pass again, or use the original"
_HAS_MPS: bool = torch.backends.mps.is_built()


@stored_in("fx_passes._premises")
@NodeTarget("metadata")
def premises(
    anchor: object,
    default_dtype: torch.dtype | None,
    state: tuple[object, ...],
    clauses: tuple[StoredClause, ...],
    origin: StoredOrigin,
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
    if is_enforced(assumed):
        raise Origin.of(origin)._replace(message=ADVICE).failure(problem, assumed)
