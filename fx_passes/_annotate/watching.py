"""What instrumented functions call, and the record of the calls that returned."""

import dataclasses
import sys
import weakref
from typing import TypeAlias, TypeVar

import torch
from torch.compiler import is_compiling
from torch.fx import Proxy

from fx_passes._torch_private.execution import unobserved
from tensorlike import is_tracing
from tensorlike._internal import inline_only

# All of these are plain tuples, so that pytest-xdist can send them from its workers.
Place: TypeAlias = tuple[str, int, str]  # the file, the line of the `def`, and the name
# A value: its kind, its dtype, its shape, and its items. The items of a list or a dict are merged into one.
# A dataclass has its name in place of a dtype.
Sighting: TypeAlias = tuple[str, str, tuple[int, ...], tuple["Sighting", ...]]
Sizes: TypeAlias = tuple[tuple[str, int], ...]  # the numbers that a Spec could name, by their text there
Call: TypeAlias = tuple[tuple[tuple[str, Sighting], ...], Sizes]

TENSOR, ARRAY, PROXY, OTHER, RESULT = "torch.Tensor", "numpy.ndarray", "Proxy", "object", "return"
UNEVEN = -1  # a size that differs between the items of a list or a dict
_LONGEST_TUPLE, _DEEPEST = 8, 3
_Result = TypeVar("_Result")

calls: dict[Place, set[Call]] = {}
# By the id of a frame. A call that raises leaves its entry to be overwritten.
_running: dict[int, tuple[Place, list[tuple[str, Sighting]], dict[str, int]]] = {}
_built_with: dict[int, dict[str, int]] = {}  # the ints that a constructor got, by the id of its instance


@inline_only
def enter(place: Place, arguments: tuple[tuple[str, object], ...], counts_now: bool) -> None:
    if is_compiling():
        return
    frame = id(sys._getframe(1))
    _running.pop(frame, None)
    if is_tracing() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]  # it is public
        proxies = tuple((name, (PROXY, "", (), ())) for name, value in arguments if type(value) is Proxy)
        if proxies and place[2] == "forward":
            calls.setdefault(place, set()).add((proxies, ()))
        return
    with unobserved():
        seen = [(name, sighting_of(value)) for name, value in arguments]
    given = {name: value for name, value in arguments if type(value) is int}
    sizes = {f"{{{name}}}": value for name, value in given.items()}
    if arguments and arguments[0][0] == "self":
        built_with = _fields_of_configs(arguments) | given if place[2] == "__init__" else None
        sizes.update(_sizes_of(arguments[0][1], built_with))
    if counts_now:
        _record(place, seen, sizes)
    else:
        _running[frame] = (place, seen, sizes)


@inline_only
def leave(result: _Result) -> _Result:
    if not is_compiling() and (call := _running.pop(id(sys._getframe(1)), None)) is not None:
        with unobserved():
            _record(call[0], [*call[1], (RESULT, sighting_of(result))], call[2])
    return result


def _record(place: Place, seen: list[tuple[str, Sighting]], sizes: dict[str, int]) -> None:
    """Keeps only the numbers that equal a size, or else a step counter would make each call a new one."""
    parts = [sighting for _, sighting in seen]
    for part in parts:
        parts += part[3]
    present = {size for part in parts for size in part[2]}
    # A constructor's arguments never change, and a size may follow from them.
    kept = tuple((name, size) for name, size in sizes.items() if size in present or name[0] != "{")
    calls.setdefault(place, set()).add((tuple(seen), kept))


def _fields_of_configs(arguments: tuple[tuple[str, object], ...]) -> dict[str, int]:
    configs = [value for _, value in arguments[1:] if dataclasses.is_dataclass(type(value))]
    fields = (field for each in configs for field in getattr(each, "__dict__", {}).items())
    return {name: value for name, value in fields if type(value) is int}


def _sizes_of(instance: object, built_with: dict[str, int] | None) -> dict[str, int]:
    """Its int attributes, and the arguments of its constructor."""
    kind = type(instance)
    if built_with is not None and kind.__weakrefoffset__ and id(instance) not in _built_with:
        _built_with[id(instance)] = built_with
        weakref.finalize(instance, _built_with.__delitem__, id(instance))
    attributes = object.__getattribute__(instance, "__dict__") if kind.__dictoffset__ else {}
    own = {f"{{self.{name}}}": value for name, value in list(attributes.items()) if type(value) is int}
    return {**own, **_built_with.get(id(instance), {})}


def sighting_of(value: object, depth: int = 0) -> Sighting:
    kind = type(value)
    if issubclass(kind, torch.Tensor) or f"{kind.__module__}.{kind.__name__}" == ARRAY:
        return _array_sighting(value)
    if isinstance(value, tuple) and kind is tuple and len(value) <= _LONGEST_TUPLE and depth < _DEEPEST:
        return "tuple", "", (), tuple(sighting_of(item, depth + 1) for item in value)
    if kind in (tuple, list, dict) and isinstance(value, (tuple, list, dict)) and depth < _DEEPEST:
        if isinstance(value, dict) and not all(type(key) is str for key in value):
            return OTHER, "", (), ()
        items = list(value.values() if isinstance(value, dict) else value)
        if not all(issubclass(type(item), torch.Tensor) for item in items):
            return OTHER, "", (), ()
        return merged("tuple..." if kind is tuple else kind.__name__, [*map(_array_sighting, items)])
    if dataclasses.is_dataclass(kind):
        return OTHER, kind.__name__, (), ()
    is_plain = value is None or kind in (bool, int, float, str)
    return ("None" if value is None else kind.__name__) if is_plain else OTHER, "", (), ()


def _array_sighting(array: object) -> Sighting:
    is_tensor = isinstance(array, torch.Tensor)
    try:
        shape, dtype = tuple(array.shape), array.dtype  # type: ignore[attr-defined]  # NumPy is optional
    except RuntimeError:  # a nested tensor, or a lazy parameter
        return OTHER, "", (), ()
    if not all(type(size) is int for size in shape) or not (is_tensor or dtype.kind in "biufc"):
        return OTHER, "", (), ()
    return TENSOR if is_tensor else ARRAY, str(dtype).removeprefix("torch."), shape, ()


def merged(kind: str, items: list[Sighting]) -> Sighting:
    """A container whose items one Spec is to describe. They must be tensors of one rank."""
    if not items:
        return kind, "", (), ()
    if {(item[0], len(item[2])) for item in items} != {(TENSOR, len(items[0][2]))}:
        return OTHER, "", (), ()
    axes = zip(*(item[2] for item in items), strict=True)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else UNEVEN for sizes in axes)
    return kind, "", (), ((TENSOR, "|".join(sorted({item[1] for item in items})), shape, ()),)
