"""Words a `check` that has no template: its condition as it was written, and the values in it.

The values are read again from the caller's frame, so only those are shown whose reading can have no effect.
"""

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike import _nodes
from tensorlike._base.deferring import is_deferring
from tensorlike._base.errors import GuardError
from tensorlike._base.origin import Origin, written_call
from tensorlike._base.recording import recorder_for
from tensorlike._base.sites import frame_outside, is_ours
from tensorlike._base.torch_private import compile_time
from tensorlike._match.matcher import value_text
from tensorlike._match.values import CHECK_FAILED
from tensorlike._spec.arrays import describe

_METADATA = ("ndim", "shape", "dtype", "device", "requires_grad")
_MEASURING_METHODS = ("dim", "ndimension", "size", "numel", "nelement", "stride", "element_size")
_SHOWN_TYPES: tuple[type[object], ...] = (
    *(int, float, str, type(None), torch.dtype, torch.device),
    *(torch.SymInt, torch.SymFloat, torch.SymBool, Tensor, Proxy),
)
# What holds a field of a class with slots, and of a named tuple.
_FIELD_TYPES: tuple[type[object], ...] = (MemberDescriptorType, type(vars(Origin)["file"]))
_MOST_VALUES = 8


def require_as_written(condition: object, origin: Origin) -> None:
    if is_dynamo_compiling():  # which has no frame to read
        _nodes.require(condition, _compiled_heading(origin.file, origin.line), (), origin)
        return
    frame = frame_outside(sys._getframe(1), is_ours)
    written = _condition_of(written_call(frame, "check"))
    is_traced = recorder_for(condition) is not None
    if not is_traced and not (origin.error and is_deferring()):
        # A check that passes pays nothing for its values. One that fails runs again, with them.
        with contextlib.suppress(GuardError):
            _nodes.require(condition, _heading(written), (), origin._replace(error=None))
            return
    values = dict(_Reader(frame, is_traced).values_in(written)) if written else {}
    shown = list(values.items())[:_MOST_VALUES]
    lines = [_escaped(_heading(written)), *(f"  {_escaped(text)} is {field}" for text, (field, _) in shown)]
    template = "\n".join(lines) if shown else _heading(written)
    _nodes.require(condition, template, tuple(value for _, (_, value) in shown), origin)


def _condition_of(call: ast.Call | None) -> ast.expr | None:
    if call is None:
        return None
    found = next(iter(call.args or [word.value for word in call.keywords if word.arg == "condition"]), None)
    return None if isinstance(found, ast.Starred) else found


@functools.lru_cache(maxsize=4096)
def _heading(written: ast.expr | None) -> str:
    return CHECK_FAILED if written is None else f"{CHECK_FAILED}: {ast.unparse(written)}"


@compile_time()
def _compiled_heading(file: str, line: int) -> str:
    calls = [call for call in Origin("", file, line).site.calls() if ast.unparse(call.func).endswith("check")]
    return _heading(_condition_of(calls[0] if len(calls) == 1 else None))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


class _UnreadableError(Exception):
    """Reading this again might do something."""


class _Reader:
    def __init__(self, frame: FrameType, is_traced: bool) -> None:
        self._names: dict[str, object] = {**frame.f_globals, **frame.f_locals}
        self._is_traced = is_traced

    def values_in(self, node: ast.expr, is_whole: bool = True) -> Iterator[tuple[str, tuple[str, object]]]:
        """The largest parts that can be read: the text of each, its field in a template, and its value."""
        try:
            value = self._read(node)
        except (_UnreadableError, LookupError, TypeError, RuntimeError):
            for part in self._parts(node):
                yield from self.values_in(part, is_whole=False)
            return
        text = ast.unparse(node)
        is_literal = isinstance(node, (ast.Constant, ast.UnaryOp)) or text.startswith("torch.")
        if not is_literal and not is_whole and _is_shown(value):
            may_be_array = describe(value) is not None or (isinstance(value, Proxy) and not _is_measure(node))
            field = "{:brief}" if may_be_array else "{!r}" if isinstance(value, str) else "{}"
            yield text, (field + self._owner_text(node), value)

    def _owner_text(self, node: ast.expr) -> str:
        """The whole shape, after one of its sizes. A graph would have to keep the tensor for that."""
        while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)) and not self._is_traced:
            if isinstance(node, ast.Call):
                node = node.func if _is_measure(node) else node.args[0]  # or else it is `len`
            else:
                node = node.value
            with contextlib.suppress(_UnreadableError):
                if describe(owner := self._read(node)) is not None:
                    return _escaped(f" ({ast.unparse(node)} is {value_text(owner)})")
        return ""

    def _parts(self, node: ast.expr) -> list[ast.expr]:
        """A graph would compute them on every call, so it gets only those that Python surely has."""
        match node:
            case ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first) if self._is_traced:
                return [first]
            case ast.Compare(left, _, [right, *_]) if self._is_traced:
                return [left, right]
            case ast.Lambda() | ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                return []
            case ast.Call(callee, arguments):
                return [callee.value, *arguments] if isinstance(callee, ast.Attribute) else arguments
        return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.Name(name):
                return self._names[name]
            case ast.Attribute(owner, name):
                return _attribute(self._read(owner), name)
            case ast.Subscript(owner, index):
                items = self._read(owner)
                if type(items) in (tuple, list, dict, torch.Size) or _is_measure(owner):
                    return items[self._index(index)]
            case ast.Call(ast.Attribute(owner, name), arguments, []) if name in _MEASURING_METHODS:
                if isinstance(tensor := self._read(owner), (Tensor, Proxy)):
                    return getattr(tensor, name)(*map(self._read, arguments))
            case ast.Call(ast.Name("len"), [argument], []):
                if isinstance(items := self._read(argument), Tensor):
                    return items.shape[0]  # `len` would pin a traced size
                if type(items) in (tuple, list, dict, str) or _is_measure(argument):
                    return len(items)
        raise _UnreadableError

    def _index(self, node: ast.expr) -> object:
        if isinstance(node, ast.Slice):
            return slice(*(part and self._index(part) for part in (node.lower, node.upper, node.step)))
        if type(index := self._read(node)) not in (int, str):
            raise _UnreadableError
        return index


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, Proxy) or describe(owner) is not None:
        is_plain = name in _METADATA
    elif isinstance(owner, nn.Module):
        is_plain = not hasattr(type(owner), name) or not hasattr(getattr(type(owner), name), "__get__")
    else:
        stored = inspect.getattr_static(owner, name, _attribute)  # any function stands for "not stored"
        is_plain = type(stored) in _FIELD_TYPES or not hasattr(stored, "__get__")
    if not is_plain or not hasattr(owner, name):
        raise _UnreadableError
    return getattr(owner, name)


def _is_measure(node: ast.expr) -> bool:
    """Whether it is written as a rank, a shape, a size or the like."""
    match node:
        case ast.Subscript(owner):
            return _is_measure(owner)
        case ast.Attribute(_, name) | ast.Call(ast.Attribute(_, name)):
            return name in (*_METADATA, *_MEASURING_METHODS)
    return False


def _is_shown(value: object, levels: int = 3) -> bool:
    if isinstance(value, (tuple, list)):
        return (
            levels > 0
            and len(value) <= _MOST_VALUES
            and all(_is_shown(item, levels - 1) and describe(item) is None for item in value)
        )
    return isinstance(value, _SHOWN_TYPES) or describe(value) is not None
