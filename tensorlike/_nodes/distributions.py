"""The node target of `assert_distribution`. Its name and arguments are a stored format."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import torch
from torch.distributions import Distribution

from tensorlike._base.level import is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_jit_size
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._base.types import Size
from tensorlike._match.aten import keep_in_graph, keep_inputs_alike
from tensorlike._match.matcher import Scope, match_sizes, value_text, with_sizes
from tensorlike._spec.spec import parsed_spec

DISTRIBUTION_SHAPES = ("batch_shape", "event_shape")
_Shapes: TypeAlias = tuple[Sequence[Size], Sequence[Size]]


def shapes_of(d: object, optional: bool, origin: Origin, assumed: bool = False) -> _Shapes | None:
    """The two shapes of a distribution. For anything else it raises, or gives None if it need not."""
    if isinstance(d, Distribution):
        return d.batch_shape, d.event_shape
    if is_enforced(assumed) and not (d is None and optional):
        raise origin.failure(f"expected a torch distribution, got {value_text(d)}", assumed)
    return None


@stored_in("tensorlike._nodes")
@NodeTarget("metadata")
def distribution_shapes(
    shapes: object,
    specs: tuple[str, str],
    sizes: tuple[Mapping[str, object], Mapping[str, object]],
    optional: bool,
    origin: StoredOrigin,
    assumed: bool = False,
) -> None:
    """Holds a batch and an event shape against their Specs, each of which has its given `sizes`.

    `shapes` is the pair, or the distribution itself if the graph does not make that.
    """
    if recorded(distribution_shapes, (shapes, specs, sizes, optional), origin, assumed):
        return
    where = Origin.of(origin)
    pair = cast(_Shapes, shapes) if type(shapes) is tuple else shapes_of(shapes, optional, where, assumed)
    if pair is None or not is_enforced(assumed):
        return
    where = _with_advice(where, pair, specs)
    scope: Scope = {}
    for name, shape, text, given in zip(DISTRIBUTION_SHAPES, pair, specs, sizes, strict=True):
        part = where.named(f"{where.label}.{name}")
        scope = match_sizes(shape, parsed_spec(text), with_sizes(scope, given), part, assumed)
        if any([is_jit_size(size) for size in shape]):  # which only a tensor can carry into the trace
            scope = keep_in_graph(
                torch.zeros(()).expand(tuple(shape)), parsed_spec(text), scope, part, assumed
            )
    keep_inputs_alike(where, "assert_distribution", assumed)


def _with_advice(origin: Origin, shapes: _Shapes, specs: tuple[str, str]) -> Origin:
    """Names the cure if the ranks are wrong, and moving axes from the batch to the event would mend them."""
    batch, event = [len(shape) for shape in shapes]
    for moved in range(batch + 1):
        if _allows_rank(specs[0], batch - moved) and _allows_rank(specs[1], event + moved):
            if moved == 0:
                break
            axes = "axis" if moved == 1 else f"{moved} axes"
            advice = f"log_prob would not sum over the last {axes}; Independent({origin.label}, {moved}) does"
            message = advice if origin.message is None else f"{advice}\n  {origin.message}"
            return Origin(
                origin.label, origin.file, origin.line, origin.function, origin.module, message, origin.error
            )
    return origin


def _allows_rank(spec: str, rank: int) -> bool:
    return any([shape.allows_rank(rank) for shape in parsed_spec(spec).shapes])
