"""A one-line test that a model survives tracing."""

import inspect
from collections.abc import Callable, Iterable

from torch.fx import GraphModule, Tracer, symbolic_trace

from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.examples import example_from_annotations
from fx_passes._sandbox.harness import Harness, compare, summary
from fx_passes._sandbox.observation import stock_trace
from fx_passes._tracer.api import trace
from tensorlike import SpecError

__all__ = ["assert_traceable"]


def assert_traceable(
    model: Callable[..., object],
    *examples: tuple[object, ...],
    rejects: Iterable[tuple[object, ...]] = (),
    tracer: Callable[..., GraphModule] | Tracer | type[Tracer] = symbolic_trace,
) -> None:
    """Traces `model`, and raises AssertionError at the first difference between the result and the model.

    Each example is a tuple of arguments; without any, one is made from `@checked` annotations. Results,
    gradients, changed inputs and state are compared over repeated calls, in both modes, and again after
    dead-code elimination and after pickling. The model and every form of the graph must raise on `rejects`.

    `tracer` is a `torch.fx.Tracer`, a function of the model, or one of the model and the first example,
    such as `fx_passes.trace`. The model, the examples and the random generators are left as they were.

    >>> from fx_passes.testing import assert_traceable
    >>> assert_traceable(nn.Linear(3, 2), (torch.ones(4, 3),), rejects=[(torch.ones(4, 5),)])
    >>> assert_traceable(lambda x: x + 1 if isinstance(x, Tensor) else x, (torch.ones(2),))
    Traceback (most recent call last):
    AssertionError: the traced <lambda> differs from the model: on call 1, result differs: ...
    """
    __tracebackhide__ = True
    calls = [_as_call(example, "each example") for example in examples] or [example_from_annotations(model)]
    refused = [_as_call(example, "each of rejects") for example in rejects]
    harness = Harness(model)
    harness.history(calls, None)  # a bad example gets the model's own error
    for position, call in enumerate(refused):
        if harness.accepts(call):
            raise AssertionError(f"rejects[{position}] is accepted by the model itself")
    try:
        with harness.isolated():
            traced = _traced(model, tracer, calls[0])
    except SpecError:
        raise
    except Exception as error:
        raise AssertionError(f"{harness.name} cannot be traced: {summary(error)}") from error
    compare(harness, traced, calls, refused)


def _as_call(example: object, what: str) -> CallArguments:
    if type(example) is not tuple:
        raise SpecError(f"{what} must be a tuple of arguments, such as (x,), got {type(example).__name__}")
    return CallArguments(example, {})


def _traced(model: Callable[..., object], tracer: object, call: CallArguments) -> GraphModule:
    if isinstance(tracer, type) and issubclass(tracer, Tracer):
        tracer = tracer()
    if isinstance(tracer, Tracer):
        return stock_trace(model, tracer)
    if not callable(tracer):
        raise SpecError(f"tracer must be a torch.fx.Tracer or a function, got {tracer!r}")
    if getattr(tracer, "func", tracer) is trace:
        traced = tracer(model, *call)
    else:
        required = [p for p in inspect.signature(tracer).parameters.values() if p.default is p.empty]
        takes_example = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required) > 1
        traced = tracer(model, call[0]) if takes_example else tracer(model)
    if not isinstance(traced, GraphModule):
        raise SpecError(f"tracer must return a GraphModule, got {type(traced).__name__}")
    return traced
