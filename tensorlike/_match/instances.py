"""Type tests for the members of a union that are no Specs. A pattern knows a class only by its name."""

import numbers
import sys
import weakref

import torch
from torch.compiler import is_dynamo_compiling

from tensorlike._base.torch_private import compile_time
from tensorlike._spec.arrays import library_of
from tensorlike._trees.containers import MODULE, kind_of
from tensorlike._trees.walks import is_leaf

_classes: weakref.WeakValueDictionary[str, type[object]] = weakref.WeakValueDictionary()
# As for a type checker, an int is a float. NumPy's scalars and traced numbers count too.
_NUMBERS: dict[str, tuple[type[object], ...]] = {
    "builtins:bool": (bool, torch.SymBool),
    "builtins:int": (numbers.Integral, torch.SymBool, torch.SymInt),
    "builtins:float": (numbers.Real, torch.SymBool, torch.SymInt, torch.SymFloat),
    "builtins:complex": (numbers.Complex, torch.SymBool, torch.SymInt, torch.SymFloat),
}


def class_name(cls: type[object]) -> str:
    """The text under which a pattern holds a class."""
    _classes[_name(cls)] = cls
    return _name(cls)


def _name(cls: type[object]) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_instance(value: object, name: str) -> bool:
    """`isinstance` by name. An array counts only for array classes, and not as `Sized` or `Hashable`."""
    if type(value) is torch.Tensor:  # the usual case; a member that admits every tensor is a Spec
        return False
    if _is_subclass(type(value), name):
        return True
    cls = None if is_dynamo_compiling() else _class_named(name)
    # JAX's tracers are arrays by `isinstance` alone.
    return cls is not None and library_of(cls) is not None and isinstance(value, cls)


@compile_time()
def _is_subclass(kind: type[object], name: str) -> bool:
    if name in _NUMBERS:
        return issubclass(kind, _NUMBERS[name]) or _name(kind) in ("numpy:bool", "numpy:bool_")
    if any(_name(base) == name for base in kind.__mro__):
        return True
    cls = _class_named(name)
    return cls is not None and library_of(kind) is None and issubclass(kind, cls)


def _class_named(name: str) -> type[object] | None:
    """Finds a class without importing: one whose module is not loaded has no instances."""
    module, _, path = name.partition(":")
    found = _classes.get(name) or getattr(sys.modules.get(module), path, None)
    return found if isinstance(found, type) else None


def holds_arrays(value: object, depth: int = 6) -> bool:
    """Whether an annotation of `value` could have put a Spec on it, or on something inside it.

    The depth is bounded because a value may lead back to itself.
    """
    kind = kind_of(value)
    if kind is None or kind is MODULE or depth == 0:
        return is_leaf(value)
    return any([holds_arrays(child, depth - 1) for child in kind.children(value).values()])
