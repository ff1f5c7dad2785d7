"""The example inputs: bound to the model's signature, and copied for each run."""

import copy
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import NamedTuple

import torch
from torch import Tensor

from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.state.structures import LITERALS, mapped, require_small, tensors_in
from tensorlike import SpecError
from tensorlike._internal import signature_of


class CallArguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def by_name(self, function: Callable[..., object]) -> dict[str, object]:
        """Raises TypeError if the function does not take these arguments."""
        return dict(signature_of(function).bind(*self.args, **self.kwargs).arguments)


class Placeholder(NamedTuple):
    parameter: Parameter
    target: str
    default: tuple[object, ...]  # empty if the graph's own code has none


def copier(
    same_tensor_twice: bool = True, own_memory: bool = False, with_gradients: bool = False
) -> Callable[[object], object]:
    """A function that copies the arguments of one call: new structures, with new tensor objects in them.

    Without `own_memory` those use the example's memory, whose changes a sandbox undoes.
    `with_gradients` makes all floating-point tensors require them.
    """
    tensors: dict[int, Tensor] = {}
    structures: dict[int, object] = {}

    def fresh(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in tensors or not same_tensor_twice:
            made = value.detach()
            made = made if type(made) is type(value) else made.as_subclass(type(value))
            made.requires_grad_(value.requires_grad or (with_gradients and value.is_floating_point()))
            with torch.enable_grad():
                made = tensors[id(value)] = made.clone() if own_memory or not value.is_leaf else made
            made.__dict__.update(value.__dict__ | made.__dict__)
        return tensors[id(value)]

    return lambda value: mapped(value, fresh, structures)


class Example:
    """The arguments of one call, by the name of the parameter and with the defaults filled in."""

    def __init__(self, info: ModelInfo, args: object, kwargs: object) -> None:
        if not isinstance(args, (tuple, list)) or hasattr(args, "_fields"):
            raise SpecError(f"args must be a tuple of arguments, such as (x,), got {type(args).__name__}")
        if not isinstance(kwargs, dict):
            raise SpecError(f"kwargs must be a dict of keyword arguments, got {type(kwargs).__name__}")
        signature, bound = _bound(info, CallArguments(tuple(args), kwargs))
        if "self" in signature.parameters:
            raise SpecError(f"{info.name} has an argument called self; pass a module or a bound method")
        self._positional: int = len(args)
        self._given: set[str] = set(bound.arguments)
        bound.apply_defaults()
        self.values: dict[str, object] = dict(bound.arguments)
        for name, value in self.values.items():
            require_small(value, name)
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

    def copy(self, same_tensor_twice: bool) -> dict[str, object]:
        return dict(zip(self.values, map(copier(same_tensor_twice), self.values.values()), strict=True))

    def replacing(self, values: dict[str, object]) -> "Example":
        other = copy.copy(self)
        other.values = self.values | values
        return other

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.values)

    def as_call(self, values: dict[str, object]) -> CallArguments:
        """Passes each value as the example did, since a decorator may care."""
        args: list[object] = []
        kwargs: dict[str, object] = {}
        for position, (name, parameter) in enumerate(self.signature.parameters.items()):
            value = values[name]
            if parameter.kind is Parameter.VAR_POSITIONAL and isinstance(value, tuple):
                args += value
            elif parameter.kind is Parameter.VAR_KEYWORD and isinstance(value, dict):
                kwargs.update(value)
            elif parameter.kind is Parameter.POSITIONAL_ONLY or (
                parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and position < self._positional
            ):
                args.append(value)
            elif name in self._given or value is not parameter.default:
                kwargs[name] = value
        return CallArguments(tuple(args), kwargs)


def _bound(info: ModelInfo, call: CallArguments) -> tuple[inspect.Signature, inspect.BoundArguments]:
    problem = None
    for follow_wrapped in (True, False):  # a decorator may take arguments of its own
        try:
            signature = signature_of(info.function, follow_wrapped=follow_wrapped)
        except ValueError:  # a builtin
            signature = signature_of(lambda *args, **kwargs: None)
        try:
            return signature, signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            problem = problem or f"the example does not fit {info.name}{signature}: {error}"
    raise SpecError(problem)
