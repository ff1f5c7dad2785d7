"""Puts a failed run into words: the problem, the call that shows it, and the cure."""

import itertools
from collections.abc import Sequence

from fx_passes._check.findings import GIVE_EXAMPLE, GIVE_FACTORY, Effect, Finding, Skip
from fx_passes._check.running.failures import Failure
from fx_passes._check.running.trial import Run
from fx_passes._check.targets import Target
from tensorlike._internal import Site

_REMEDIES = {
    "operation": "Make the operands fit. If only some sizes can work, annotate or assert that.",
    "dtype": "Convert the tensor, as with .float() or .long(), or correct the annotation.",
    "result": "Correct the code, or the annotation of the result.",
    "call": "Pass what the callee takes, or correct its annotation.",
    "guard": "Correct the code that computes the tensor, or the check.",
    "equal-sizes": "Look for swapped axes. If the sizes must be equal, give them one name or assert it.",
    "size-one": "Name the axis, as in squeeze(-1). If the size must be above 1, assert it.",
    "broadcast": "Give both one shape, as with squeeze(-1). An outer product is a[:, None] * b[None, :].",
    "reshape": "Move the axes with transpose or permute. A reshape only splits and merges neighbours.",
    "option": "Handle this case, or reject it with a ValueError or a narrower annotation.",
    "precondition": "State it in the annotation, or with an assert or a ValueError.",
}


def finding(target: Target, run: Run, effect: Effect, kind: str, site: Site, problem: str) -> Finding:
    choices = run.choices
    sizes = [(name, size.value) for name, size in choices.sizes.items() if size.origin != "unnamed"]
    # Of the options, those that the call depends on to show the fault: all that are not at their first.
    options = [(name, pick.label) for name, pick in choices.picks.items() if pick.label != pick.labels[0]]
    site = site if site.file else target.function.site
    return Finding(effect, kind, site, problem, _REMEDIES[kind], target.name, tuple(sizes), tuple(options))


def problem_of(run: Run, failure: Failure) -> str:
    """torch's message, after the shapes of the operands in the names of the annotations."""
    if run.operands is None or not run.operands[1]:
        return failure.message
    name, shapes = run.operands
    operands = " and ".join(shape_text(run, shape) for shape in shapes[:3])
    return f"{name.strip('_')} fails on {operands}: {failure.message.partition(': ')[2]}"


def shape_text(run: Run, shape: Sequence[int]) -> str:
    """Such as `[batch, 1]`."""
    sizes = sorted(run.choices.sizes.values(), key=lambda size: bool(size.tensors))
    names = {size.value: size.name for size in sizes if size.origin != "unnamed" and size.value > 1}
    axes = [size for size in sizes if size.tensors and size.value in names]
    products = {a.value * b.value: f"{a.name}*{b.name}" for a, b in itertools.combinations(axes, 2)}
    return "[" + ", ".join((products | names).get(size, str(size)) for size in shape) + "]"


def skip(target: Target, run: Run, failure: Failure) -> Skip:
    """Why no call of the target worked, though none showed a bug."""
    if failure.nature == "unbuildable":
        return Skip(failure.message, failure.remedy)
    place = f" ({failure.site.location})" if failure.site.file else ""
    cause = failure.message.rstrip(".") + place
    if failure.nature == "environment":
        return Skip(
            f"it cannot run here: {cause}",
            "Give it an example that avoids this, or mark it `# tensorlike: skip`.",
        )
    doubts = run.choices.doubts
    reason = f"{doubts[0]}, and no guess worked" if doubts else "no call worked"
    if failure.nature == "rejected" and not doubts:
        reason = "no call met its preconditions"
    is_constructor = run.choices.in_constructor and target.attribute != "__init__"
    return Skip(f"{reason}: {cause}", GIVE_FACTORY if is_constructor else GIVE_EXAMPLE)
