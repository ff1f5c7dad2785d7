"""The structure of a tree as plain data, and reading or rebuilding another tree by it."""

import itertools
from collections.abc import Collection, Hashable
from typing import TypeAlias

from torch import Tensor, fx

from tensorlike._base.errors import GuardError
from tensorlike._base.stored import stored_in
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._trees.containers import MODULE, kind_of
from tensorlike._trees.walks import Path, dotted, is_leaf, leaves, refuse_concealed

# A tensor is its index in the plan; tied weights repeat an index. A container is `(label, ((key, layout),
# ...))`, with only the children that lead to a tensor. Being plain, a layout can be a graph node's argument.
Layout: TypeAlias = "int | tuple[str, tuple[tuple[Hashable, Layout], ...]]"
Tensors = dict[int, Tensor]  # by index in the plan


def layout_of(tree: object, ties: bool = True) -> tuple[Layout, list[Path]]:
    """The layout of `tree`, and the first path of each of its tensors."""
    refuse_concealed(tree, "tree")  # and cycles
    paths: list[Path] = []
    return _layout(tree, (), paths, {} if ties else None, False), paths


def _layout(
    node: object, path: Path, paths: list[Path], weights: dict[int, int] | None, owned: bool
) -> Layout:
    kind = kind_of(node)
    if kind is None:
        index = len(paths)
        if owned and weights is not None:
            index = weights.setdefault(id(node), index)
        if index == len(paths):
            paths.append(path)
        return index
    children = []
    for key, child in kind.children(node).items():
        if is_leaf(child) or kind_of(child) is not None:
            layout = _layout(child, (*path, key), paths, weights, kind is MODULE)
            if isinstance(layout, int) or layout[1]:
                children.append((key, layout))
    return kind.label(node), tuple(children)


def _indices(layout: Layout) -> list[int]:
    if isinstance(layout, int):
        return [layout]
    return [index for _, child in layout[1] for index in _indices(child)]


@stored_in("tensorlike._layout")
@NodeTarget(has_effect=True)
def read(tree: object, layout: Layout, at: Path) -> Tensors:
    """The tensors of `tree` by index, or a `GuardError` where it departs from `layout`.

    `at` names the root in messages. Traced graphs call this function, so its name and arguments are fixed.
    """
    if isinstance(tree, fx.Proxy) and (call := recorded(read, (tree, layout, at))):
        return call.result
    found: Tensors = {}
    _read(tree, layout, at, found)
    return found


@stored_in("tensorlike._layout")
@NodeTarget()
def rebuild(tree: object, layout: Layout, tensors: Tensors) -> object:
    """A new tree like `tree`, which `read` has accepted, that holds `tensors`. Traced graphs call it too."""
    if isinstance(layout, int):
        return tensors[layout]
    if isinstance(tree, fx.Proxy):
        own = {index: tensors[index] for index in _indices(layout)}
        if call := recorded(rebuild, (tree, layout, own)):
            return call.result
    kind = kind_of(tree)
    assert kind is not None
    children = kind.children(tree)
    return kind.rebuild(tree, {key: rebuild(children[key], child, tensors) for key, child in layout[1]})


def tensors_of(tree: object, layout: Layout, count: int, name: str) -> list[Tensor]:
    """`read` as a list of all `count` tensors, for a tree that is called `name` in messages."""
    found: Tensors = {}
    _read(tree, layout, (name,), found)
    return [found[index] for index in range(count)]


def _read(node: object, layout: Layout, path: Path, found: Tensors) -> None:
    if isinstance(layout, int):
        if not is_leaf(node):
            raise GuardError(f"{dotted(path)}: expected a tensor, got {_name(node)}")
        if layout in found and found[layout] is not node:
            raise GuardError(
                f"{dotted(path)}: expected a weight tied to an earlier one, got a separate tensor"
            )
        found[layout] = node
        return
    if isinstance(node, fx.Proxy):
        traced = read(node, layout, path)
        found.update({index: traced[index] for index in _indices(layout) if index not in found})
        return
    label, expected = layout
    kind = kind_of(node)
    name = None if kind is None else kind.label(node)
    # Tracing turns the modules that only hold others into plain ones.
    if kind is None or not (name == label or (kind is MODULE and "Module" in (label, name))):
        raise GuardError(f"{dotted(path)}: expected {label}, got {_name(node)}")
    children = kind.children(node)
    for key, child in expected:
        if key not in children:
            raise GuardError(f"{dotted((*path, key))}: missing; {dotted(path)} has {key_list(children)}")
        _read(children[key], child, (*path, key), found)
    if len(children) > len(expected):
        known = dict(expected)
        for key, value in children.items():
            extra = [] if key in known else leaves(value, (*path, key))
            if extra:
                raise GuardError(f"{dotted(extra[0][0])}: unexpected tensor")


def key_list(keys: Collection[Hashable]) -> str:
    shown = [repr(key) for key in itertools.islice(keys, 10)]
    return ", ".join(shown + ["..."] * (len(keys) > 10)) or "no keys"


def _name(node: object) -> str:
    kind = kind_of(node)
    return "None" if node is None else type(node).__name__ if kind is None else kind.label(node)
