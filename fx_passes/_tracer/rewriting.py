"""Keeps sizes dynamic through `len`, `int`, `float`, `min`, `max` and `math`, which insist on plain numbers.

Replacing those builtins would reach every thread, and `type(n) is int` would stop being true. So when a run
passes a size to one, the function that made the call gets, until the trace ends, a copy of its code that calls
a twin, and the run is repeated. For anything but a traced size, a twin is the original.
"""

import builtins
import dis
import functools
import gc
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fx_passes._tracer.runs import thread
from fx_passes._tracer.scalars import compute, is_number, is_traced

# With other bytecode the sizes are pinned, which is safe.
_KNOWS_BYTECODE: bool = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
_MATH = "sqrt exp log log2 log10 log1p pow sin cos tan tanh atan isqrt gcd lcm fabs fmod isnan isinf isfinite"


def _twin(function: Callable[..., Any]) -> Callable[..., Any]:
    def twin(*args: Any, **kwargs: Any) -> Any:
        numbers = (
            args[0]
            if function in (min, max) and len(args) == 1 and isinstance(args[0], (tuple, list))
            else args
        )
        if not kwargs and any(map(is_traced, numbers)) and all(map(is_number, numbers)):
            if function.__module__ == "builtins":  # the stock tracer wraps only `math`
                traced = next(filter(is_traced, numbers))
                traced.recorder.note("size as int", traced.argument())
            return compute(function, *numbers) if len(numbers) > 1 or numbers is args else numbers[0]
        operations = getattr(thread.run, "operations", None)
        if function in (int, float) and len(args) == 1 and isinstance(args[0], Tensor) and operations:
            return operations.converted(function, args[0])
        return function(*args, **kwargs)

    return twin


def _length(value: Any) -> Any:
    method = getattr(type(value), "__len__", None)
    if isinstance(method, types.FunctionType) and is_traced(length := method(value)):
        return length
    return len(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    return type(args[0].value) if len(args) == 1 and is_traced(args[0]) else type(*args, **kwargs)


_math = types.ModuleType("math")
vars(_math).update(vars(math), **{name: _twin(getattr(math, name)) for name in _MATH.split()})
_CONVERTERS: dict[int, Any] = {
    **{id(kind): _twin(kind) for kind in (int, float)},
    **{id(getattr(math, name)): getattr(_math, name) for name in _MATH.split()},
    id(len): _length,
    id(math): _math,
}
_CHOOSERS: dict[int, Any] = {id(function): _twin(function) for function in (min, max)}
_TWINS: dict[int, Any] = {**_CONVERTERS, **_CHOOSERS, id(type): _type}


class _Load(NamedTuple):
    """An instruction that loads a global in order to call it, or one of its attributes."""

    name: str
    start: int
    end: int
    line: int | None
    pushes_null: bool


@functools.lru_cache(maxsize=1024)
def _loads(code: types.CodeType) -> list[_Load]:
    instructions = list(dis.get_instructions(code))
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found = []
    for index, instruction in enumerate(instructions):
        if instruction.opname != "LOAD_GLOBAL":
            continue
        following = instructions[index + 1 :]
        pushes_null = sys.version_info >= (3, 11) and bool((instruction.arg or 0) & 1)
        is_called = pushes_null if sys.version_info >= (3, 11) else _is_callee(following)
        if is_called or following[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval == "math":
            start = instruction.offset - 2 * (instructions[index - 1].opname == "EXTENDED_ARG")
            found.append(_Load(instruction.argval, start, following[0].offset, lines[start], pushes_null))
    return found


def _is_callee(following: list[dis.Instruction]) -> bool:
    """For Python 3.10, which does not mark callees: whether the value just loaded is what a call consumes."""
    above = 0
    for instruction in following:
        if instruction.opname == "CALL_FUNCTION" and instruction.arg == above:
            return True
        if instruction.opcode in dis.hasjabs or instruction.opcode in dis.hasjrel:
            return False
        above += dis.stack_effect(instruction.opcode, instruction.arg)
        if above < 1:
            return False
    return False


def _resolve(name: str, namespace: dict[str, Any]) -> int:
    return id(namespace.get(name, vars(builtins).get(name)))


def _with_twins(code: types.CodeType, namespace: dict[str, Any]) -> types.CodeType:
    constants = [_with_twins(c, namespace) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    bytecode = bytearray(code.co_code)
    for load in _loads(code):
        twin = _TWINS.get(_resolve(load.name, namespace))
        high, low = divmod(len(constants), 256)
        words = [("EXTENDED_ARG", high)] * bool(high) + [("LOAD_CONST", low)]
        if load.pushes_null:
            words.insert(0 if sys.version_info < (3, 13) else len(words), ("PUSH_NULL", 0))
        room = (load.end - load.start) // 2 - len(words)
        if twin is not None and room >= 0 and high < 256:
            constants.append(twin)
            words += [("NOP", 0)] * room
            bytecode[load.start : load.end] = bytes(
                byte for name, arg in words for byte in (dis.opmap[name], arg)
            )
    return code.replace(co_code=bytes(bytecode), co_consts=tuple(constants))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


class Rewriter:
    def __init__(self) -> None:
        self._wanted: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        self._tried: dict[int, types.CodeType] = {}
        self._originals: dict[types.FunctionType, types.CodeType] = {}

    def wants(self, frame: types.FrameType, converting: bool) -> bool:
        """Asks for the frame's function to be rewritten, if its current line calls something that has a twin."""
        twins = _CONVERTERS if converting else _CHOOSERS
        return self._want(frame.f_code, frame.f_globals, twins, frame.f_lineno)

    def wants_type(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        """Asks for `type(size)` to be `int` in this code."""
        return self._want(code, namespace, {id(type): _type}, None)

    def _want(
        self, code: types.CodeType, namespace: dict[str, Any], twins: dict[int, Any], line: int | None
    ) -> bool:
        if not _KNOWS_BYTECODE or id(code) in self._tried:
            return False
        if not any(_resolve(name, namespace) in twins for name in code.co_names):
            return False
        if not any(
            line in (None, load.line) and _resolve(load.name, namespace) in twins for load in _loads(code)
        ):
            return False
        self._wanted[id(code)] = (code, namespace)
        return True

    def rewrite(self) -> bool:
        """Rewrites what was asked for, and says whether there was anything."""
        wanted, self._wanted = self._wanted, {}
        if not wanted:
            return False
        self._tried.update({key: code for key, (code, _) in wanted.items()})
        # A frame does not know its function, but every function refers to its globals.
        for function in gc.get_referrers(*{id(space): space for _, space in wanted.values()}.values()):
            if type(function) is types.FunctionType and any(
                id(code) in wanted for code in _nested(function.__code__)
            ):
                self._originals.setdefault(function, function.__code__)
                function.__code__ = _with_twins(function.__code__, function.__globals__)
                self._tried.update({id(code): code for code in _nested(function.__code__)})
        return True

    def restore(self) -> None:
        for function, code in self._originals.items():
            function.__code__ = code
