"""Calls a model or its graph as a training loop would, notes all that can be seen, and undoes it."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_passes._sandbox.differences import first_difference, flattened
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.randomness import seed_all
from fx_passes._sandbox.runs import sandbox, unwatched_sandbox
from fx_passes._sandbox.sites import site_of_error
from fx_passes._sandbox.structures import mapped
from tensorlike import GuardError

Call = tuple[tuple[Any, ...], dict[str, Any]]
History = dict[str, Any]  # what was seen, under words that say where

_MODES: dict[bool | None, str] = {None: "", True: " in train()", False: " in eval()"}


class Harness:
    """A graph is given the trial of its `original`, whose names for the state it then uses."""

    def __init__(self, model: Callable[..., Any], original: "Harness | None" = None) -> None:
        self.model = model
        self._subject = ModelInfo(model, ())
        self._subject.seeds = True
        self._original: Harness = original or self
        self.name: str = self._subject.name

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """For tracing the model."""
        with unwatched_sandbox(self._subject, self._subject.snapshot()):
            yield

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for trial in {self._original: None, self: None}:  # a graph may still reach the model
                effects = stack.enter_context(sandbox(trial._subject, trial._subject.snapshot()))
                stack.enter_context(effects)
            yield

    def modes(self) -> list[bool | None]:
        """None stands for the flags that the model has, and for a mode that would set just those."""
        flags = set(self._subject.flags().values())
        return [None, *(mode for mode in (True, False) if flags != {mode} or self._subject.overrides_train())]

    def survives_pickling(self) -> bool:
        """A tensor that the model has computed from its parameters, and kept, would lose its gradient."""
        return all(
            value.is_leaf for value in self._subject.snapshot().seen.values() if isinstance(value, Tensor)
        )

    def accepts(self, call: Call) -> bool:
        with self._undone():
            args, kwargs = _copied(call, with_gradients=False)
            try:
                self.model(*args, **kwargs)
            except Exception:  # noqa: BLE001  # a model may reject with any exception
                return False
        return True

    def history(self, calls: list[Call], mode: bool | None, with_gradients: bool = False) -> History:
        """Makes each call twice. `with_gradients` makes the inputs require them too."""
        seen: History = {}
        with self._undone():
            if mode is not None:
                self._subject.root.train(mode)
            before = dict(self._original._subject.slots())
            for count, call in enumerate(calls * 2):
                where = f"on call {count + 1}" + f" (example {count % len(calls) + 1})" * (len(calls) > 1)
                seed_all(count)
                parts = self._observed(call, with_gradients, before)
                seen.update({f"{where}, {path}": _frozen(part) for path, part in parts.items()})
        return seen

    def _observed(self, call: Call, with_gradients: bool, before: dict[str, Tensor]) -> History:
        args, kwargs = _copied(call, with_gradients)
        arguments = {**flattened(args, "args"), **flattened(kwargs, "kwargs")}
        parts = flattened(self.model(*args, **kwargs), "result")
        parts |= {**flattened(args, "args"), **flattened(kwargs, "kwargs")}
        state = self._state(before)
        sources = {**(arguments if with_gradients else {}), **state}
        buffers = {name: tensor.detach() for name, tensor in state.items() if not tensor.requires_grad}
        return {**parts, **_gradients(parts, sources), **{f"self.{name}": t for name, t in buffers.items()}}

    def _state(self, before: dict[str, Tensor]) -> dict[str, Tensor]:
        """The stock tracer keeps only the tensors that its graph reads, each under one of its names."""
        names: dict[int, list[str]] = {}
        for name, tensor in before.items():
            names.setdefault(id(tensor), []).append(name)
        now = dict(self._subject.slots())
        return {
            aliases[0]: next((now[name] for name in aliases if name in now), before[aliases[0]])
            for aliases in names.values()
        }


def _copied(call: Call, with_gradients: bool) -> Call:
    def fresh(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in copies:
            wanted = value.requires_grad or (with_gradients and value.is_floating_point())
            copies[id(value)] = value.detach().requires_grad_(wanted).clone()
        return copies.get(id(value), value)

    copies: dict[int, Tensor] = {}
    copy: Call = mapped(call, fresh, {})
    return copy


def _frozen(part: Any) -> Any:
    return part.detach().clone().requires_grad_(part.requires_grad) if isinstance(part, Tensor) else part


def _differentiable(parts: dict[str, Any]) -> dict[str, Tensor]:
    return {path: part for path, part in parts.items() if isinstance(part, Tensor) and part.requires_grad}


def _gradients(parts: History, candidates: dict[str, Any]) -> dict[str, Tensor]:
    outputs, sources = list(_differentiable(parts).values()), _differentiable(candidates)
    if not outputs or not sources:
        return {}
    # Equal weights would hide any fault behind a softmax or a normalisation.
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(output.shape, generator=generator).to(output) for output in outputs]
    try:
        found = torch.autograd.grad(
            outputs, list(sources.values()), weights, retain_graph=True, allow_unused=True
        )
    except RuntimeError:  # such as an in-place change that autograd cannot follow
        return {"whether backward fails": torch.tensor(True)}
    return {
        f"the gradient of {name}": torch.zeros_like(source) if gradient is None else gradient
        for (name, source), gradient in zip(sources.items(), found, strict=True)
    }


def compare(trial: Harness, traced: GraphModule, calls: list[Call], refused: list[Call]) -> None:
    """Raises AssertionError at the first difference. It removes the dead code of `traced`."""
    __tracebackhide__ = True
    expected = {}
    for mode in trial.modes():
        for with_gradients in (False, True):
            with contextlib.suppress(Exception):  # what the model cannot do, the graph need not
                expected[mode, with_gradients] = trial.history(calls, mode, with_gradients)
    for stage, form in _forms(trial, traced):
        other = Harness(form, original=trial)
        for (mode, with_gradients), history in expected.items():
            what = f"the traced {trial.name}{stage}{_MODES[mode]}"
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
                raise AssertionError(f"the traced {trial.name}{stage} accepts rejects[{position}]")


def _forms(trial: Harness, traced: GraphModule) -> Iterator[tuple[str, GraphModule]]:
    yield "", traced
    if traced.graph.eliminate_dead_code():
        traced.recompile()
        yield " after dead-code elimination", traced
    if not Harness(traced).survives_pickling():
        return
    try:
        with trial.isolated():
            loaded = pickle.loads(pickle.dumps(traced))
    except Exception as error:
        try:
            pickle.dumps(trial.model)
        except Exception:  # noqa: BLE001  # nor can the model, as for a class defined in a function
            return
        raise AssertionError(f"the traced {trial.name} cannot be pickled: {summary(error)}") from error
    yield " after pickling", loaded


def summary(error: Exception) -> str:
    site = site_of_error(error.__traceback__)
    is_own = site is None or not site.source or "\n" in str(error)
    return f"{type(error).__name__}: {error}" + ("" if is_own else f"\n  at {site}")
