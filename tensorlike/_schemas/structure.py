"""The containers of a batch: which keys they must have, and finding the values under them.

Traced graphs call `has_entries` and `values_at`, so their names and arguments are a stored format.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from torch.fx import Proxy

from tensorlike._base.level import is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._match.matcher import value_text
from tensorlike._schemas.entries import Stack, are_alike, batch_size_of, entries, joined, stack_members
from tensorlike._schemas.failures import Failure, label_of, origin_of
from tensorlike._schemas.outline import Keys, Outline
from tensorlike._spec.arrays import sizes_text
from tensorlike._trees.layout import key_list

# (optional, keys, strict, batch_size), as plain data for a node to hold. `keys` is ((key, KeyTree), ...), or
# None for a tensor; `batch_size` has text for a size that is free or named.
_BatchSize: TypeAlias = tuple[int | str, ...]
_Keys: TypeAlias = "tuple[tuple[str, tuple[bool, _Keys | None, bool, _BatchSize | None]], ...]"
KeyTree: TypeAlias = tuple[bool, "_Keys | None", bool, _BatchSize | None]
Found = dict[Keys, object]
# Given a value, its path, whether it is strict and the failures so far, returns what to check in its place.
Substitute = Callable[[object, Keys, bool, list[Failure]], object]

_UNEVEN = ": a graph needs one tensor here, but the members of the lazy stack differ in shape, dtype or keys"


def key_tree_of(outline: Outline, strict: bool = False) -> KeyTree:
    if outline.spec is not None:
        return outline.may_be_absent(), None, False, None
    strict = strict or outline.strict
    keys = tuple((key, key_tree_of(child, strict)) for key, child in outline.keys.items())
    sizes = tuple(int(axis) if axis.isdecimal() else axis for axis in (outline.batch_size or "").split())
    return outline.may_be_absent(), keys, strict, None if outline.batch_size is None else sizes


def batch_size_fits(sizes: Sequence[int] | None, wanted: _BatchSize) -> bool:
    """Whether a container's batch size is the wanted one. A container without one passes."""
    if sizes is None:
        return True
    if len(sizes) != len(wanted):
        return False
    for axis, fixed in enumerate(wanted):  # noqa: SIM110 (a generator takes twice as long)
        if type(fixed) is int and sizes[axis] != fixed:
            return False
    return True


def find(
    node: object,
    key_tree: KeyTree,
    path: Keys,
    found: Found,
    failures: list[Failure],
    read: Substitute | None,
) -> None:
    """Notes the value at each path of `key_tree`, as far as containers are real, and what they lack."""
    optional, keys, strict, batch_size = key_tree
    node = node if read is None else read(node, path, strict, failures)
    absent = [] if optional or not path else [at for at, value, _ in stack_members(node) if value is None]
    if absent:
        failures.append(Failure(path, "missing", label_of(path, absent[0]) + ": missing"))
    if absent or (node is None and optional):
        return
    if keys is None or isinstance(node, Proxy):
        found[path] = node
        return
    children = entries(node)
    if children is None:
        got = value_text(joined(node)[0] if type(node) is Stack else node)
        failures.append(Failure(path, "type", f"{label_of(path)}: expected a container, got {got}"))
        return
    found[path] = node
    if batch_size is not None and not batch_size_fits(batch_size_of(node), batch_size):
        problem = f"expected batch_size {sizes_text(batch_size)}, got {sizes_text(batch_size_of(node) or ())}"
        failures.append(Failure(path, "batch_size", f"{label_of(path)}: {problem}"))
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
            problem = f"{label_of(extra)}: not in the schema, which is strict"
            failures.append(Failure(extra, "unexpected", problem))


def find_or_raise(
    tree: object, key_tree: KeyTree, path: Keys, origin: Origin, assumed: bool, read: Substitute | None
) -> Found:
    """`find` for a graph, which stops at the first failure and cannot hold an uneven lazy stack."""
    found: Found = {}
    failures: list[Failure] = []
    find(tree, key_tree, path, found, failures, read)
    problems = [entry.message for entry in failures] + [
        label_of(at) + _UNEVEN
        for at, node in found.items()
        if type(node) is Stack and entries(node) is None and not are_alike(stack_members(node))
    ]
    if problems and is_enforced(assumed):
        raise origin.named("").failure(problems[0], assumed)
    return found


def open_proxies(key_tree: KeyTree, path: Keys, found: Found, origin: Origin) -> list[tuple[Keys, Proxy]]:
    """Adds the values inside each Proxy that stands for a container, and returns those Proxies by path."""
    node, keys = found.get(path), key_tree[1]
    if keys is None:
        return []
    if not isinstance(node, Proxy):
        return [at for key, child in keys for at in open_proxies(child, (*path, key), found, origin)]
    has_entries(node, key_tree, path, origin_of(path, origin))
    inner = _paths(key_tree, ())[1:]
    values = values_at(node, tuple(inner))
    found.update({path + at: values[index] for index, at in enumerate(inner)})
    return [(path, node)]


def _paths(key_tree: KeyTree, at: Keys) -> list[Keys]:
    return [at, *(path for key, child in key_tree[1] or () for path in _paths(child, (*at, key)))]


@NodeTarget("type")
def has_entries(
    tree: object, key_tree: KeyTree, path: Keys, origin: StoredOrigin, assumed: bool = False
) -> None:
    """Raises unless the containers in `tree` have the keys and batch sizes of a key tree."""
    if not (isinstance(tree, Proxy) and recorded(has_entries, (tree, key_tree, path), origin, assumed)):
        find_or_raise(tree, key_tree, path, Origin.of(origin), assumed, None)


@NodeTarget(only_reads=True)
def values_at(tree: object, paths: tuple[Keys, ...]) -> list[object]:
    """The value at each path, or None. A path's parent comes before it."""
    if isinstance(tree, Proxy) and (call := recorded(values_at, (tree, paths))):
        return call.result
    tables: dict[Keys, dict[Hashable, object] | None] = {(): entries(tree)}
    values = []
    for path in paths:
        node = (tables[path[:-1]] or {}).get(path[-1])
        tables[path] = entries(node)
        whole = joined(node)
        values.append(whole[0] if len(whole) == 1 else None)
    return values
