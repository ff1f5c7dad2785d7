"""Opens what a hint leaves closed: quotes, aliases, qualifiers and the fields of records."""

from collections import abc
from dataclasses import InitVar
from typing import Annotated, Any, ClassVar, Final, NamedTuple, TypeGuard, Union

from typing_extensions import NotRequired, ReadOnly, Required, is_protocol, is_typeddict

from tensorlike._base.errors import SpecError
from tensorlike._base.signatures import annotations_of
from tensorlike._guards.annotations import hints
from tensorlike._guards.annotations.hints import ANY, Hint, Quoted, Unresolved, hint_of, is_spec, text_of
from tensorlike._guards.annotations.namespaces import KEPT_LOCALS, HintNamespace

_QUALIFIERS: tuple[object, ...] = (Final, ClassVar, InitVar, Required, NotRequired, ReadOnly)
_MOST_HINTS = 5000


class RecordField(NamedTuple):
    """One annotated attribute or key of a record."""

    name: str
    hint: Hint
    is_declared: bool  # the class has it as a field; otherwise it is an InitVar or a mere attribute
    is_init_only: bool
    may_be_absent: bool
    defaults_to_none: bool


class HintResolver:
    """Opens the annotations of one function or class. A missing name raises NameError unless `final`.

    A class needs no `namespace`, since it knows its module and keeps its locals.
    """

    def __init__(self, namespace: HintNamespace | None = None, final: bool = True) -> None:
        self._namespace: HintNamespace = namespace or HintNamespace({}, {}, {})
        self._final = final
        self._opened: dict[Hint, Hint | None] = {}
        self._fields: dict[Hint, list[RecordField]] = {}

    def hint(self, annotation: object) -> Hint:
        return hint_of(annotation, self._namespace)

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

    def classes(self, hint: Hint) -> list[Hint]:
        """The classes that a value may have: the `members`, without what `Annotated` says about them."""
        return [
            base
            for member in self.members(hint)
            for base in (self.classes(member.arguments[0]) if member.origin is Annotated else [member])
        ]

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
                parts += [field.hint for field in self.fields(hint)] + self.container_bases(hint)
            found += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)
            if len(found) > _MOST_HINTS or _depth(hint) > 50:
                raise SpecError(f"the annotation {text_of(found[0])} expands without end")
        return found

    def has_written_spec(self, annotations: abc.Iterable[object]) -> bool:
        """Whether a Spec surely stands in the annotations themselves, and not just in a record's fields."""
        return any(map(is_spec, self.reachable(map(self.hint, annotations), through_records=False)))

    def _open(self, hint: Hint) -> Hint | None:
        origin = hint.origin
        if any(origin is qualifier for qualifier in _QUALIFIERS):
            return hint.arguments[0] if hint.arguments else ANY
        try:
            if isinstance(origin, Quoted):
                value = origin.namespace.evaluate(origin.text, self._final)
                return hint_of(value, origin.namespace, origin.variables)
            if not hints.is_alias(origin):
                return None
            namespace = self._namespace.inside(origin)
            if (supertype := getattr(origin, "__supertype__", None)) is not None:  # a NewType
                return hint_of(supertype, namespace)
            variables = hints.bound_variables(origin.__type_params__, hint, namespace)
            return hint_of(origin.__value__, namespace, variables)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            if not self._final:
                raise NameError(str(error)) from error
            return Hint(Unresolved(text_of(hint), str(error)))

    def fields(self, hint: Hint) -> list[RecordField]:
        """The fields of a record, with its type arguments filled in. Anything else has none."""
        if hint not in self._fields:
            cls = hint.origin
            self._fields[hint] = self._read_fields(cls, hint) if is_record(cls) else []
        return self._fields[hint]

    def container_bases(self, hint: Hint) -> list[Hint]:
        """`list[Row]`, for `class Rollout(list[Row])`."""
        cls = hint.origin
        if isinstance(cls, type) and is_typeddict(cls):  # no pattern reaches its extra items
            return [Hint(ANY.origin, (self._hint_in(cls, hint, getattr(cls, "__extra_items__", None)),))]
        bases = [base for _, base in self._lineage(hint)[1:] if base.arguments]
        return [base for base in bases if hints.is_standard(base.origin, abc.Collection)]

    def _lineage(self, hint: Hint) -> list[tuple[type[object], Hint]]:
        """A class and its bases, each with its arguments. A TypedDict's bases are not in its MRO."""
        cls = hint.origin
        if not isinstance(cls, type):
            return []
        bases = [self._hint_in(cls, hint, base) for base in vars(cls).get("__orig_bases__", cls.__bases__)]
        return [(cls, hint), *(entry for base in bases for entry in self._lineage(base))]

    def _hint_in(self, cls: type[object], hint: Hint, annotation: object) -> Hint:
        """The hint of an annotation that is written in `cls`, whose type arguments are those of `hint`."""
        namespace = self._namespace.inside(cls)
        variables = hints.bound_variables(vars(cls).get("__parameters__"), hint, namespace)
        return hint_of(annotation, namespace, variables)

    def _read_fields(self, cls: type[Any], hint: Hint) -> list[RecordField]:
        lineage = dict(reversed(self._lineage(hint)))
        is_keyed = is_typeddict(cls)
        written: dict[str, tuple[type[object], object]] = {}
        for owner in lineage if is_keyed else reversed(cls.__mro__):
            for name, annotation in annotations_of(owner).items():
                # A TypedDict repeats the annotations of its bases.
                if not (is_keyed and name in written and written[name][1] is annotation):
                    written[name] = owner, annotation
        for attribute in getattr(cls, "__attrs_attrs__", ()):  # `attrs.field(type=...)`
            written.setdefault(attribute.name, (cls, attribute.type or ANY.origin))
        declared = _declared_fields(cls)
        resolved = getattr(cls, "__pydantic_fields__", {})
        fields = []
        for name, (owner, annotation) in written.items():
            if name in resolved:  # pydantic has filled in its generics, and kept the names that we lack
                annotation = resolved[name].rebuild_annotation()
            elif owner.__module__.partition(".")[0] in ("pydantic", "torch", "tensorlike", "tensordict"):
                continue
            inner = self._hint_in(owner, lineage.get(owner, Hint(owner)), annotation)
            marks = self._qualifiers(inner)
            is_declared = (is_keyed or name in declared) and InitVar not in marks and ClassVar not in marks
            default, is_set = declared.get(name, (..., is_protocol(cls)))
            if is_keyed:  # `__optional_keys__` does not see through quotes
                is_set = Required in marks or not (NotRequired in marks or name in cls.__optional_keys__)
            is_init_only, may_be_absent = InitVar in marks, not is_set or ClassVar in marks
            fields.append(RecordField(name, inner, is_declared, is_init_only, may_be_absent, default is None))
        return fields

    def _qualifiers(self, hint: Hint) -> tuple[object, ...]:
        *layers, inner = self.layers(hint)
        below = self._qualifiers(inner.arguments[0]) if inner.origin is Annotated else ()
        return tuple(layer.origin for layer in layers) + below


