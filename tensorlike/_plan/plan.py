"""`TensorVisitorPlan`: the tensors of a nested object, found once and visited many times."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling

from tensorlike._base.collector import uncollected
from tensorlike._base.errors import SpecError
from tensorlike._base.origin import caller
from tensorlike._base.recording import is_tracing
from tensorlike._base.stored import stored_in
from tensorlike._plan.overwrite import overwrite, writable
from tensorlike._plan.readers import Reader, generate_reader
from tensorlike._trees.containers import MODULE, kind_of
from tensorlike._trees.layout import Layout, layout_of, rebuild, tensors_of
from tensorlike._trees.walks import Path, dotted, is_leaf, require_tree, walk

Tree = TypeVar("Tree")
KeyPath = str | int | tuple[object, ...]

_MAX_READERS = 4


@stored_in("tensorlike._plan")
class TensorVisitorPlan:
    """The tensors of `tree`, depth first in declaration order, for reuse on any tree of the same structure.

    Two trees have the same structure when their tensors sit at the same paths, in containers of the same
    types. A weight that modules share counts once, at its first path. Another structure raises `GuardError`
    before anything is modified. The plan keeps no tensor alive.

    >>> tl.TensorVisitorPlan({"actor": nn.Linear(4, 2), "log_std": torch.zeros(2)}).all_tensor_key_paths
    ['actor.weight', 'actor.bias', 'log_std']
    """

    @uncollected
    def __init__(self, tree: object) -> None:
        require_tree(tree, "tree")
        if isinstance(tree, fx.Proxy):
            raise SpecError("a Proxy does not show its structure; build the plan beforehand, from an example")
        layout, paths = layout_of(tree)
        self._layout: Layout = layout
        self._paths: list[Path] = paths
        self._readers: dict[type[object], Reader] = {}
        self._types: dict[Path, type[object]] = {}
        # Each place in the tree, with the number of tensors that come before it.
        self._starts: dict[Path, int] = {}
        ends: list[Path] = []
        count = 0
        for path, node in walk(tree):
            while ends and ends[-1][:-1] != path[: len(ends[-1]) - 1]:
                self._starts[ends.pop()] = count
            self._starts[path] = count
            if is_leaf(node):
                count += count < len(paths) and paths[count] == path
            elif kind_of(node) is not None:
                self._types[path] = fx.GraphModule if isinstance(node, fx.GraphModule) else type(node)
                if isinstance(node, (list, tuple, nn.Sequential, nn.ModuleList, nn.ParameterList)):
                    ends.append((*path, str(len(node)) if kind_of(node) is MODULE else len(node)))
        for end in ends:
            self._starts[end] = count

    @property
    def all_tensor_key_paths(self) -> list[str]:
        """The path of each tensor, such as `"layers.2.weight"`."""
        return [dotted(path) for path in self._paths]

    def all_tensors(self, tree: object) -> list[Tensor]:
        """The tensors of `tree`, in the plan's order.

        >>> plan = tl.TensorVisitorPlan({"a": torch.zeros(1), "b": torch.zeros(1)})
        >>> plan.all_tensors({"b": torch.tensor([2]), "a": torch.tensor([1])})
        [tensor([1]), tensor([2])]
        """
        return self._read(tree, "tree")

    def map(self, tree: Tree, fn: Callable[..., Tensor], *others: object) -> Tree:
        """A new tree like `tree` that holds `fn(tensor, *tensors_of_others)` in place of each tensor.

        >>> state = {"hidden": torch.ones(2), "steps": 3}
        >>> tl.TensorVisitorPlan(state).map(state, torch.neg)
        {'hidden': tensor([-1., -1.]), 'steps': 3}
        """
        columns = [self._read(other, f"others[{n}]") for n, other in enumerate(others)]
        results = {}
        for index, tensor in enumerate(self._read(tree, "tree")):
            results[index] = fn(tensor, *[column[index] for column in columns])
            if not is_leaf(results[index]):
                got = type(results[index]).__name__
                raise SpecError(f"{dotted(self._paths[index], 'tree')}: fn must return a tensor, got {got}")
        return cast(Tree, rebuild(tree, self._layout, results))

    def map_tensors(self, a: object, b: object, fn: Callable[[Tensor, Tensor, int], Tensor | None]) -> int:
        """Calls `fn(tensor_of_a, tensor_of_b, index)` for each tensor, and returns how many there are.

        A result other than None is copied into `a`'s tensor, so Parameters keep their identity. The copies
        are made once every call has returned, and no gradient is recorded.

        >>> online, target = nn.Linear(4, 2), nn.Linear(4, 2)
        >>> tl.TensorVisitorPlan(online).map_tensors(target, online, lambda old, new, _: old.lerp(new, 0.01))
        2
        """
        targets, sources = self._read(a, "a"), self._read(b, "b")
        origin = tuple(caller("map_tensors", None)) if is_tracing() else ()
        writable(tuple(targets), tuple(self._read(a, "a")), tuple(self._paths), origin)
        with torch.no_grad():
            results = [fn(target, sources[index], index) for index, target in enumerate(targets)]
            overwrite(targets, results, self._paths)
        return len(targets)

    def keys_ending(
        self, suffix: KeyPath, owner: type[object] | tuple[type[object], ...] | None = None
    ) -> list[bool]:
        """For each tensor, whether its path ends with the keys of `suffix`, inside an `owner` if given.

        >>> plan = tl.TensorVisitorPlan(nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2)))
        >>> plan.keys_ending("weight", owner=nn.Linear)
        [True, False, False, False]
        """
        wanted = _keys(suffix, suffix)
        return [
            _keys(path, suffix)[::-1][: len(wanted)] == wanted[::-1]
            and (owner is None or any(issubclass(self._types[path[:n]], owner) for n in range(len(path))))
            for path in self._paths
        ]

    def first_index(self, prefix: KeyPath) -> int:
        """The number of tensors that come before `prefix`, whose last index may be one past a list's end."""
        wanted = _keys(prefix, prefix)
        for path, start in self._starts.items():
            if _keys(path, prefix)[: len(wanted)] == wanted:
                return start
        raise SpecError(f"the plan has no path that starts with {prefix!r}")

    def all_keys_between(self, lower: KeyPath, upper: KeyPath) -> list[bool]:
        """For each tensor, whether it comes at or after the prefix `lower` and before the prefix `upper`.

        >>> tl.TensorVisitorPlan({"layers": [torch.ones(1)] * 3}).all_keys_between("layers.1", "layers.3")
        [False, True, True]
        """
        start, stop = self.first_index(lower), self.first_index(upper)
        if start > stop:
            raise SpecError(f"lower ({lower!r}) comes after upper ({upper!r})")
        return [start <= index < stop for index in range(len(self._paths))]

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<TensorVisitorPlan of {len(self)} tensors>"

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_readers": {}}

    def _read(self, tree: object, name: str) -> list[Tensor]:
        if is_compiling():
            return tensors_of(tree, self._layout, len(self._paths), name)
        reader = self._readers.get(type(tree))
        tensors = None if reader is None else reader(tree)
        if tensors is None:
            tensors = tensors_of(tree, self._layout, len(self._paths), name)
            wanted = reader is None and len(self._readers) < _MAX_READERS
            if wanted and not any(isinstance(value, fx.Proxy) for value in (tree, *tensors)):
                self._readers[type(tree)] = generate_reader(tree, self._layout)
        return tensors


def _keys(path: KeyPath, like: KeyPath) -> list[str]:
    """The keys of `path` as text. Against dotted text, a key with dots (a state dict's) counts as many."""
    keys = [str(key) for key in path] if isinstance(path, tuple) else [str(path)] * (path != "")
    return keys if isinstance(like, tuple) else [part for key in keys for part in key.split(".")]
