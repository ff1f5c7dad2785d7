"""Calls a model or its graph as a training loop would, notes all that can be seen, and undoes it."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_passes._sandbox.arguments import CallArguments, copier
from fx_passes._sandbox.code.sites import site_of_error
from fx_passes._sandbox.differences import Observation, first_difference, frozen, observed
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.runs import sandbox, unwatched_sandbox
from fx_passes._sandbox.state.randomness import seed_all
from fx_passes._sandbox.state.structures import require_small
from tensorlike import GuardError

_MODES: dict[bool | None, str] = {None: "", True: " in train()", False: " in eval()"}


class Harness:
    """Calls one model or graph. A graph uses the names that its `original` has for the state."""

    def __init__(self, model: Callable[..., object], original: "Harness | None" = None) -> None:
        self.model = model
        self._info = ModelInfo(model, ())
        self._info.seeds = True
        self._original: Harness = original or self
        self.name: str = self._info.name

    def isolated(self) -> "contextlib.AbstractContextManager[None, bool | None]":
        """A sandbox in which any tracer can run the model."""
        return unwatched_sandbox(self._info, self._info.snapshot())

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for harness in {self._original: None, self: None}:  # a graph may still reach the model
                undo_log = stack.enter_context(sandbox(harness._info, harness._info.snapshot()))
                stack.enter_context(undo_log)
            yield

    def modes(self) -> list[bool | None]:
        """The arguments of `train` to try. None leaves the flags as they are, as one of the others may."""
        flags = set(self._info.flags().values())
        return [None, *(mode for mode in (True, False) if flags != {mode} or self._info.overrides_train())]

    def accepts(self, call: CallArguments) -> bool:
        with self._undone():
            args, kwargs = _copied(call, with_gradients=False)
            try:
                self.model(*args, **kwargs)
            except Exception:  # noqa: BLE001  # a model may reject with any exception
                return False
        return True

    def history(
        self, calls: list[CallArguments], mode: bool | None, with_gradients: bool = False
    ) -> Observation:
        """All that is seen when each call is made twice. `with_gradients` makes the inputs require them."""
        seen: Observation = {}
        with self._undone():
            if mode is not None:
                self._info.root.train(mode)
            before = dict(self._original._info.slots())
            for count, call in enumerate(calls * 2):
                where = f"on call {count + 1}" + f" (example {count % len(calls) + 1})" * (len(calls) > 1)
                seed_all(count)
                parts = frozen(self._observed(call, with_gradients, before))
                seen.update({f"{where}, {path}": part for path, part in parts.items()})
        return seen

    def _observed(self, call: CallArguments, with_gradients: bool, before: dict[str, Tensor]) -> Observation:
        args, kwargs = _copied(call, with_gradients)
        arguments = observed(args=args, kwargs=kwargs) if with_gradients else {}
        parts = observed(result=self.model(*args, **kwargs), args=args, kwargs=kwargs)
        state = self._state(before)
        buffers = {f"self.{name}": t.detach() for name, t in state.items() if not t.requires_grad}
        return {**parts, **_gradients(parts, {**arguments, **state}), **buffers}

    def _state(self, before: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors by first name. The stock tracer keeps only those that it reads, under any name."""
        names: dict[int, list[str]] = {}
        for name, tensor in before.items():
            names.setdefault(id(tensor), []).append(name)
        now = dict(self._info.slots())
        return {
            aliases[0]: next((now[name] for name in aliases if name in now), before[aliases[0]])
            for aliases in names.values()
        }


def _copied(call: CallArguments, with_gradients: bool) -> CallArguments:
    for value in [*call.args, *call.kwargs.values()]:
        require_small(value, "an argument")
    (args, kwargs), copy = call, copier(own_memory=True, with_gradients=with_gradients)
    return CallArguments(tuple(map(copy, args)), {name: copy(value) for name, value in kwargs.items()})


def _differentiable(parts: Mapping[str, object]) -> dict[str, Tensor]:
    return {path: part for path, part in parts.items() if isinstance(part, Tensor) and part.requires_grad}


def _gradients(parts: Observation, candidates: Mapping[str, object]) -> dict[str, Tensor]:
    outputs, sources = list(_differentiable(parts).values()), _differentiable(candidates)
    if not outputs or not sources:
        return {}
    inputs = list(sources.values())
    # Equal weights would hide any fault behind a softmax or a normalisation.
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(output.shape, generator=generator).to(output) for output in outputs]
    try:
        found = torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)
    except RuntimeError:  # such as an in-place change that autograd cannot follow
        return {"whether backward fails": torch.tensor(True)}
    return {
        f"the gradient of {name}": torch.zeros_like(source) if gradient is None else gradient
        for (name, source), gradient in zip(sources.items(), found, strict=True)
    }


def compare(
    harness: Harness, traced: GraphModule, calls: list[CallArguments], refused: list[CallArguments]
) -> None:
    """Raises AssertionError at the first difference. It removes the dead code of `traced`."""
    __tracebackhide__ = True
    expected = {}
    for mode in harness.modes():
        for with_gradients in (False, True):
            with contextlib.suppress(Exception):  # what the model cannot do, the graph need not
                expected[mode, with_gradients] = harness.history(calls, mode, with_gradients)
    for stage, form in _forms(harness, traced):
        other = Harness(form, original=harness)
        for (mode, with_gradients), history in expected.items():
            what = f"the traced {harness.name}{stage}{_MODES[mode]}"
            try:
                difference = first_difference(history, other.history(calls, mode, with_gradients))
            except Exception as error:
                if with_gradients and isinstance(error, GuardError):  # these are not the user's examples
                    continue
                raise AssertionError(f"{what} raises where the model does not: {summary(error)}") from error
            if difference is not None:
                raise AssertionError(f"{what} differs from the model: {difference}")
        for position, call in enumerate(refused):
            if other.accepts(call):
                raise AssertionError(f"the traced {harness.name}{stage} accepts rejects[{position}]")


def _forms(harness: Harness, traced: GraphModule) -> Iterator[tuple[str, GraphModule]]:
    """The graph as it is, and after the usual things that are done to one."""
    yield "", traced
    if traced.graph.eliminate_dead_code():
        traced.recompile()
        yield " after dead-code elimination", traced
    held = ModelInfo(traced, ()).snapshot().seen.values()
    if not all(value.is_leaf for value in held if isinstance(value, Tensor)):
        return  # a tensor that is computed from its parameters would lose its gradient
    try:
        with harness.isolated():
            loaded = pickle.loads(pickle.dumps(traced))
    except Exception as error:
        try:
            pickle.dumps(harness.model)
        except Exception:  # noqa: BLE001  # nor can the model, as for a class defined in a function
            return
        raise AssertionError(f"the traced {harness.name} cannot be pickled: {summary(error)}") from error
    yield " after pickling", loaded


def summary(error: Exception) -> str:
    """An error with its place, unless its text may already give that."""
    site = site_of_error(error.__traceback__)
    is_own = site is None or not site.source or "\n" in str(error)
    return f"{type(error).__name__}: {error}" + ("" if is_own else f"\n  at {site}")
