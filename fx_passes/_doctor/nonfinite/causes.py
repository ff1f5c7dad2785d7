"""What is noted about the origin of some bad elements, and the report that is made of it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fx_passes._doctor.nonfinite.places import Names, Operation
from tensorlike._internal import TORCH_NAMES, Site, stored_in

_MOST_INPUTS = 6
ENTERING = "lift_fresh"  # the operator that every tensor made of a list or an array goes through


@stored_in("fx_passes")
@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or an infinity came from. Print it for the whole story.

    `operation` is the name of torch's operator, or empty if the value came with an argument or the model's
    state. `module` is the submodule's qualified name, and `inputs` describes what the operation was given.

    >>> found = fx_passes.find_nonfinite(torch.log, (torch.tensor([1.0, 0.0]),))
    >>> found.operation, found.in_backward, found.inputs, found.reaches
    ('log', False, ('args[0]: f32[2], here 0',), 'the result')
    """

    operation: str
    in_backward: bool
    file: str
    line: int
    module: str
    inputs: tuple[str, ...]
    reaches: str
    _text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._text


class Cause(NamedTuple):
    operation: Operation | None  # the one that made the elements, or else the first to use them
    subject: str  # how the report begins, as in "sqrt made"
    elements: str  # as in "NaN in 1 of 2 elements"
    inputs: tuple[str, ...]
    has_nan: bool
    is_made: bool
    is_deliberate: bool  # an infinity that the code spells out or is given, as a mask is
    parent: int | None = None  # the cause of the infinities from which this one made NaNs


def made_by(operation: Operation, result: Tensor, where: Tensor, parent: int | None, names: Names) -> Cause:
    has_nan, operands = bool(result[where].isnan().any()), operation.operands
    inputs = tuple(
        f"{names.of(operand) or f'input {position}'}: {text}"
        for position, operand in enumerate(operands, 1)
        if (text := _operand_text(operand, where if operation.is_elementwise else None))
    )
    is_spelt = any(isinstance(operand, float) and math.isinf(operand) for operand in operands)
    subject = f"a cast to {TORCH_NAMES[result.dtype]}" if operation.name == "to_copy" else operation.name
    if operation.in_backward:
        subject = f"the backward pass of {subject}" if operation.is_derivative else f"{subject}, in backward,"
    elements = _elements_text(result, where)
    return Cause(
        operation, f"{subject} made", elements, inputs, has_nan, True, is_spelt and not has_nan, parent
    )


def not_made_here(value: Tensor, where: Tensor, name: str | None, used_by: Operation | None) -> Cause:
    has_nan = bool(value[where].isnan().any())
    subject = f"{name} came with" if name else "a constant, or a tensor from outside the call, has"
    if used_by is not None and used_by.name == ENTERING:
        subject = "values from Python or NumPy came with"
    is_mask = bool((value[where] == -math.inf).all())
    return Cause(used_by, subject, _elements_text(value, where), (), has_nan, False, is_mask)


def outside_torch(number: float) -> Cause:
    return Cause(None, "Python or NumPy made", _number_text(number), (), math.isnan(number), False, False)


def report(chain: Sequence[Cause], reaches: str) -> NonFinite:
    """`chain` is the cause, and then the operation that made a NaN of its infinity, if any."""
    # A mask is meant to be there, so the fault lies with what makes a NaN of it.
    main = chain[-1] if chain[0].is_deliberate else chain[0]
    lines = [f"{main.subject} {main.elements}, which reaches {reaches}", *_place_lines(main)]
    lines += [f"  {text}" for text in main.inputs[:_MOST_INPUTS]]
    for other in chain:
        if other is not main:
            lead = "before that" if other is chain[0] else "from that"
            lines += [f"{lead}, {other.subject} {other.elements}", *_place_lines(other)]
    operation = main.operation or Operation("", Site(), "", (), is_elementwise=False)
    name, site = operation.name if main.is_made else "", operation.site
    text = "\n".join(lines)
    return NonFinite(
        name, operation.in_backward, site.file, site.line, operation.module, main.inputs, reaches, text
    )


def _place_lines(cause: Cause) -> list[str]:
    if (operation := cause.operation) is None:
        return []
    lines = [] if cause.is_made or operation.name == ENTERING else [f"  first used by {operation.name}"]
    lines += [f"  at {operation.site}"] if operation.site.file else []
    return [*lines, f"  in the module {operation.module}"] if operation.module else lines


def _elements_text(tensor: Tensor, where: Tensor) -> str:
    values = tensor[where]
    kinds = ["NaN"] * bool(values.isnan().any()) + [*map(_number_text, _distinct_infinities(values))]
    if tensor.numel() == 1:
        return kinds[0]
    count, first = f"{len(values)} of {tensor.numel()}", where.nonzero()[0].tolist()
    return f"{' and '.join(kinds)} in {count} elements (first at {first})"


def _distinct_infinities(values: Tensor) -> list[float]:
    infinite = values[values.isinf() & ~values.isnan()]
    return sorted({*(infinite.abs() if values.is_complex() else infinite).tolist()})


def _operand_text(operand: object, where: Tensor | None) -> str:
    """A tensor's value at the first bad element if it has one there, or else its range."""
    if not isinstance(operand, Tensor):
        return (
            _number_text(operand)
            if isinstance(operand, float) or (where is not None and type(operand) is int)
            else ""
        )
    text = f"{TORCH_NAMES[operand.dtype]}{list(operand.shape)}"
    if operand.layout is not torch.strided or not operand.numel():
        return text
    if where is not None and _expands_to(operand, where):
        return f"{text}, here {_number_text(operand.expand(where.shape)[where][0].item())}"
    values = (operand.abs() if operand.is_complex() else operand).double()
    numbers, nans = values[~values.isnan()], int(values.isnan().sum())
    text += (
        f", from {_number_text(numbers.min().item())} to {_number_text(numbers.max().item())}"
        if len(numbers)
        else ""
    )
    return text + (f", with {nans} NaN" if nans else "")


def _expands_to(operand: Tensor, other: Tensor) -> bool:
    pairs = zip(operand.shape[::-1], other.shape[::-1], strict=False)
    return operand.ndim <= other.ndim and all(size in (1, wanted) for size, wanted in pairs)


def _number_text(number: complex) -> str:
    return str(number) if isinstance(number, bool) else f"{number:g}".replace("nan", "NaN")