def is_record(cls: object) -> TypeGuard[type[object]]:
    """Whether it is a class whose annotations describe its instances."""
    is_annotated = isinstance(cls, type) and (is_protocol(cls) or hasattr(cls, KEPT_LOCALS))
    return is_annotated or has_declared_fields(cls)


def has_declared_fields(cls: object) -> TypeGuard[type[object]]:
    """Whether it is a dataclass, a named tuple, a TypedDict, or a class of attrs or pydantic."""
    if not isinstance(cls, type):
        return False
    marks = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or is_typeddict(cls) or any(hasattr(cls, mark) for mark in marks)


def _declared_fields(cls: type[Any]) -> dict[str, tuple[object, bool]]:
    """The default of each field, and whether the constructor sets it."""
    if hasattr(cls, "__pydantic_fields__"):
        return {name: (field.default, True) for name, field in cls.__pydantic_fields__.items()}
    if hasattr(cls, "_field_defaults"):
        return {name: (cls._field_defaults.get(name, ...), True) for name in cls._fields}
    fields = getattr(cls, "__attrs_attrs__", ()) or getattr(cls, "__dataclass_fields__", {}).values()
    return {field.name: (field.default, field.init) for field in fields}


def _depth(hint: Hint) -> int:
    origin = hint.origin
    parts = [part for _, part in origin.variables] if isinstance(origin, Quoted) else hint.arguments
    return 1 + max(map(_depth, parts), default=0)
