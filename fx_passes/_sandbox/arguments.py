"""The example inputs: bound to the model's signature, and copied for each run."""

import inspect
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.structures import LITERALS, mapped, tensors_in
from tensorlike import SpecError


class Placeholder(NamedTuple):
    parameter: Parameter
    target: str
    default: tuple[Any, ...]  # empty if the graph's own code has none


class Example:
    def __init__(self, subject: ModelInfo, args: Any, kwargs: Any) -> None:
        if not isinstance(args, (tuple, list)) or hasattr(args, "_fields"):
            raise SpecError(f"args must be a tuple of arguments, such as (x,), got {type(args).__name__}")
        if not isinstance(kwargs, dict):
            raise SpecError(f"kwargs must be a dict of keyword arguments, got {type(kwargs).__name__}")
        signature, bound = _bound(subject, args, kwargs)
        if "self" in signature.parameters:
            raise SpecError(f"{subject.name} has an argument called self; pass a module or a bound method")
        self._positional: int = len(args)
        self._given: set[str] = set(bound.arguments)
        bound.apply_defaults()
        self.values: dict[str, Any] = dict(bound.arguments)
        self.signature: inspect.Signature = inspect.Signature(
            [parameter.replace(annotation=Parameter.empty) for parameter in signature.parameters.values()]
        )

    def placeholders(self) -> list[Placeholder]:
        """In the stock tracer's order, where keyword-only parameters come before `*args`."""
        found: list[Placeholder] = []
        has_default = True
        for parameter in sorted(self.signature.parameters.values(), key=lambda p: p.kind in STARS)[::-1]:
            stars = STARS.get(parameter.kind, "")
            has_default &= bool(stars) or type(parameter.default) in LITERALS
            default = (parameter.default,) if has_default and not stars else ()
            found.append(Placeholder(parameter, stars + parameter.name, default))
        return found[::-1]

    def copy(self, same_tensor_twice: bool) -> dict[str, Any]:
        """New structures and tensor objects over the same memory, whose changes a sandbox undoes."""
        copies: dict[int, Tensor] = {}

        def fresh(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if id(value) not in copies or not same_tensor_twice:
                copy = value.detach()
                copy = copy if type(copy) is type(value) else copy.as_subclass(type(value))
                copy.requires_grad_(value.requires_grad)
                with torch.enable_grad():
                    copy = copies[id(value)] = copy if value.is_leaf else copy.clone()
                copy.__dict__.update(value.__dict__ | copy.__dict__)
            return copies[id(value)]

        return dict(mapped(self.values, fresh, {}))

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.values)

    def as_call(self, values: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Passes each value as the example did, since a decorator may care."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for position, (name, parameter) in enumerate(self.signature.parameters.items()):
            value = values[name]
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args += value
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs.update(value)
            elif parameter.kind is Parameter.POSITIONAL_ONLY or (
                parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and position < self._positional
            ):
                args.append(value)
            elif name in self._given or value is not parameter.default:
                kwargs[name] = value
        return tuple(args), kwargs


def _bound(
    subject: ModelInfo, args: Any, kwargs: dict[str, Any]
) -> tuple[inspect.Signature, inspect.BoundArguments]:
    problem = None
    for follow_wrapped in (True, False):  # a decorator may take arguments of its own
        try:
            signature = inspect.signature(subject.function, follow_wrapped=follow_wrapped)
        except ValueError:  # a builtin
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            return signature, signature.bind(*args, **kwargs)
        except TypeError as error:
            problem = problem or f"the example does not fit {subject.name}{signature}: {error}"
    raise SpecError(problem)
