"""What the recorded steps show to hold on every call, so that a distribution need not check it."""

import operator

import torch
from torch import Tensor

from fx_passes._runtime.in_place import FORMS
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.steps import Role, Step

# The functions that fill a tensor with one number, and where that is among their arguments.
_FILLS: dict[object, int | None] = {
    **dict.fromkeys((torch.ones, torch.ones_like, torch.zeros, torch.zeros_like)),
    torch.full: 1,
    torch.full_like: 1,
    torch.tensor: 0,
}
# The operations whose result has the shape to which their tensors broadcast.
_BROADCASTING: frozenset[str] = frozenset(
    {form.partition(".")[2] for form in FORMS}
    | {"broadcast_tensors", "clone", "detach", "detach_", "softplus"}
    | {f"{name}_like" for name in ("full", "ones", "rand", "randn", "zeros")}
)


def is_filled(active: Recorder, value: object) -> bool:
    """Whether a tensor holds one number that the code spells out."""
    item = step = active.bound_step(value) if isinstance(value, Tensor) else None
    spread = item.receiver if item is not None and item.target is operator.getitem else None
    if item is not None and spread is not None and spread.target is torch.broadcast_tensors:
        step = next(
            (arg for at, arg in enumerate(spread.args) if at == item.args[1] and type(arg) is Step), None
        )
    if item is None or not isinstance(step, Step) or step.target not in _FILLS:
        return False
    place = _FILLS[step.target]
    is_literal = place is None or (len(step.args) > place and type(step.args[place]) in (int, float))
    return is_literal and is_untouched(active, step, but_by=spread) and is_untouched(active, item, spread)


def is_untouched(active: Recorder, step: Step, but_by: Step | None = None) -> bool:
    """Whether nothing can have written to a new tensor: no operation has taken it, or none has written."""
    steps = active.log.steps
    if step not in steps:  # it comes from outside a loop, whose next round may write to it
        return False
    later = [each for each in steps[steps.index(step) + 1 :] if each is not but_by]
    return not any(step in each.inputs() for each in later if each.role in (Role.OPERATION, Role.EFFECT))


def shape_sources(step: Step, depth: int = 8) -> set[Step]:
    """Steps whose shapes broadcast to the shape of this one."""
    if (
        step.target is operator.getitem
        and (whole := step.receiver)
        and whole.target is torch.broadcast_tensors
    ):
        step = whole
    name = getattr(step.target, "__name__", step.target)
    is_torchs = step.op == "call_method" or str(getattr(step.target, "__module__", "")).startswith("torch")
    if (
        depth
        and step.op != "call_module"
        and is_torchs
        and name in _BROADCASTING
        and "out" not in step.kwargs
    ):
        return {source for operand in step.inputs() for source in shape_sources(operand, depth - 1)}
    return {step}
