"""How many of an object's references belong to the calls that are running.

Autograd keeps Python objects where no search can see them, so they show only as references that nothing else
explains. What is explained here is therefore a lower bound. An object is passed in a list, so that it has no
name in these frames.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

from torch import fx, nn

_T = TypeVar("_T")

_MOST_CODES = 1024
_PARAMETERS_MAY_BORROW: bool = sys.version_info >= (3, 14)
_SNAPSHOTS_STAY: bool = sys.version_info < (3, 13)
_UNPACKING_CALL: int = dis.opmap["CALL_FUNCTION_EX"]
_JUMPS: frozenset[int] = frozenset({*dis.hasjrel, *dis.hasjabs})
_RESUMABLE: int = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_GRAPH_MODULE: str = fx.GraphModule.__module__
_MODULES: tuple[str, str] = (nn.Module.__module__, _GRAPH_MODULE)


class Tally(NamedTuple):
    unexplained: int  # the references that no running call accounts for
    has_second_name: bool  # two variables of one function are the object


class _Variables(NamedTuple):
    variables: frozenset[str]  # without those that closures share
    as_given: dict[str, int]  # for each parameter, the offset up to which it is what the call was given
    starred: tuple[str, ...]
    repacking: frozenset[int]  # the offsets of calls like `f(a, *args)`, which may keep a new tuple


def _per_code(read: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """A cache by identity: hashing code is slow, and impossible for what dynamo generates."""
    known: dict[int, tuple[CodeType, _T]] = {}

    def cached(code: CodeType) -> _T:
        entry = known.get(id(code))
        if entry is None:
            if len(known) >= _MOST_CODES:
                known.clear()
            entry = known[id(code)] = code, read(code)
        return entry[1]

    return cached


@_per_code
def _names_of(code: CodeType) -> _Variables:
    count = code.co_argcount + code.co_kwonlyargcount
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    steps = list(dis.get_instructions(code))
    loops = any(step.opcode in _JUMPS and step.argval <= step.offset for step in steps)
    stored = {step.argval: 0 if loops else step.offset for step in steps[::-1] if step.opname == "STORE_FAST"}
    parameters = frozenset(code.co_varnames[:count])
    return _Variables(
        frozenset(code.co_varnames) - frozenset(code.co_cellvars),
        {} if code.co_flags & _RESUMABLE else {name: stored.get(name, sys.maxsize) for name in parameters},
        code.co_varnames[count : count + stars],
        frozenset(step.offset for index, step in enumerate(steps) if _follows_a_new_tuple(steps, index)),
    )


def _follows_a_new_tuple(steps: list[dis.Instruction], index: int) -> bool:
    before = [
        "LIST_TO_TUPLE" if step.argrepr == "INTRINSIC_LIST_TO_TUPLE" else step.opname.removesuffix("_BORROW")
        for step in steps[max(index - 4, 0) : index]
        if step.opname != "PUSH_NULL"  # which stands for no keywords from Python 3.14 on
    ]
    with_keywords = ["LIST_TO_TUPLE", "BUILD_MAP", "LOAD_FAST", "DICT_MERGE"]
    return before[-1:] == ["LIST_TO_TUPLE"] or before == with_keywords


def globals_read_by(code: CodeType) -> frozenset[str]:
    steps = dis.get_instructions(code)
    return _globals_read_under(code) | {s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


@_per_code
def _globals_read_under(code: CodeType) -> frozenset[str]:
    """The globals that the functions and classes defined by `code` read."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(name for each in inner for name in globals_read_by(each))


