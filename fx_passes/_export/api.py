"""The steps of `export`."""

import contextlib
import functools
import io
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import cast

from torch.fx import GraphModule

from fx_passes._export.axes import Axes, dynamic_axes, enlarged
from fx_passes._export.example import Inputs, example_for
from fx_passes._export.failures import naming_pins
from fx_passes._export.formats import FORMATS, Format
from fx_passes._export.trials import FailsAtSizeError, hold_against_module
from fx_passes._graph.guards import require_graph_module
from fx_passes._lowering import lower_guards
from fx_passes._lowering.following import LoweredFollower
from fx_passes._lowering.inputs import input_facts
from fx_passes._sandbox.harness import Harness
from tensorlike import SpecError, set_level
from tensorlike._internal import write_atomically


def export(
    traced: GraphModule,
    path: str | os.PathLike[str],
    args: Sequence[object] | None = None,
    kwargs: dict[str, object] | None = None,
    *,
    tolerance: float | None = None,
) -> None:
    """Writes a traced module, with its guards, to an `.onnx` or a `.pt2` file that needs none of our code.

    The example and the dynamic sizes come from the guards, and from the shapes that `trace` was given.
    Pass `args` and `kwargs` where that is not enough. The file holds only the weights that the graph uses.

    Before it replaces anything, the file is loaded and held against the module: at several sizes, and on
    inputs that the guards reject. `tolerance` is the error that a result may have, relative to its largest
    element. If the file differs or cannot be made, this raises `SpecError` and leaves `path` as it was.

    >>> import tempfile
    >>> traced = torch.fx.symbolic_trace(lambda x: tl.assert_shape(x, "batch 4").sum(-1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fx_passes.export(traced, f"{folder}/sums.pt2")
    ...     torch.export.load(f"{folder}/sums.pt2").module()(torch.ones(3, 4))
    tensor([4., 4., 4.])
    """
    if "lower_guards" in require_graph_module(traced).meta:
        raise SpecError("export lowers the guards itself; pass the module that lower_guards was given")
    if not isinstance(path, (str, os.PathLike)):
        raise SpecError(f"path must be the name of a file, got {type(path).__name__}")
    kind = FORMATS.get(pathlib.Path(path).suffix.lower())
    if kind is None:
        raise SpecError(f"the name of the file must end in {' or '.join(FORMATS)}, got {str(path)!r}")
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
        raise SpecError(f"tolerance must be a number of at least 0, got {tolerance!r}")
    file, harness = kind(), Harness(traced)  # pyre-ignore[45]: a subclass, and so not abstract
    with set_level("values"):
        lowered = cast(LoweredFollower, lower_guards(traced, kind.target))._as_plain_module()
        facts = input_facts(traced)
        with _quietly():
            example = example_for(traced, harness, facts, args, kwargs)
            axes, further = dynamic_axes(example, harness)
        with naming_pins():
            data = _most_open(
                functools.partial(_held, file, lowered, harness, example, tolerance), axes, further
            )
    write_atomically(path, lambda stream: stream.write(data))


def _most_open(made_with: Callable[[Axes], bytes], axes: Axes, further: Axes) -> bytes:
    """No guard asks for the further axes, so one that the file cannot leave open is fixed."""
    while further:
        try:
            return made_with(axes | further)
        except SpecError as error:
            blamed = error.size if isinstance(error, FailsAtSizeError) else None
            further = {name: group for name, group in further.items() if blamed in further and name != blamed}
    return made_with(axes)


def _held(
    file: Format, lowered: GraphModule, harness: Harness, given: Inputs, tolerance: float | None, axes: Axes
) -> bytes:
    """The content of a file that agrees with the module."""
    with _quietly():
        example = enlarged(given, axes, harness)
    with harness.isolated():
        result = example.given_to(harness.model)
    with harness.isolated(), _quietly():
        data = file.written(lowered, example, axes, result)
    with _quietly():
        hold_against_module(file.loaded(data), harness, [example, given], axes, tolerance)
    return data


def _quietly() -> "contextlib.redirect_stderr[io.StringIO]":
    """FX prints each error of a graph, also for an input that is only being tried."""
    return contextlib.redirect_stderr(io.StringIO())
