"""The one way to call a model or its graph on an example, and to compare the two."""

import inspect
from collections.abc import Callable
from typing import cast

from torch import Tensor, nn
from torch.fx import GraphModule, Tracer

from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.differences import Observation, first_difference, frozen, observed
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.runs import Run, sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.undo_log import address_of
from tensorlike._internal import record_source_lines


def observe(function: Callable[..., object], example: Example, run: Run) -> Observation:
    """Calls a function on a copy of the example, and gives its result and what it left in its arguments."""
    values = example.copy(same_tensor_twice=True)
    parts = observed(result=run.execute(function, *example.as_call(values)), arguments=values)
    # The sandbox is about to undo the writes. A history would keep all the activations of the run alive.
    return frozen(parts) if run.undo_log.wrote else {path: _detached(part) for path, part in parts.items()}


def _detached(part: object) -> object:
    has_history = type(part) is Tensor and address_of(part) and part.requires_grad
    return cast(Tensor, part).detach().requires_grad_() if has_history else part


def difference_from(
    expected: Observation,
    function: Callable[..., object],
    example: Example,
    info: ModelInfo,
    flags: Flags,
    state: Snapshot,
    called: str = "it",
    only_computes: bool = False,
) -> str | None:
    """Observes a function in a sandbox, and says where it first departs from what the model did.

    If it `only_computes`, no operator needs watching.
    """
    with sandbox(info, state) as undo_log:
        run = Run(info, undo_log, flags)
        run.is_watched = not only_computes
        run.reuse_results(state)
        try:
            found = observe(function, example, run)
        except Exception as error:  # noqa: BLE001  # that is the difference
            return f"{called} raises {error!r}"
        return first_difference(expected, found)


def stock_trace(model: Callable[..., object], tracer: Tracer | None = None) -> GraphModule:
    """Traces with torch's own tracer. The default one notes source lines, and takes a module's methods."""
    if tracer is None:
        tracer = Tracer()
        record_source_lines(tracer)
        if inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
            tracer.traced_func_name, model = model.__name__, model.__self__
    graph = tracer.trace(model)
    return GraphModule(vars(tracer)["root"], graph)
