"""What a caller's frame is doing, where Python offers no other way to ask.

Every answer errs towards "no", and each caller treats "no" as the cautious case.
"""

import builtins
import dis
import functools
from types import CodeType, FrameType


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _around(frame: FrameType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """The instructions up to the running one, and those after it."""
    instructions = _instructions(frame.f_code)
    done = sum(instruction.offset <= frame.f_lasti for instruction in instructions)
    # Python 3.11 splits a call in two, and may run it in the first half.
    done += instructions[done - 1].opname == "PRECALL"
    return instructions[:done], instructions[done:]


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
