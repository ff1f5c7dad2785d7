"""Makes example inputs from Specs, and from the annotations of a `@checked` function."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import NamedTuple

from torch import Tensor, nn

from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.arguments import CallArguments
from tensorlike import Schema, Spec, SpecError
from tensorlike._internal import ParsedPattern, Pattern, contract_of, parsed_spec, signature_of

# Given the tensors by key, this gives a value.
Recipe = Callable[[Mapping[str, Tensor]], object]


def example_tensors(specs: Mapping[str, Spec]) -> Mapping[str, Tensor]:
    """A tensor for each Spec. Axes of the same name get the same size."""
    return Schema({key: _fit_for_indexing(spec) for key, spec in specs.items()}).example() if specs else {}


def _fit_for_indexing(spec: Spec) -> Spec:
    """Integers are often indices, and 0 and 1 are within nearly every table."""
    parsed = parsed_spec(str(spec))
    is_inexact = any(dtype.is_floating_point or dtype.is_complex for dtype in parsed.torch_dtypes())
    return spec.replace(low=0, high=1) if parsed.dtypes and not is_inexact and parsed.rules is None else spec


def example_from_annotations(model: Callable[..., object]) -> CallArguments:
    """A call that the model's annotations admit. Arguments that have a default are left out."""
    function = model.forward if isinstance(model, nn.Module) else model
    contract, parameters = contract_of(function), signature_of(function).parameters
    known = {name: p.default for name, p in parameters.items() if p.default is not Parameter.empty}
    if contract is not None and inspect.ismethod(function):
        known[next(iter(contract.signature.parameters))] = function.__self__
    specs: dict[str, Spec] = {}
    recipes = {}
    for name in [name for name, p in parameters.items() if name not in known and p.kind not in STARS]:
        if contract is None:
            raise _unknown(name)
        record_class = functools.partial(contract.record_class, name)
        planner = _Planner(name, specs, contract.braced_sizes(known), record_class)
        recipes[name] = planner.recipe(contract.patterns().get(name))
    tensors = example_tensors(specs)
    values = {name: recipe(tensors) for name, recipe in recipes.items()}
    by_position = [name for name in values if parameters[name].kind is not Parameter.KEYWORD_ONLY]
    return CallArguments(tuple(values.pop(name) for name in by_position), values)


class _Planner(NamedTuple):
    """Adds the tensors of one argument to `specs`, where they share their names with all the others."""

    argument: str
    specs: dict[str, Spec]
    braced_sizes: dict[str, object]
    record_class: Callable[[Pattern], type[object] | None]

    def recipe(self, pattern: Pattern | None) -> Recipe:
        if pattern is None:
            raise _unknown(self.argument)
        if isinstance(pattern, str):
            key = f"{self.argument}_{len(self.specs)}"
            self.specs[key] = Spec.parse(re.sub(r"(\*?)(\{[^{}]*\})", self._sizes_text, pattern))
            return lambda tensors: tensors[key]
        parsed = ParsedPattern(pattern)
        parts = {child.key: child.pattern for child in parsed.children()}
        if parsed.form in ("optional", "own names", "either", "all"):
            choices = (child.pattern for child in parsed.children())
            tensors = (each for each in choices if ParsedPattern(each).form != "instance")
            return self.recipe(next(tensors, None))
        if parsed.form == "unresolved":
            raise _unknown(self.argument, parsed.words[0])
        if parsed.form == "items":
            items = [self.recipe(parts.get(index)) for index in range(parsed.length)]
            return lambda tensors: tuple(item(tensors) for item in items)
        if parsed.form not in ("keys", "fields"):
            raise _unknown(self.argument, "its annotation does not say how many tensors it holds")
        members = {str(key): self.recipe(part) for key, part in parts.items()}
        kind = dict if parsed.form == "keys" else self._constructor(pattern, set(members))
        return lambda tensors: kind(**{key: member(tensors) for key, member in members.items()})

    def _sizes_text(self, braced: re.Match[str]) -> str:
        if braced[2] not in self.braced_sizes:
            raise _unknown(self.argument, f"its shape depends on {braced[2]}")
        value = self.braced_sizes[braced[2]]
        return " ".join(map(str, value)) if braced[1] and isinstance(value, Iterable) else str(value)

    def _constructor(self, pattern: Pattern, fields: set[str]) -> Callable[..., object]:
        kind = self.record_class(pattern)
        if kind is None or not fields <= (parameters := signature_of(kind).parameters).keys():
            raise _unknown(self.argument, "its class cannot be found")
        for name, parameter in parameters.items():
            if name not in fields and parameter.default is Parameter.empty:
                raise _unknown(self.argument, f"no annotation describes the field {kind.__name__}.{name}")
        return kind


def _unknown(argument: str, reason: str = "no @checked annotation describes it") -> SpecError:
    return SpecError(f"cannot make an example of the argument {argument!r}: {reason}; pass example inputs")
