"""Follows the Python attributes and the class of a tensor in a recorded run."""

import functools
import operator
import types
from collections.abc import Callable

from torch import Tensor

from fx_passes._live.places import MISSING
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import is_users
from fx_passes._sandbox.state.objects import class_attribute
from fx_passes._sandbox.state.structures import mapped
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.steps import Role
from fx_passes._tracer.values.structures import InputUnpacker

# The function mode sees these.
TORCHS_NAMES: frozenset[str] = frozenset(dir(Tensor)) - {"__class__", "__dict__"}


class TensorAttributes:
    """Records what a run reads from, and sets on, the Python side of a tensor."""

    def __init__(self, recorder: RecorderProtocol) -> None:
        self._recorder = recorder
        self._assigned: dict[tuple[int, str], Tensor] = {}

    def read(
        self, tensor: Tensor, name: str, read: Callable[[object, str], object], frame: types.FrameType
    ) -> object:
        recorder, log = self._recorder, self._recorder.log
        is_asked = is_users(frame.f_code.co_filename) or frame.f_globals is vars(functools)
        if not is_asked or (id(tensor), name) in self._assigned:
            return read(tensor, name)
        if name == "__class__":
            if bytecode.asks_for_class(frame):
                recorder.assume_class(tensor)
            return read(tensor, name)
        if name == "__dict__":
            step = recorder.step_of(tensor)
            recorder.assumptions.equal(log.lookup(len, log.lookup(vars, step)), 0)
            if read(tensor, name):
                recorder.refuse(f"this reads all the attributes of {describe(step)}", "Read them by name.")
        if name.startswith("__") or hasattr(type(class_attribute(tensor, name)), "__get__"):
            return read(tensor, name)
        step = recorder.step_of(tensor)
        try:
            value = read(tensor, name)
        except AttributeError:
            lacks = log.lookup(operator.not_, log.call(hasattr, step, name, role=Role.LOOKUP))
            recorder.assumptions.require(lacks, f"{describe(step)} has no attribute {name}")
            raise
        has_it = log.call(hasattr, step, name, role=Role.LOOKUP)
        recorder.assumptions.require(has_it, f"{describe(step)} has the attribute {name}")
        part = log.call(getattr, step, name, role=Role.LOOKUP)
        return InputUnpacker(recorder, CallEffects()).adopt(mapped(value, lambda leaf: leaf, {}), part)

    def wrote(self, tensor: Tensor, name: str) -> None:
        recorder, value = self._recorder, vars(tensor).get(name, MISSING)
        self._assigned[id(tensor), name] = tensor
        values = () if value is MISSING else (recorder.split(value)[1],)
        recorder.log.call(
            setattr if values else delattr, recorder.step_of(tensor), name, *values, role=Role.EFFECT
        )
