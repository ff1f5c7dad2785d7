"""Keeps sizes dynamic through `len`, `int`, `float`, `min`, `max` and `math`, which insist on plain numbers.

Replacing those builtins would reach every thread, and `type(n) is int` would stop being true. So when a run
passes a size to one, the function that made the call gets, until the trace ends, a copy of its code that
calls a twin, and the run is repeated.
"""

import builtins
import contextlib
import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from fx_passes._sandbox.code import bytecode
from fx_passes._tracer.rewriting import traced_builtins
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.rewriting.recompiling import instrumented, nested

# With other bytecode the sizes are pinned, which is safe.
_KNOWS_BYTECODE: bool = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
_NULL_COMES_FIRST: bool = sys.version_info < (3, 13)


class _Load(NamedTuple):
    """An instruction that loads a method, `math`, or a global in order to call it or its attribute."""

    name: str  # that of a method starts with a dot, and that of an attribute has one
    start: int
    end: int
    line: int | None


@functools.lru_cache(maxsize=1024)
def _loads(code: CodeType) -> list[_Load]:
    instructions = bytecode.instructions(code)
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found = []
    for index, each in enumerate(instructions):
        is_method = (
            bytecode.MARKS_CALLEES and _is_method_load(each) and each.argval in traced_builtins.METHODS
        )
        member = bytecode.called_attribute(code, index) if each.argval != "math" else None
        if (
            is_method
            or member
            or bytecode.loads_global_callee(code, each)
            or (each.opname == "LOAD_GLOBAL" and each.argval == "math")
        ):
            start = each.offset - 2 * (instructions[index - 1].opname == "EXTENDED_ARG")
            name = f"{each.argval}.{member}" if member else "." * is_method + each.argval
            found.append(_Load(name, start, instructions[index + 1].offset, lines[start]))
    return found


def _is_method_load(load: dis.Instruction) -> bool:
    return load.opname == "LOAD_METHOD" or (load.opname == "LOAD_ATTR" and "NULL|self" in load.argrepr)


def _twin(name: str, namespace: dict[str, object], among: dict[int, object]) -> object:
    if name.startswith("."):
        return traced_builtins.METHODS.get(name[1:]) if id(int) in among else None
    if "." in name:
        module, _, member = name.partition(".")
        holder = namespace.get(module, vars(builtins).get(module))
        is_wanted = id(type if holder is object else int) in among
        return traced_builtins.holder_of_twin(holder, member) if is_wanted else None
    return traced_builtins.twin_of(namespace.get(name, vars(builtins).get(name)), among)


def _with_twins(code: CodeType, namespace: dict[str, object]) -> CodeType:
    constants = [_with_twins(c, namespace) if isinstance(c, CodeType) else c for c in code.co_consts]
    words = bytearray(code.co_code)
    for load in _loads(code):
        twin = _twin(load.name, namespace, traced_builtins.ALL)
        high, low = divmod(len(constants), 256)
        new = [("EXTENDED_ARG", high)] * bool(high) + [("LOAD_CONST", low)]
        argument = words[load.start + 1 + 2 * (words[load.start] == dis.EXTENDED_ARG)]
        if load.name.startswith("."):
            new.append(("SWAP", 2))  # so that the object becomes the twin's argument
        elif bytecode.MARKS_CALLEES and argument & 1:
            new.insert(0 if _NULL_COMES_FIRST else len(new), ("PUSH_NULL", 0))
        room = (load.end - load.start) // 2 - len(new)
        if twin is not None and room >= 0 and high < 256:
            constants.append(twin)
            new += [("NOP", 0)] * room
            words[load.start : load.end] = bytes(byte for name, arg in new for byte in (dis.opmap[name], arg))
    return code.replace(co_code=bytes(words), co_consts=tuple(constants))


def functions_of(codes: list[CodeType]) -> list[FunctionType]:
    return [each for each in (gc.get_referrers(*codes) if codes else ()) if type(each) is FunctionType]


def _functions_around(
    code: CodeType, namespace: dict[str, object], nearby: Iterable[object]
) -> list[FunctionType]:
    """The functions that have this code, or that make the one which has."""

    def among(candidates: Iterable[object]) -> list[FunctionType]:
        functions = [
            each for each in candidates if type(each) is FunctionType and each.__globals__ is namespace
        ]
        return [each for each in functions if any(inner is code for inner in nested(each.__code__))]

    # Most are found by name. For the rest, every function refers to its globals, but that search is slow.
    first, _, rest = getattr(code, "co_qualname", code.co_name).partition(".")
    owner = namespace.get(first)
    member = vars(owner).get(rest.partition(".")[0]) if isinstance(owner, type) else owner
    if "<locals>" not in rest or code.co_name.endswith(("comp>", "genexpr>")):
        candidates: list[Any] = [getattr(member, "__func__", member)]
        while hasattr(candidates[-1], "__wrapped__"):
            candidates.append(candidates[-1].__wrapped__)
        if found := among(candidates):
            return found
    return among(nearby) or among(gc.get_referrers(namespace))


