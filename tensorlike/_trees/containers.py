"""The kinds of container that a tree is made of: how to list the children of each, and how to rebuild it."""

import copy
import dataclasses
import sys
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import fx, nn

from tensorlike._base.torch_private import module_tables, pytree_node

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from tensordict import LazyStackedTensorDict, TensorDict

Children = Mapping[Any, object]
_Node = TypeVar("_Node")


class ContainerKind(Generic[_Node]):
    """One kind of container."""

    def label(self, node: _Node) -> str:
        """What two containers must have in common to be the same structure."""
        return type(node).__name__

    def children(self, node: _Node) -> Children:
        """The children by key, in declaration order."""
        raise NotImplementedError

    def rebuild(self, node: _Node, changed: Children) -> object:
        """A new container like `node` in which the children in `changed` are replaced."""
        raise NotImplementedError


class _Mapping(ContainerKind[Children]):
    def label(self, node: Children) -> str:
        return "dict"

    def children(self, node: Children) -> Children:
        # A plain dict, so that looking for a key cannot make a defaultdict invent it.
        return node if type(node) is dict else dict(node.items())

    def rebuild(self, node: Any, changed: Children) -> object:
        entries = {**node, **changed}
        if hasattr(node, "default_factory"):
            return type(node)(node.default_factory, entries)
        return entries if type(node) is dict else type(node)(entries)


class _Sequence(ContainerKind[list[object] | tuple[object, ...]]):
    def label(self, node: Sequence[object]) -> str:
        return "list" if isinstance(node, list) else "tuple"

    def children(self, node: Sequence[object]) -> Children:
        return dict(enumerate(node))

    def rebuild(self, node: list[object] | tuple[object, ...], changed: Children) -> object:
        return type(node)([changed.get(index, item) for index, item in enumerate(node)])


class _NamedTuple(ContainerKind[NamedTuple]):
    def children(self, node: NamedTuple) -> Children:
        return {name: getattr(node, name) for name in node._fields}

    def rebuild(self, node: Any, changed: Children) -> object:
        return type(node)(**{**self.children(node), **changed})


class _Dataclass(ContainerKind["DataclassInstance"]):
    def children(self, node: "DataclassInstance") -> Children:
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}

    def rebuild(self, node: "DataclassInstance", changed: Children) -> object:
        # Not through __init__: __post_init__ has had its say on these values and must not apply twice.
        new = object.__new__(type(node))
        # Attributes besides the fields come from __post_init__ as a rule; torch 2.9 cannot compile the look.
        has_more = hasattr(type(node), "__post_init__") or not torch.compiler.is_dynamo_compiling()
        more = getattr(node, "__dict__", {}) if has_more else {}
        cached = [name for name in more if isinstance(getattr(type(node), name, None), cached_property)]
        for name, value in {**more, **self.children(node), **changed}.items():
            if name not in cached:  # it would be stale
                object.__setattr__(new, name, value)
        return new


class _Module(ContainerKind[nn.Module]):
    def label(self, node: nn.Module) -> str:
        return "Module" if isinstance(node, fx.GraphModule) else type(node).__name__

    def children(self, node: nn.Module) -> Children:
        # getattr is how a tracer learns that a parameter is used; the tables alone would give it a constant.
        return {name: getattr(node, name) for table in module_tables(node) for name, _ in table.items()}

    def rebuild(self, node: nn.Module, changed: Children) -> object:
        tables = module_tables(node)
        places = [(n, name) for n, table in enumerate(tables) for name in table if name in changed]
        new = copy.deepcopy(node, {id(tables[n][name]): changed[name] for n, name in places})
        for n, name in places:
            module_tables(new)[n][name] = changed[name]
        return new


class _TensorDict(ContainerKind["TensorDict"]):
    def label(self, node: "TensorDict") -> str:
        return "TensorDict"

    def children(self, node: "TensorDict") -> Children:
        return dict(node.items())

    def rebuild(self, node: "TensorDict", changed: Mapping[Hashable, Any]) -> object:
        # Built afresh: a copy of a TensorDict that views another would write through to it.
        batch_size, device = node.batch_size, node.device
        for value in changed.values():
            while value.shape[: len(batch_size)] != batch_size:
                batch_size = batch_size[:-1]
            if getattr(value, "device", None) != device:
                device = None
        names = node.names[: len(batch_size)]
        return sys.modules["tensordict"].TensorDict(
            {**self.children(node), **changed},
            batch_size=batch_size,
            device=device,
            names=names if any(name is not None for name in names) else None,
        )


