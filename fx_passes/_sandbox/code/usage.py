"""Which code a plain run goes through, and which names that code loads and stores."""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from fx_passes._live.places import ATTRIBUTE, ITEM
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.interrupts import TraceFunction, following
from fx_passes._sandbox.code.sites import is_installed, is_ours, is_users
from tensorlike._internal import Bytecode, Site

# With these, code can reach an attribute without naming it.
_DYNAMIC: frozenset[str] = frozenset({"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter"})
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib")
_IMPORTERS: frozenset[str] = frozenset({"modules", "import_module", "__import__"})
_OF_GRADIENTS: frozenset[str] = frozenset({"grad", "grad_fn", "backward", "zero_grad"})
_INERT = ("EXTENDED_ARG", "NOP", "PRECALL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LOADS: dict[str, bool] = {"LOAD_GLOBAL": True, "LOAD_NAME": True, "LOAD_DEREF": False}  # whether a global
_STORES: dict[str, bool] = {"STORE_GLOBAL": True, "DELETE_GLOBAL": True, "STORE_DEREF": False}


class Use(NamedTuple):
    """What code does with a value at once: it takes these steps, and then reads, or else assigns."""

    steps: tuple[tuple[str, str | int], ...] = ()
    assigns: bool = False

    def first(self, how: str) -> bool:
        return bool(self.steps) and self.steps[0][0] == how

    def rest(self) -> "Use":
        return Use(self.steps[1:], self.assigns)

    @property
    def is_assignment(self) -> bool:
        return self.assigns and not self.steps


ANY_USE = Use()


class Access(NamedTuple):
    """A use of a global, a variable of a closure or, for an import inside a function, a module."""

    name: str
    is_global: bool
    use: Use
    site: Site


class Usage:
    """The code and the lines that the plain runs of a model have gone through."""

    def __init__(self) -> None:
        self.executed: dict[CodeType, dict[str, object]] = {}  # with its globals, whoever wrote it
        self._written: dict[CodeType, None] = {}  # of that, the user's
        # Code is compared by value, so one key may stand for functions of several files.
        self._other_globals: dict[CodeType, dict[int, dict[str, object]]] = {}
        self.lines: dict[CodeType, set[int]] = {}  # of the user's code that the graph will replace
        self.names: set[str] = set()  # that this code mentions
        self.asked: set[str] = set()  # of those, what the user's own code may ask an object for by name

    @contextlib.contextmanager
    def watching(
        self, on_new: Callable[[FrameType], None], is_replaced: Callable[[FrameType], bool]
    ) -> Iterator[None]:
        """`on_new` sees the first frame of each code, and `is_replaced` each frame of the user's."""
        executed: dict[CodeType, dict[str, object]] = self.executed
        lines: dict[CodeType, set[int]] = self.lines
        lines.clear()
        # By the id of each code, since hashing code is slow: what follows its lines, if it is the user's.
        followers: dict[int, TraceFunction | None] = {}
        met: list[CodeType] = []  # which keeps those ids in use
        # An import is no part of the call. To undo what it does would leave half a module behind.
        importing: list[FrameType] = []

        def during_import(frame: FrameType, event: str, argument: object) -> TraceFunction:
            if event == "call":
                importing.append(frame)
            elif event == "return":
                importing.clear()
            return during_import

        def follower_of(frame: FrameType) -> TraceFunction | None:
            code: CodeType = frame.f_code
            met.append(code)
            if frame.f_globals.get("__name__") in _IMPORT_SYSTEM:
                return during_import
            if code not in executed:
                executed[code] = frame.f_globals
                on_new(frame)
            namespace: dict[str, object] = executed[code]
            if not _is_written(code, namespace):
                return None
            self._written[code] = None
            ran: set[int] | None = None

            def on_event(frame: FrameType, event: str, argument: object) -> TraceFunction | None:
                nonlocal ran
                if ran is not None and event != "call":
                    ran.add(frame.f_lineno)
                    return on_event
                if not is_replaced(frame):
                    return None
                if frame.f_globals is not namespace:
                    self._other_globals.setdefault(code, {})[id(frame.f_globals)] = frame.f_globals
                if ran is None:
                    ran = lines.setdefault(code, set())
                    self.names |= names_in(code)
                    self.asked.update(() if is_installed(frame.f_globals) else asked_in(code))
                return on_event

            return on_event

        def on_call(frame: FrameType, event: str, argument: object) -> object:
            if importing:
                return None
            try:
                follower = followers[id(frame.f_code)]
            except KeyError:
                follower = followers[id(frame.f_code)] = follower_of(frame)
            return follower and follower(frame, event, argument)

        with following(on_call):
            yield

    def users_code(self) -> list[tuple[CodeType, dict[str, object]]]:
        return [(code, namespace) for code in self._written for namespace in self.globals_of(code)]

    def globals_of(self, code: CodeType) -> list[dict[str, object]]:
        return [self.executed[code], *self._other_globals.get(code, {}).values()]

    def may_differentiate(self) -> bool:
        """Whether any code that has run, but for ours, may make or use gradients."""
        others = (code for code in self.executed if not is_ours(code.co_filename))
        return not all(map(_OF_GRADIENTS.isdisjoint, map(names_in, others)))

    @property
    def is_dynamic(self) -> bool:
        return not _DYNAMIC.isdisjoint(self.names)

    def accesses(self, code: CodeType) -> list[Access]:
        lines = self.lines.get(code)
        return [access for access in _accesses(code) if access.site.line in lines] if lines else []

    def imports(self, code: CodeType) -> Iterator[ModuleType]:
        """The modules that the lines which ran have imported. A relative name may be that of any parent's."""
        if not _IMPORTERS.isdisjoint(code.co_names):
            texts = [self.executed[code].get("__name__"), *code.co_consts]
            yield from filter(None, (sys.modules.get(text) for text in texts if type(text) is str))
        if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
            parents = str(self.executed[code].get("__package__") or "").split(".")
            for each, line in bytecode.with_lines(code):
                if each.opname == "IMPORT_NAME" and line in self.lines[code]:
                    paths = ([*parents[:depth], each.argval] for depth in range(len(parents) + 1))
                    names = (".".join(path).strip(".") for path in paths)
                    yield from filter(None, map(sys.modules.get, names))


def _is_written(code: CodeType, namespace: dict[str, object]) -> bool:
    """Whether a user wrote this code. The constructor of a named tuple only looks so."""
    return is_users(code.co_filename) and not str(namespace.get("__name__")).startswith(
        ("namedtuple_", "fx_passes.")
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset([*code.co_names, *(text for text in code.co_consts if type(text) is str)])


def asked_in(code: CodeType) -> list[str]:
    texts = () if _DYNAMIC.isdisjoint(code.co_names) else code.co_consts
    return [text for text in texts if type(text) is str and text.isidentifier() and not text.startswith("__")]


@functools.lru_cache(maxsize=4096)
def _accesses(code: CodeType) -> list[Access]:
    pairs = bytecode.with_lines(code)
    branching = {line for each, line in pairs if "JUMP" in each.opname and "IF" in each.opname}
    found = []
    for position, (each, line) in enumerate(pairs):
        is_global = _LOADS.get(each.opname, _STORES.get(each.opname))
        if is_global is not None and line is not None:
            use = _use_after(code, position) if each.opname in _LOADS else Use(assigns=True)
            if use.assigns and line in branching:  # it may not have come to that
                use = use._replace(assigns=False)
            found.append(Access(each.argval, is_global, use, Site.of_code(code, line)))
    return found


def use_of_attribute(frame: FrameType, name: str) -> Use:
    """What a frame, which is reading this attribute, does with it."""
    code = Bytecode.of(frame.f_code)
    running = code.instructions[position := code.position(frame.f_lasti)]
    is_plain = running.opname in bytecode.ATTRIBUTE_LOADS and running.argval == name
    return _use_after(frame.f_code, position) if is_plain else ANY_USE


@functools.lru_cache(maxsize=16384)
def _use_after(code: CodeType, position: int) -> Use:
    nearby = Bytecode.of(code).instructions[position + 1 : position + 24]
    ahead = [each for each in nearby if each.opname not in _INERT]
    steps: list[tuple[str, str | int]] = []
    while len(ahead) >= 2:
        first, second = ahead[:2]
        if first.opname in ("COPY", "DUP_TOP") and first.arg in (1, None) and second.opname == "LOAD_ATTR":
            is_augmented = any(each.opname == "STORE_ATTR" and each.argval == second.argval for each in ahead)
            return Use((*steps, (ATTRIBUTE, second.argval))) if is_augmented else Use(tuple(steps))
        if first.opname in ("STORE_ATTR", "DELETE_ATTR"):
            return Use((*steps, (ATTRIBUTE, first.argval)), assigns=True)
        if first.opname in bytecode.ATTRIBUTE_LOADS:
            if first.argval == "get" and _is_call_with_key(ahead[1:4]):
                return Use((*steps, (ITEM, second.argval)))
            steps.append((ATTRIBUTE, first.argval))
            del ahead[0]
        elif first.opname in _CONSTANTS and type(first.argval) in (str, int):
            if second.opname == "STORE_SUBSCR":
                return Use((*steps, (ITEM, first.argval)), assigns=True)
            if second.opname == "DUP_TOP_TWO" or (second.opname == "COPY" and second.arg == 2):
                return Use((*steps, (ITEM, first.argval)))
            if second.opname != "BINARY_SUBSCR" and second.argrepr != "[]":
                break
            steps.append((ITEM, first.argval))
            del ahead[:2]
        else:
            break
    return Use(tuple(steps))


def _is_call_with_key(ahead: list[dis.Instruction]) -> bool:
    """As in `.get("key")` and `.get("key", 0)`."""
    count = next((n for n, each in enumerate(ahead) if each.opname not in _CONSTANTS), 0)
    return count > 0 and ahead[count].opname in ("CALL", "CALL_METHOD") and ahead[count].arg == count
