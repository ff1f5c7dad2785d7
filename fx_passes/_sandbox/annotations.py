"""Makes example inputs from Specs, and from the annotations of a `@checked` function."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from fx_passes._sandbox.arguments import Call
from tensorlike import Schema, Spec, SpecError
from tensorlike._internal import (
    Pattern,
    braced_value,
    contract_of,
    has_declared_fields,
    parsed_spec,
    torch_dtypes,
)
from tensorlike._internal import patterns as tags

# Given the tensors by key, this gives a value.
Recipe = Callable[[Mapping[str, Tensor]], object]


def example_tensors(specs: Mapping[str, Spec]) -> Mapping[str, Tensor]:
    """A tensor for each Spec. Axes of the same name get the same size."""
    return Schema({key: _fit_for_indexing(spec) for key, spec in specs.items()}).example() if specs else {}


def _fit_for_indexing(spec: Spec) -> Spec:
    """Integers are often indices, and 0 and 1 are within nearly every table."""
    parsed = parsed_spec(str(spec))
    is_whole = parsed.dtypes and not any(
        d.is_floating_point or d.is_complex for d in torch_dtypes(parsed.dtypes)
    )
    return spec.replace(low=0, high=1) if is_whole and parsed.rules is None else spec


def example_from_annotations(model: Callable[..., object]) -> Call:
    """A call that the model's annotations admit. Arguments that have a default are left out."""
    function = model.forward if isinstance(model, nn.Module) else model
    contract = contract_of(function)
    patterns = {} if contract is None else contract.patterns()
    parameters = inspect.signature(function).parameters
    known = {name: p.default for name, p in parameters.items() if p.default is not Parameter.empty}
    if contract is not None and inspect.ismethod(function):
        known[next(iter(contract.signature.parameters))] = function.__self__
    specs: dict[str, Spec] = {}
    recipes = {}
    for name, parameter in parameters.items():
        if name not in known and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            classes = _record_classes(parameter.annotation, vars(inspect.getmodule(function) or typing))
            recipes[name] = _Planner(name, specs, known, classes).recipe(patterns.get(name))
    tensors = example_tensors(specs)
    values = {name: recipe(tensors) for name, recipe in recipes.items()}
    by_position = [name for name in values if parameters[name].kind is not Parameter.KEYWORD_ONLY]
    return Call(tuple(values.pop(name) for name in by_position), values)


class _Planner:
    """Adds the tensors of one argument to `specs`, where they share their names with all the others."""

    def __init__(
        self, name: str, specs: dict[str, Spec], known: dict[str, object], classes: list[type[object]]
    ) -> None:
        self._name = name
        self._specs = specs
        self._known = known
        self._classes = classes

    def recipe(self, pattern: "Pattern | None") -> Recipe:
        if pattern is None:
            raise self._unknown("no @checked annotation describes it")
        if isinstance(pattern, str):
            key = f"{self._name}_{len(self._specs)}"
            self._specs[key] = Spec.parse(re.sub(r"(\*?)(\{[^{}]*\})", self._given_sizes, pattern))
            return lambda tensors: tensors[key]
        tag, parts = pattern[0], pattern[1:]
        if tag in (tags.OPTIONAL, tags.IF_SET, tags.OWN_NAMES, tags.EITHER, tags.ALL):
            return self.recipe(next((part for part in parts if part[0] != tags.INSTANCE), None))
        if tag == tags.UNRESOLVED:
            raise self._unknown(parts[0])
        if tag == tags.ITEMS:
            items = [self.recipe(part) for part in parts]
            return lambda tensors: tuple(item(tensors) for item in items)
        if tag not in (tags.KEYS, tags.FIELDS):
            raise self._unknown("its annotation does not say how many tensors it holds")
        members = {key: self.recipe(part) for key, part in parts}
        kind = dict if tag == tags.KEYS else self._class_with(set(members))
        return lambda tensors: kind(**{key: member(tensors) for key, member in members.items()})

    def _given_sizes(self, braced: re.Match[str]) -> str:
        if re.split(r"[{.}]", braced[2])[1] not in self._known:
            raise self._unknown(f"its shape depends on {braced[2]}")
        value = braced_value(braced[2], None, self._known)
        return " ".join(map(str, value)) if braced[1] else str(value)

    def _class_with(self, fields: set[str]) -> Callable[..., object]:
        for kind in self._classes:
            parameters = inspect.signature(kind).parameters
            if fields <= parameters.keys():
                for name, parameter in parameters.items():
                    if name not in fields and parameter.default is Parameter.empty:
                        raise self._unknown(f"no annotation describes the field {kind.__name__}.{name}")
                return kind
        raise self._unknown("its class cannot be found")

    def _unknown(self, reason: str) -> SpecError:
        return SpecError(
            f"cannot make an example of the argument {self._name!r}: {reason}; pass example inputs"
        )


def _record_classes(annotation: Any, namespace: dict[str, Any]) -> list[Any]:
    """The records that an annotation mentions. Its pattern holds no classes."""
    found: list[Any] = []
    pending = [annotation]
    while pending:
        part = pending.pop()
        if isinstance(part, (str, typing.ForwardRef)):
            words = re.findall(r"\w+", getattr(part, "__forward_arg__", str(part)))
            pending += [namespace[word] for word in words if isinstance(namespace.get(word), type)]
        elif isinstance(part, type) and part not in found and typing.get_origin(part) is None:
            if has_declared_fields(part):
                found.append(part)
                pending += [p.annotation for p in inspect.signature(found[-1]).parameters.values()]
        else:
            pending += typing.get_args(part)
    return found