def running(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def is_unpacking(frame: FrameType) -> bool:
    """Whether the frame is running `f(*args)`, and so has a tuple on its stack."""
    return frame.f_code.co_code[frame.f_lasti] == _UNPACKING_CALL


def variables_of(frame: FrameType) -> dict[str, object]:
    """A copy of a function's variables that leaves no other copy behind."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # The frame would keep values that the function goes on to drop. `locals()` may have handed this dict out.
    if _SNAPSHOTS_STAY and sys.getrefcount(snapshot) == 3:
        code = frame.f_code
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
    return variables


def starred_in(frame: FrameType) -> list[object]:
    """The frame's `*args` and `**kwargs`."""
    names = _names_of(frame.f_code).starred
    return list(map(variables_of(frame).get, names)) if names else []


def tally(box: list[object], start: FrameType, known: int, with_globals: bool = True) -> Tally:
    """The references to `box[0]` besides `known` ones, and the running calls' variables and arguments."""
    left, has_second_name = sys.getrefcount(box[0]) - 2 - known, False
    callee: FrameType | None = None
    callee_names: list[str] = []
    callee_starred = 0
    keeps = _callers_keep_arguments()
    for frame in running(start):
        if is_function(frame):
            names, starred = _in_function(box, frame)
            borrows = _PARAMETERS_MAY_BORROW and names and _may_borrow(box, frame, is_handed_on=not keeps)
            left -= starred + (0 if borrows else len(names))
        else:
            names, starred = _in_script(box, frame) if with_globals else [], 0
            left -= len(names)
        if callee is not None and _is_module_call(callee):
            left -= _for_module_call(box, frame, callee) if left > 0 else 0
        elif callee is not None and _keeps_arguments(frame, keeps):
            given = _names_of(callee.f_code).as_given
            is_lent = (
                _PARAMETERS_MAY_BORROW and callee_starred and _may_borrow(box, callee, is_handed_on=False)
            )
            left -= 0 if is_lent else callee_starred
            left -= sum([callee.f_lasti < given.get(name, 0) for name in callee_names])
        if keeps and sys.version_info >= (3, 11) and is_compiled_call(frame):
            keeps = False
        has_second_name |= len(names) > 1 and sum(map(str.isidentifier, names)) > 1  # pytest adds others
        if left <= 0:
            break
        callee, callee_names, callee_starred = frame, names, starred
    return Tally(left, has_second_name)


def _keeps_arguments(caller: FrameType, by_default: bool) -> bool:
    if is_unpacking(caller):
        is_kept = by_default or sys.version_info < (3, 12)
        return is_kept and caller.f_lasti in _names_of(caller.f_code).repacking
    return by_default


def _callers_keep_arguments() -> bool:
    """Whether a caller's stack holds the arguments during a call, as before 3.11 and in `torch.compile`."""
    return _references_to(object()) > _references_within()


def _references_to(argument: object) -> int:
    return sys.getrefcount(argument)


def _references_within() -> int:
    variable = object()
    return sys.getrefcount(variable)


def _may_borrow(box: list[object], frame: FrameType, is_handed_on: bool) -> bool:
    """Whether the frame's variables may hold the object without counting as references.

    From Python 3.14 on, a caller may lend its own variable, and what was lent is lent on by any kind of load.
    """
    caller = frame.f_back
    if caller is None or is_unpacking(caller):
        return False
    loads = _loaded_for(caller.f_code)(caller.f_lasti)
    variables = variables_of(caller) if loads else {}
    kinds = [kind for name, kind in loads if variables.get(name) is box[0]]
    is_lent = any("BORROW" in kind for kind in kinds)
    return is_lent or (is_handed_on and len(kinds) > 0 and _may_borrow(box, caller, is_handed_on))


@_per_code
def _loaded_for(code: CodeType) -> Callable[[int], list[tuple[str, str]]]:
    """For the offset of a call, the variables that its operands are made from, each with its kind of load."""
    steps: list[dis.Instruction] = list(dis.get_instructions(code))

    @functools.cache
    def loads(offset: int) -> list[tuple[str, str]]:
        *before, call = (step for step in steps if step.offset <= offset)
        found, missing = [], 1 - dis.stack_effect(call.opcode, call.arg)
        for step in reversed(before):
            if missing <= 0:
                break
            # Past a jump the heights of the stack are unknown, so all earlier loads count.
            missing = (
                len(steps) * 2 if step.opcode in _JUMPS else missing - dis.stack_effect(step.opcode, step.arg)
            )
            if "LOAD_FAST" in step.opname:
                names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                found += [(name, step.opname) for name in names]
        return found

    return loads


def _in_function(box: list[object], frame: FrameType) -> tuple[list[str], int]:
    """The variables that are the object, and how often it is among starred arguments that nobody keeps."""
    known, variables = _names_of(frame.f_code), variables_of(frame)
    names = [name for name, value in variables.items() if value is box[0] and name in known.variables]
    starred = 0
    for name in known.starred:
        if name in variables and (name in known.variables or _is_module_call(frame)):
            # The frame, the copy and the question; and a stack, which for a module may be an inner frame's.
            holders = 3 + (is_unpacking(frame) or name not in known.variables)
            starred += _count(box, variables[name]) if sys.getrefcount(variables[name]) <= holders else 0
    return names, starred


def _count(box: list[object], arguments: object) -> int:
    values = arguments.values() if type(arguments) is dict else arguments if type(arguments) is tuple else ()
    return sum([value is box[0] for value in values])


def _in_script(box: list[object], frame: FrameType) -> list[str]:
    """The globals that are the object, if this frame runs a whole file in which no function reads them."""
    namespace, code = frame.f_globals, frame.f_code
    if frame.f_locals is not namespace or namespace.get("__file__") != code.co_filename:
        return []
    read = _globals_read_under(code)
    return [name for name, value in namespace.items() if value is box[0] and name not in read]


def _is_module_call(frame: FrameType) -> bool:
    """Whether this is a frame between `module(x)` and `forward`: torch's, or a `__call__` that relays."""
    is_relay = frame.f_code.co_name == "__call__" and len(_names_of(frame.f_code).starred) == 2
    return (is_relay and is_unpacking(frame)) or frame.f_globals.get("__name__") in _MODULES


def _for_module_call(box: list[object], caller: FrameType, callee: FrameType) -> int:
    """The references that the interpreter holds between `module(x)` and `forward`."""
    starred = starred_in(callee)
    if _is_module_call(caller) or len(starred) != 2 or callee.f_code is not _entry_of(callee):
        return 0
    is_keyword = bool(_count(box, starred[1]))
    if not (is_keyword or _count(box, starred[0])):
        return 0
    held = _held_by_module_call(
        callee.f_globals.get("__name__"), is_keyword, bool(starred[1]), _callers_keep_arguments()
    )
    # Only `module(x)` puts the argument on the caller's stack, and from there into a tuple.
    if is_unpacking(caller) or "__call__" in caller.f_code.co_names:
        return max(held - 2, 0)
    return held - (_PARAMETERS_MAY_BORROW and _may_borrow(box, callee, is_handed_on=True))


def _entry_of(frame: FrameType) -> CodeType | None:
    return getattr(type(variables_of(frame).get("self")).__call__, "__code__", None)


class _Probe(nn.Module):
    def forward(self, x: object, y: object = None) -> int:
        return _unexplained([x], sys._getframe())


class _Relay(_Probe):
    def __call__(self, *args: object, **kwargs: object) -> int:
        return self.forward(*args, **kwargs)


def _unexplained(box: list[object], frame: FrameType) -> int:
    frames = list(running(frame))
    inside = frames[: 1 + [_is_module_call(each) for each in frames[1:]].index(False)]
    counts = [len(names) + starred for names, starred in (_in_function(box, each) for each in inside)]
    return sys.getrefcount(box[0]) - 2 - sum(counts)


@functools.cache
def _held_by_module_call(entry: str | None, is_keyword: bool, has_keywords: bool, keeps: bool) -> int:
    """The hidden references of one form of module call. They vary, also with `keeps`, so a probe counts."""
    probe: Callable[..., int] = _Probe() if entry in _MODULES else _Relay()
    if entry == _GRAPH_MODULE:
        graph = fx.Graph()
        graph.output(None)
        probe = fx.GraphModule(nn.Module(), graph)
        vars(probe)["forward"] = _Probe().forward
    box = [object()]  # a variable might be lent
    return (probe(x=box[0]) if is_keyword else probe(box[0], y=None) if has_keywords else probe(box[0])) - 1
