"""The record of one failed check of a schema, and how its message names a path."""

from typing import Any, NamedTuple

from tensorlike._base.origin import Origin
from tensorlike._schemas.outline import Keys


class Failure(NamedTuple):
    """One thing that is wrong with a batch.

    `kind` is "missing", "unexpected", "type", "batch_size", "shape", "dtype", "device", "gradient",
    "values", "check" or "coercion". Where elements are at fault, the last three fields count them and give
    the first few.
    """

    path: Keys
    kind: str
    message: str
    bad_count: int = 0
    bad_indices: tuple[tuple[int, ...], ...] = ()
    bad_values: tuple[Any, ...] = ()


def label_of(path: Keys, member: tuple[int, ...] = ()) -> str:
    label = ".".join(path) or "the batch"
    return label + " of member " + ", ".join([str(index) for index in member]) if member else label


def origin_of(path: Keys, origin: Origin) -> Origin:
    return origin.named(label_of(path))