class _TensorClass(_TensorDict):
    def label(self, node: "TensorDict") -> str:
        return type(node).__name__

    def rebuild(self, node: "TensorDict", changed: Children) -> object:
        return _in_class_of(node, super().rebuild(node, changed))


class _LazyStack(ContainerKind["LazyStackedTensorDict"]):
    """Its children are its members: reading one of its keys stacks a copy and promotes dtypes."""

    def children(self, node: "LazyStackedTensorDict") -> Children:
        return dict(enumerate(node.tensordicts))

    def rebuild(self, node: "LazyStackedTensorDict", changed: Children) -> object:
        tensordict = sys.modules["tensordict"]
        members = [changed.get(index, member) for index, member in enumerate(node.tensordicts)]
        stack = tensordict.LazyStackedTensorDict(
            *members, stack_dim=node.stack_dim, stack_dim_name=node.names[node.stack_dim]
        )
        return _in_class_of(node, stack) if tensordict.is_tensorclass(type(node)) else stack


def _in_class_of(tensorclass: Any, contents: object) -> object:
    return type(tensorclass).from_tensordict(contents)


class _Registered(ContainerKind[object]):
    def label(self, node: object) -> str:
        entry = pytree_node(type(node))
        context = None if entry.flatten_with_keys_fn else entry.flatten_fn(node)[1]
        # Children without keys are told apart by the context alone, which may hold their names.
        return type(node).__name__ + ("" if context is None else f"({context!r})")

    def children(self, node: object) -> Children:
        entry = pytree_node(type(node))
        if entry.flatten_with_keys_fn is None:
            return dict(enumerate(entry.flatten_fn(node)[0]))
        return {_plain_key(key): child for key, child in entry.flatten_with_keys_fn(node)[0]}

    def rebuild(self, node: object, changed: Children) -> object:
        entry = pytree_node(type(node))
        children = {**self.children(node), **changed}
        return entry.unflatten_fn(list(children.values()), entry.flatten_fn(node)[1])


def _plain_key(entry: Hashable) -> Hashable:
    for attribute in ("name", "key", "idx"):
        if hasattr(entry, attribute):
            key: Hashable = getattr(entry, attribute)
            return key
    return entry


MAPPING = _Mapping()
SEQUENCE = _Sequence()
NAMED_TUPLE = _NamedTuple()
DATACLASS = _Dataclass()
MODULE = _Module()
TENSORDICT = _TensorDict()
TENSORCLASS = _TensorClass()
LAZY_STACK = _LazyStack()
REGISTERED = _Registered()


def kind_of(node: object) -> ContainerKind[Any] | None:
    """The kind of container that `node` is, or None if it is no container."""
    cls = type(node)
    if cls is dict:
        return MAPPING
    if cls is list or cls is tuple:
        return SEQUENCE
    if node is None or isinstance(node, (int, float, str, torch.Tensor, fx.Proxy, type)):
        return None
    if "tensordict" in sys.modules and sys.modules["tensordict"].is_tensor_collection(cls):
        return _tensordict_kind(node)
    if isinstance(node, tuple) and hasattr(cls, "_fields"):
        return NAMED_TUPLE
    # torch registers the standard library's and FX's own dicts and lists, which are just dicts and lists.
    standard = cls.__module__ in ("collections", "torch.fx.immutable_collections")
    is_plain = (standard and isinstance(node, (dict, list))) or hasattr(cls, "_tensorlike_plain_dataclass")
    if not is_plain and pytree_node(cls) is not None:
        return REGISTERED
    if isinstance(node, nn.Module):
        return MODULE
    if dataclasses.is_dataclass(node):
        return DATACLASS
    if isinstance(node, Mapping):
        return MAPPING
    return SEQUENCE if isinstance(node, (list, tuple)) else None


def _tensordict_kind(node: Any) -> _TensorDict | _LazyStack | None:
    tensordict = sys.modules["tensordict"]
    if type(node) is tensordict.TensorDict:
        return TENSORDICT
    if tensordict.utils.is_non_tensor(node):
        return None
    if tensordict.is_tensorclass(type(node)):
        # A tensorclass has no public way to the TensorDict that it wraps.
        return LAZY_STACK if isinstance(node._tensordict, tensordict.LazyStackedTensorDict) else TENSORCLASS
    return LAZY_STACK if isinstance(node, tensordict.LazyStackedTensorDict) else TENSORDICT
