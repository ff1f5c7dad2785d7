"""Opens what a hint leaves closed: quotes, aliases, qualifiers and the fields of records."""

import dataclasses
import inspect
import typing
from collections import abc
from typing import Annotated, Any, NamedTuple, Union

import typing_extensions
from typing_extensions import NotRequired, ReadOnly, Required

from tensorlike._base.errors import SpecError
from tensorlike._guards.annotations.hints import (
    ANY,
    Hint,
    Quoted,
    Unresolved,
    Variables,
    bound_variables,
    hint_of,
    is_alias,
    is_spec,
    is_standard,
    text_of,
)
from tensorlike._guards.annotations.names import KEPT_LOCALS, Names

_QUALIFIERS: tuple[object, ...] = (
    typing.Final,
    typing.ClassVar,
    dataclasses.InitVar,
    Required,
    NotRequired,
    ReadOnly,
)
_MOST_HINTS = 5000


class Field(NamedTuple):
    name: str
    hint: Hint
    is_declared: bool  # the class has it as a field; otherwise it is an InitVar or a mere attribute
    is_init_only: bool
    may_be_absent: bool
    defaults_to_none: bool


class Hints:
    """Opens the annotations of one function or class. A missing name raises NameError unless `final`."""

    def __init__(self, names: Names, final: bool) -> None:
        self._names = names
        self._final = final
        self._opened: dict[Hint, Hint | None] = {}
        self._fields: dict[Hint, list[Field] | None] = {}

    def of(self, annotation: object) -> Hint:
        return hint_of(annotation, self._names, ())

    def opened(self, hint: Hint) -> Hint | None:
        """What an alias, a quote or a qualifier stands for; None for other hints."""
        if hint not in self._opened:
            self._opened[hint] = self._open(hint)
        return self._opened[hint]

    def layers(self, hint: Hint) -> list[Hint]:
        """`hint`, what it stands for, and so on."""
        layers = [hint]
        while (inner := self.opened(layers[-1])) is not None:
            if inner in layers:
                raise SpecError(f"the annotation {text_of(hint)} stands for nothing but itself")
            layers.append(inner)
        return layers

    def members(self, hint: Hint, outer: tuple[Hint, ...] = ()) -> list[Hint]:
        """The members of a union, through aliases; any other hint is its own only member."""
        inner = self.layers(hint)[-1]
        if inner.origin is not Union:
            return [inner]
        parts = () if inner in outer else inner.arguments
        return [member for part in parts for member in self.members(part, (*outer, inner))]

    def reachable(self, roots: abc.Iterable[Hint], through_records: bool = True) -> list[Hint]:
        """Every hint that says something about a value of one of the `roots`."""
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for hint in found:
            inner = self.opened(hint)
            parts = [*hint.arguments] if inner is None else [inner]
            if hint.origin in (abc.Callable, type) and through_records:  # these hold no record's instance
                parts = [part for part in self.reachable(parts, False) if is_spec(part)]
            elif through_records:
                parts += [field.hint for field in self.fields(hint) or ()] + self.container_bases(hint)
            found += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)
            if len(found) > _MOST_HINTS or _depth(hint) > 50:
                raise SpecError(f"the annotation {text_of(found[0])} expands without end")
        return found

    def _open(self, hint: Hint) -> Hint | None:
        origin = hint.origin
        if any(origin is qualifier for qualifier in _QUALIFIERS):
            return hint.arguments[0] if hint.arguments else ANY
        if not isinstance(origin, Quoted) and not is_alias(origin):
            return None
        try:
            if isinstance(origin, Quoted):
                value = origin.names.evaluate(origin.text, self._final)
                return hint_of(value, origin.names, origin.variables)
            names = self._names.inside(origin)
            if hasattr(origin, "__supertype__"):
                return hint_of(origin.__supertype__, names, ())
            return hint_of(
                origin.__value__, names, bound_variables(origin.__type_params__, hint.arguments, names)
            )
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            if not self._final:
                raise NameError(str(error)) from error
            return Hint(Unresolved(text_of(hint), str(error)))

    def fields(self, hint: Hint) -> list[Field] | None:
        """None unless it is a record: a class whose annotations describe its instances."""
        if hint not in self._fields:
            self._fields[hint] = self._read_fields(hint) if is_record(hint.origin) else None
        return self._fields[hint]

    def container_bases(self, hint: Hint) -> list[Hint]:
        """`list[Row]`, for `class Rollout(list[Row])`."""
        if typing_extensions.is_typeddict(hint.origin):  # no pattern reaches its extra items
            extra = getattr(hint.origin, "__extra_items__", None)
            return [Hint(Any, (hint_of(extra, *self._scope(hint)),))]
        return [
            base
            for base in (self._lineage(hint)[1:] if isinstance(hint.origin, type) else ())
            if base.arguments and is_standard(base.origin) and issubclass(base.origin, abc.Collection)
        ]

    def _lineage(self, hint: Hint) -> list[Hint]:
        """A class and its bases, each with its arguments. A TypedDict's bases are not in its MRO."""
        cls, lineage = hint.origin, [hint]
        names, variables = self._scope(hint)
        for written in vars(cls).get("__orig_bases__", cls.__bases__):
            base = hint_of(written, names, variables)
            if isinstance(base.origin, type):
                lineage += self._lineage(base)
        return lineage

    def _scope(self, hint: Hint) -> tuple[Names, Variables]:
        names = self._names.inside(hint.origin)
        parameters = vars(hint.origin).get("__parameters__")
        return names, bound_variables(
            parameters if isinstance(parameters, tuple) else (), hint.arguments, names
        )

    def _read_fields(self, hint: Hint) -> list[Field]:
        cls = hint.origin
        lineage = {base.origin: base for base in reversed(self._lineage(hint))}
        is_keyed = typing_extensions.is_typeddict(cls)
        written: dict[str, tuple[Any, Any]] = {}
        for owner in lineage if is_keyed else reversed(cls.__mro__):
            for name, annotation in inspect.get_annotations(owner).items():
                # A TypedDict repeats the annotations of its bases.
                if not (is_keyed and name in written and written[name][1] is annotation):
                    written[name] = owner, annotation
        for attribute in getattr(cls, "__attrs_attrs__", ()):  # `attrs.field(type=...)`
            written.setdefault(attribute.name, (cls, attribute.type or Any))
        declared = _declared_fields(cls)
        resolved = getattr(cls, "__pydantic_fields__", {})
        fields = []
        for name, (owner, annotation) in written.items():
            if name in resolved:  # pydantic has filled in its generics, and kept the names that we lack
                annotation = resolved[name].rebuild_annotation()
            elif owner.__module__.partition(".")[0] in ("pydantic", "torch", "tensorlike", "tensordict"):
                continue
            inner = hint_of(annotation, *self._scope(lineage.get(owner, Hint(owner))))
            qualifiers = self._qualifiers(inner)
            is_init_only = dataclasses.InitVar in qualifiers
            is_declared = (
                (is_keyed or name in declared) and not is_init_only and typing.ClassVar not in qualifiers
            )
            default, is_given = declared.get(name, (..., typing_extensions.is_protocol(cls)))
            if is_keyed:  # `__optional_keys__` does not see through quotes
                is_given = Required in qualifiers or not (
                    NotRequired in qualifiers or name in cls.__optional_keys__
                )
            may_be_absent = not is_given or typing.ClassVar in qualifiers
            fields.append(Field(name, inner, is_declared, is_init_only, may_be_absent, default is None))
        return fields

    def _qualifiers(self, hint: Hint) -> tuple[object, ...]:
        *layers, inner = self.layers(hint)
        below = self._qualifiers(inner.arguments[0]) if inner.origin is Annotated else ()
        return tuple(layer.origin for layer in layers) + below


def is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (
        typing_extensions.is_typeddict(cls)
        or typing_extensions.is_protocol(cls)
        or has_declared_fields(cls)
        or hasattr(cls, KEPT_LOCALS)
    )


def has_declared_fields(cls: type[Any]) -> bool:
    marks = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
    return any(hasattr(cls, mark) for mark in marks) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _declared_fields(cls: Any) -> dict[str, tuple[object, bool]]:
    """The default of each field, and whether the constructor sets it."""
    if hasattr(cls, "__pydantic_fields__"):
        return {name: (field.default, True) for name, field in cls.__pydantic_fields__.items()}
    if hasattr(cls, "_field_defaults"):
        return {name: (cls._field_defaults.get(name, ...), True) for name in cls._fields}
    fields = getattr(cls, "__attrs_attrs__", ()) or getattr(cls, "__dataclass_fields__", {}).values()
    return {field.name: (field.default, field.init) for field in fields}


def _depth(hint: Hint) -> int:
    parts = [part for _, part in hint.origin.variables] if isinstance(hint.origin, Quoted) else hint.arguments
    return 1 + max(map(_depth, parts), default=0)
