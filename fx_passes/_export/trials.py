"""Holds a loaded file against the module that it was made from."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fx_passes._export.axes import Axes, resized, size_of
from fx_passes._export.example import Inputs, name_of
from fx_passes._export.formats import Loaded
from fx_passes._lowering.torch_private import tensors_by_path
from fx_passes._sandbox.harness import Harness
from fx_passes._sandbox.state.randomness import seed_all
from tensorlike import GuardError, SpecError

_TOLERANCE = 1e-3


class FailsAtSizeError(SpecError):
    """`size` names the dynamic size that had been changed, if any."""

    def __init__(self, message: str, size: str | None = None) -> None:
        super().__init__(message)
        self.size = size


def hold_against_module(
    file: Loaded, harness: Harness, examples: list[Inputs], axes: Axes, tolerance: float | None
) -> None:
    """Both get the same calls in the same order, so a module's state is compared too.

    The file was made from the first example.
    """

    def module(inputs: Inputs) -> list[Tensor]:
        return [
            tensor.detach().clone() for tensor in tensors_by_path(inputs.given_to(harness.model)).values()
        ]

    example = examples[0]
    resizings: list[tuple[str | None, Inputs]] = [
        (None, each) for each in {str(each): each for each in examples}.values()
    ]
    resizings += _at_other_sizes(example, axes)
    candidates = [inputs for _, inputs in resizings]
    valid = [(size, inputs) for size, inputs in resizings if harness.accepts(inputs.call)]
    with harness.isolated():
        for count, (size, inputs) in enumerate(valid):
            expected, found = _outcome(module, inputs, count), _outcome(file.run, inputs, count)
            if isinstance(expected, Exception):  # a guard on a random value
                continue
            if isinstance(found, Exception):
                remedy = "\nIf torch cannot leave that size open, give it as a number in the Spec" * bool(
                    size
                )
                message = f"the file fails on {inputs}, which the module accepts: {found}{remedy}"
                raise FailsAtSizeError(message, size) from found
            if problem := _difference(expected, found, file.draws, tolerance):
                raise FailsAtSizeError(f"the file differs from the module on {inputs}: {problem}", size)
        suspects = {
            str(inputs): inputs for inputs in candidates if all(inputs is not each for _, each in valid)
        }
        for words, inputs in (suspects | dict(_with_bad_values(example))).items():
            error = _outcome(module, inputs, 0)
            if isinstance(error, GuardError) and not isinstance(_outcome(file.run, inputs, 0), Exception):
                raise SpecError(f"the file accepts {words}, which the module rejects: {error}")


def _outcome(run: Callable[[Inputs], list[Tensor]], inputs: Inputs, seed: int) -> list[Tensor] | Exception:
    seed_all(seed)
    try:
        return run(inputs)
    except Exception as error:  # noqa: BLE001  # each runtime has exceptions of its own
        return error


def _at_other_sizes(example: Inputs, axes: Axes) -> Iterator[tuple[str | None, Inputs]]:
    for name, group in axes.items():
        size = size_of(example, group[0])
        yield from ((name, resized(example, group, other)) for other in (1, size + 3) if other != size)
        yield from ((name, resized(example, [axis], size + 1)) for axis in group[1:])
    if len(axes) > 1:  # sizes that may differ only now and then
        grown = functools.reduce(
            lambda each, group: resized(each, group, size_of(example, group[0]) + 3), axes.values(), example
        )
        yield list(axes)[-1], grown


def _with_bad_values(example: Inputs) -> Iterator[tuple[str, Inputs]]:
    """For each input that has rules about its values, some that most rules exclude."""
    for path, tensor in example.tensors.items():
        if path in example.facts and example.facts[path].has_rules:
            for value in (torch.nan, 1000.0, -1000.0) if tensor.is_floating_point() else (0, 100, -100):
                filled = torch.full(tensor.shape, value).to(tensor)
                yield f"{name_of(path)} filled with {value}", example.with_tensors({path: filled})


def _difference(
    expected: list[Tensor], found: list[Tensor], draws: frozenset[int], tolerance: float | None
) -> str | None:
    if len(expected) != len(found):
        return f"it gives {len(found)} tensors, not {len(expected)}"
    for index, (wanted, given) in enumerate(zip(expected, found, strict=True)):
        compare = functools.partial(torch.testing.assert_close, check_device=False, equal_nan=True)
        try:
            if index in draws:
                compare(torch.zeros_like(given), torch.zeros_like(wanted))
            else:
                compare(given, wanted, rtol=0, atol=_slack(wanted, tolerance))
        except AssertionError as error:
            return f"output {index}: " + "; ".join(line for line in str(error).splitlines() if line)
    return None


def _slack(wanted: Tensor, tolerance: float | None) -> float:
    """Rounding errors follow the largest terms of a sum, not its value."""
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return 0
    if tolerance is None:
        tolerance = max(_TOLERANCE, 8 * torch.finfo(wanted.dtype).eps)
    return tolerance * max(float(wanted.abs().nan_to_num(0, 0).max()), _TOLERANCE)
