"""Reads in the bytecode what a caller's frame is doing, where Python offers no other way to ask.

Every answer errs towards "no", and each caller treats "no" as the cautious case.
"""

import bisect
import builtins
import dis
import functools
from types import CodeType, FrameType


class Bytecode:
    """The instructions of a code object."""

    def __init__(self, code: CodeType) -> None:
        self.instructions: list[dis.Instruction] = list(dis.get_instructions(code))
        self._offsets: list[int] = [each.offset for each in self.instructions]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(code: CodeType) -> "Bytecode":
        return Bytecode(code)

    def position(self, offset: int) -> int:
        """The index of the instruction that is running at this offset."""
        index = bisect.bisect_right(self._offsets, offset) - 1
        # Python 3.11 splits a call in two, and may run it in the first half.
        return index + (self.instructions[index].opname == "PRECALL")

    def at(self, offset: int) -> dis.Instruction:
        return self.instructions[self.position(offset)]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, its inner functions included."""
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _around(frame: FrameType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """The instructions up to the running one, and those after it."""
    bytecode = Bytecode.of(frame.f_code)
    done = bytecode.position(frame.f_lasti) + 1
    return bytecode.instructions[:done], bytecode.instructions[done:]


def opens_with_block(frame: FrameType) -> bool:
    """Whether the result of the running call goes straight into a `with` statement."""
    upcoming = [instruction.opname for instruction in _around(frame)[1][:2]]
    return upcoming[0] in ("SETUP_WITH", "BEFORE_WITH") or upcoming == ["COPY", "LOAD_SPECIAL"]


def unpack_count(frame: FrameType) -> int | None:
    """The number of targets, if the frame is running `a, b = value`."""
    running = _around(frame)[0][-1]
    return running.arg if running.opname == "UNPACK_SEQUENCE" else None


def calls_a_library(frame: FrameType) -> bool:
    """Whether the frame is running a call to anything but a builtin such as `range`."""
    done = _around(frame)[0]
    if not done[-1].opname.startswith("CALL"):
        return False
    pushed = 0
    for instruction in reversed(done):
        pushed += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if pushed >= 1:  # the call expression starts here
            name = instruction.argval if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ""
            return name in frame.f_globals or not hasattr(builtins, name)
    return True


def assigned_names(frame: FrameType) -> set[str]:
    """The local variables that the rest of the running line assigns."""
    later = (start for start, _, line in frame.f_code.co_lines() if (line or 0) > frame.f_lineno)
    end = min((start for start in later if start > frame.f_lasti), default=len(frame.f_code.co_code))
    stores = [each for each in _around(frame)[1] if each.offset < end]
    return {each.argval for each in stores if each.opname in ("STORE_FAST", "STORE_DEREF")}