class Rewriter:
    """Gives functions code that calls traced builtins, and their own code back when the trace ends."""

    def __init__(self, opener: Callable[[list[Construct]], object]) -> None:
        self._opener = opener
        self._structured: dict[int, tuple[CodeType, dict[str, object]]] = {}  # to report their constructs
        self._instrumented: set[FunctionType] = set()
        self.version = 0
        self._wanted: dict[int, tuple[CodeType, dict[str, object]]] = {}
        self._tried: dict[int, CodeType] = {}
        self._originals: dict[FunctionType, CodeType] = {}

    def wants(self, frame: FrameType, among: dict[int, object]) -> bool:
        """Asks for the frame's function to be rewritten, if its current line calls one of these twins."""
        while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("numpy."):
            frame = frame.f_back
        return self._want(frame.f_code, frame.f_globals, among, frame.f_lineno)

    def may_call(self, frame: FrameType, builtin: object) -> bool:
        """Whether the current line names this builtin itself, and not a twin."""
        loads = (load for load in _loads(frame.f_code) if load.line == frame.f_lineno)
        return any(
            frame.f_globals.get(load.name, frame.f_builtins.get(load.name)) is builtin for load in loads
        )

    def wants_classes(self, code: CodeType, namespace: dict[str, object]) -> None:
        """Asks to see what this code asks with `type` and `isinstance`, and for `type(size)` to be `int`."""
        self._want(code, namespace, traced_builtins.of(type, isinstance), None)

    def wants_constructs(self, code: CodeType, namespace: dict[str, object]) -> None:
        """Asks for the function to report its loops and statements."""
        if not any(inner is code for each in self._instrumented for inner in nested(each.__code__)):
            self._structured[id(code)] = (code, namespace)

    @property
    def has_wishes(self) -> bool:
        return bool(self._wanted)

    def original_of(self, function: FunctionType) -> CodeType:
        return self._originals.get(function, function.__code__)

    def _want(
        self, code: CodeType, namespace: dict[str, object], among: dict[int, object], line: int | None
    ) -> bool:
        if not _KNOWS_BYTECODE or id(code) in self._tried:
            return False
        words = [*code.co_names, *(f".{name}" for name in traced_builtins.METHODS if name in code.co_names)]
        words += [load.name for load in _loads(code)] if id(int) in among or "object" in words else []
        names = {name for name in words if _twin(name, namespace, among) is not None}
        if not names or not any(line in (None, load.line) and load.name in names for load in _loads(code)):
            return False
        self._wanted[id(code)] = (code, namespace)
        return True

    def rewrite(self, nearby: Iterable[object] = ()) -> bool:
        """Rewrites what was asked for, and says whether there was anything. It looks in `nearby` first."""
        wanted, self._wanted, structured, self._structured = self._wanted, {}, self._structured, {}
        functions = [f for each in structured.values() for f in _functions_around(*each, nearby)]
        plain = [
            f
            for key, each in wanted.items()
            if key not in self._tried
            for f in _functions_around(*each, nearby)
        ]
        self._tried.update({key: code for key, (code, _) in wanted.items()})
        for function in dict.fromkeys([*functions, *plain]):
            code = self._originals.setdefault(function, function.__code__)
            if function in functions and function not in self._instrumented:
                self._instrumented.add(function)
                constructs: list[Construct] = []
                code = instrumented(code, function.__globals__, self._opener(constructs), constructs) or code
            elif function in self._instrumented:
                continue
            self._tried.update({id(inner): inner for inner in nested(function.__code__)})
            function.__code__ = _with_twins(code, function.__globals__)
            self._tried.update({id(inner): inner for inner in nested(function.__code__)})
        self.version += bool(wanted)
        return bool(wanted)

    @contextlib.contextmanager
    def as_written(self) -> Iterator[None]:
        """Gives the functions whose source was rewritten their own code meanwhile."""
        codes = {function: function.__code__ for function in self._instrumented}
        for function in codes:
            function.__code__ = self._originals[function]
        try:
            yield
        finally:
            for function, code in codes.items():
                function.__code__ = code

    def forget_constructs(self) -> None:
        """Takes back the rewriting of source, for a flat graph."""
        for function in self._instrumented:
            function.__code__ = _with_twins(self._originals[function], function.__globals__)
            self._tried.update({id(inner): inner for inner in nested(function.__code__)})
        self._instrumented.clear()
        self._structured.clear()

    def restore(self) -> None:
        for function, code in self._originals.items():
            function.__code__ = code
