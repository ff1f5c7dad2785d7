"""Reads what CPython's instructions do with a value. Where it cannot tell, the tracer assumes more."""

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from tensorlike._internal import Bytecode

MARKS_CALLEES: bool = sys.version_info >= (3, 11)
_PUSHES = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_INERT = ("KW_NAMES", "EXTENDED_ARG", "NOP")
_JUMPS: list[int] = [*dis.hasjabs, *dis.hasjrel]
_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")


class Consumer(NamedTuple):
    """The instruction that takes a value off the stack."""

    name: str
    offsets: range  # where a frame stands while it runs
    is_first_operand: bool

    def takes_it_as_argument(self) -> bool:
        return self.name in _CALLS and not self.is_first_operand


def instructions(code: CodeType) -> list[dis.Instruction]:
    return Bytecode.of(code).instructions


def with_lines(code: CodeType) -> list[tuple[dis.Instruction, int | None]]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    return [(each, lines.get(each.offset)) for each in instructions(code)]


def running(frame: FrameType) -> str:
    """The name of the instruction that a frame is in. From Python 3.14, a subscript is a BINARY_OP."""
    return _name_of(Bytecode.of(frame.f_code).at(frame.f_lasti))


def _name_of(each: dis.Instruction) -> str:
    return "BINARY_SUBSCR" if (each.opname, each.argrepr) == ("BINARY_OP", "[]") else each.opname


@functools.lru_cache(maxsize=4096)
def consumer(code: CodeType, offset: int) -> Consumer | None:
    """What becomes of the result of the instruction at `offset`. None if a jump comes first."""
    above = 0
    for each in itertools.islice(instructions(code), Bytecode.of(code).position(offset) + 1, None):
        if each.opcode in _JUMPS or each.opname.startswith(("SWAP", "ROT")):
            break
        if each.opname not in _INERT:
            is_on_top, above = above == 0, above + dis.stack_effect(each.opcode, each.arg)
            if above <= 0 or (is_on_top and not each.opname.startswith(_PUSHES)):
                offsets = [later.offset for later in instructions(code)] + [len(code.co_code)]
                end = offsets[Bytecode.of(code).position(each.offset) + 1]
                return Consumer(each.opname, range(each.offset, end), above >= 0)
    return None


def makes_an_index(frame: FrameType) -> bool:
    """Whether the running call gives one of several indices of a subscript, as in `q[range(n), action]`."""
    code = frame.f_code
    parts = consumer(code, frame.f_lasti)
    use = consumer(code, parts.offsets.start) if parts is not None and parts.name == "BUILD_TUPLE" else None
    return use is not None and _name_of(Bytecode.of(code).at(use.offsets.start)) in (
        "BINARY_SUBSCR",
        "STORE_SUBSCR",
    )


def loads_global_callee(code: CodeType, load: dis.Instruction) -> bool:
    if load.opname != "LOAD_GLOBAL":
        return False
    if MARKS_CALLEES:
        return bool((load.arg or 0) & 1)
    use = consumer(code, load.offset)
    return use is not None and use.name == "CALL_FUNCTION" and use.is_first_operand


def called_attribute(code: CodeType, index: int) -> str | None:
    """`mean`, if the instruction at this index begins `np.mean(...)` with a global."""
    load, *ahead = instructions(code)[index : index + 3]
    if load.opname != "LOAD_GLOBAL" or len(ahead) < 2 or ahead[0].opname not in ATTRIBUTE_LOADS:
        return None
    is_method = ahead[0].opname == "LOAD_METHOD" or "NULL|self" in ahead[0].argrepr
    is_marked = MARKS_CALLEES and (load.arg or 0) & 1 and ahead[1].opname not in ATTRIBUTE_LOADS
    is_followed_by_mark = sys.version_info >= (3, 13) and ahead[1].opname == "PUSH_NULL"
    return ahead[0].argval if is_method or is_marked or is_followed_by_mark else None


def receiver(frame: FrameType) -> object:
    """The global function that gets the result of the running instruction as an argument, if one does."""
    code, use = frame.f_code, consumer(frame.f_code, frame.f_lasti)
    if use is None or not use.takes_it_as_argument():
        return None
    for each in instructions(code):
        call = consumer(code, each.offset) if loads_global_callee(code, each) else None
        if call is not None and call.offsets == use.offsets:
            return frame.f_globals.get(each.argval, frame.f_builtins.get(each.argval))
    return None


def asks_for_class(frame: FrameType) -> bool:
    """Whether a read of `__class__` is the frame's own. torch's argument parser reads it too."""
    return running(frame) in (*ATTRIBUTE_LOADS, "MATCH_CLASS")


def identity_operands(code: CodeType) -> list[dis.Instruction]:
    """The first instruction of the right-hand side of each `is`, if that is a name with attributes."""
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return []
    starts = (each for each in instructions(code) if each.opname != "LOAD_ATTR")
    return [before for before, each in itertools.pairwise(starts) if each.opname == "IS_OP"]


@functools.lru_cache(maxsize=4096)
def asks_is_true(code: CodeType) -> bool:
    """Whether it has `is True` or `is False`, which no stand-in can answer."""
    has_flags = any(type(constant) is bool for constant in code.co_consts)
    return has_flags and any(type(each.argval) is bool for each in identity_operands(code))
