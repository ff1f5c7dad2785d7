"""The containers of a batch: which keys they must have, and finding the values under them.

Traced graphs call `has_entries` and `values_at`, so their names and arguments are a stored format.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch.fx import Proxy

from tensorlike._base.level import OFF, current_level
from tensorlike._base.origin import Origin, failure
from tensorlike._match.matcher import value_text
from tensorlike._nodes.targets import guard_target, recorded
from tensorlike._schemas.entries import Stack, are_alike, batch_size_of, entries, joined, pieces
from tensorlike._schemas.failures import Failure, label_of, origin_of
from tensorlike._schemas.outline import Keys, Outline
from tensorlike._spec.arrays import sizes_text
from tensorlike._trees.layout import key_list, record

# (optional, keys, strict, batch_size), as plain data for a node to hold. `keys` is ((key, frame), ...), or
# None for a tensor; `batch_size` has text for a size that is free or named.
KeyTree: TypeAlias = tuple[bool, "tuple[tuple[str, KeyTree], ...] | None", bool, tuple[int | str, ...] | None]
Found = dict[Keys, Any]
# Given a node, its path, whether it is strict and the failures so far, returns what to check in its place.
Reader = Callable[[Any, Keys, bool, list[Failure]], Any]


def frame_of(outline: Outline, strict: bool = False) -> KeyTree:
    if outline.spec is not None:
        return outline.may_be_absent(), None, False, None
    strict, axes = strict or outline.strict, outline.batch_size
    keys = tuple((key, frame_of(child, strict)) for key, child in outline.keys.items())
    batch_size = (
        None if axes is None else tuple(int(axis) if axis.isdecimal() else axis for axis in axes.split())
    )
    return outline.may_be_absent(), keys, strict, batch_size


def batch_size_fits(sizes: Any, wanted: tuple[int | str, ...]) -> bool:
    if len(sizes) != len(wanted):
        return False
    for axis, fixed in enumerate(wanted):  # noqa: SIM110 (a generator takes twice as long)
        if type(fixed) is int and sizes[axis] != fixed:
            return False
    return True


def find(
    node: Any, frame: KeyTree, path: Keys, found: Found, failures: list[Failure], read: Reader | None = None
) -> None:
    """Notes the value at each path of `frame`, as far as containers are real, and where they fall short."""
    optional, keys, strict, batch_size = frame
    node = node if read is None else read(node, path, strict, failures)
    absent = [] if optional or not path else [piece.member for piece in pieces(node) if piece.value is None]
    if absent:
        failures.append(Failure(path, "missing", label_of(path, absent[0]) + ": missing"))
        return
    if node is None and optional and (path or keys is None):
        return
    children = None if keys is None or isinstance(node, Proxy) else entries(node)
    if children is None and keys is not None and not isinstance(node, Proxy):
        if not (node is None and optional):
            got = value_text(joined(node)[0] if type(node) is Stack else node)
            failures.append(Failure(path, "type", f"{label_of(path)}: expected a container, got {got}"))
        return
    found[path] = node
    if children is None or keys is None:
        return
    sizes = None if batch_size is None else batch_size_of(node)
    if sizes is not None and batch_size is not None and not batch_size_fits(sizes, batch_size):
        problem = f"{label_of(path)}: expected batch_size {sizes_text(batch_size)}, got {sizes_text(sizes)}"
        failures.append(Failure(path, "batch_size", problem))
    for key, child in keys:
        if key in children or child[0]:
            find(children.get(key), child, (*path, key), found, failures, read)
        else:
            problem = f"{label_of((*path, key))}: missing; {label_of(path)} has {key_list(children)}"
            if any([str(name).startswith(key + ".") for name in itertools.islice(children, 100)]):
                problem += "\n  a dot in a path opens a container; write a key with dots in a tuple: ('a.b',)"
            failures.append(Failure((*path, key), "missing", problem))
    if strict:
        known = dict(keys)
        for extra in [(*path, str(key)) for key in children if key not in known]:
            failures.append(
                Failure(extra, "unexpected", f"{label_of(extra)}: not in the schema, which is strict")
            )


def raise_first(failures: list[Failure], origin: Origin, assumed: bool = False) -> None:
    if failures and (assumed or current_level() != OFF):
        raise failure(origin.named(""), failures[0].message, assumed)


def open_proxies(frame: KeyTree, path: Keys, found: Found, origin: Origin) -> list[Keys]:
    """Adds the values inside each Proxy that stands for a container, and returns those Proxies' paths."""
    node = found.get(path)
    if frame[1] is None:
        return []
    if not isinstance(node, Proxy):
        return [at for key, child in frame[1] for at in open_proxies(child, (*path, key), found, origin)]
    has_entries(node, frame, path, origin_of(path, origin))
    inner = _paths(frame, ())[1:]
    values = values_at(node, tuple(inner))
    found.update({path + keys: values[index] for index, keys in enumerate(inner)})
    return [path]


def _paths(frame: KeyTree, at: Keys) -> list[Keys]:
    return [at, *(path for key, child in frame[1] or () for path in _paths(child, (*at, key)))]


@guard_target("type")
def has_entries(
    tree: Any, frame: KeyTree, path: Keys, origin: tuple[Any, ...], assumed: bool = False
) -> None:
    """Raises unless the containers in `tree` fit `frame`."""
    if isinstance(tree, Proxy) and recorded(has_entries, (tree, frame, path), origin, assumed):
        return
    found: Found = {}
    failures: list[Failure] = []
    find(tree, frame, path, found, failures)
    raise_first(failures + uneven_stacks(found), Origin(*origin), assumed)


def uneven_stacks(found: Found) -> list[Failure]:
    problem = (
        ": a graph needs one tensor here, but the members of the lazy stack differ in shape, dtype or keys"
    )
    return [
        Failure(path, "type", label_of(path) + problem)
        for path, node in found.items()
        if type(node) is Stack and entries(node) is None and not are_alike(pieces(node))
    ]


def values_at(tree: Any, paths: tuple[Keys, ...]) -> Any:
    """The value at each path, or None. A path's parent comes before it."""
    if isinstance(tree, Proxy):
        return record(values_at, tree, paths)
    tables: dict[Keys, Any] = {(): entries(tree)}
    values = []
    for path in paths:
        node = (tables[path[:-1]] or {}).get(path[-1])
        tables[path] = entries(node)
        whole = joined(node)
        values.append(whole[0] if len(whole) == 1 else None)
    return values


vars(values_at)["only_reads"] = True  # so a pass may erase its node
