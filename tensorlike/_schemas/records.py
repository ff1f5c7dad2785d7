"""Reads an outline off the annotations of a dataclass, a named tuple or a TypedDict."""

import dataclasses
import inspect
import types
import typing
from typing import Annotated, Any

import torch
import typing_extensions

from tensorlike._annotations import Reader
from tensorlike._arrays import library_of
from tensorlike._errors import SpecError
from tensorlike._schemas.outline import Outline, make_outline
from tensorlike._spec import Spec

_MARKERS: tuple[object, ...] = (
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)


def outline_of_class(cls: type[Any]) -> Outline:
    if not _is_record(cls):
        raise SpecError(f"expected a dataclass, NamedTuple, TypedDict or tensorclass, got {cls!r}")
    return cls._schema._outline if _is_model(cls) else fields_outline(cls, {}, (), {})


def _is_model(cls: Any) -> bool:
    """Whether it is a `SchemaModel`, which has worked out its schema already."""
    return hasattr(cls, "_schema") and hasattr(cls, "_hints")


def _is_record(cls: Any) -> bool:
    named_tuple = isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")
    return isinstance(cls, type) and (
        named_tuple or dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls)
    )


def _hints(cls: Any, namespace: dict[str, Any]) -> dict[str, Any]:
    """The annotation of each field. A model keeps its own, since they may name a function's locals."""
    if "_hints" in vars(cls):
        return dict(cls._hints)
    names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = {
            name: hint for name, hint in inspect.get_annotations(base).items() if not names or name in names
        }
        holder: Any = type(base.__name__, (), {"__annotations__": own, "__module__": base.__module__})
        try:
            hints |= vars(base).get("_hints") or typing_extensions.get_type_hints(
                holder, None, namespace, True
            )
        except NameError as error:
            raise SpecError(f"cannot resolve the annotations of {base.__name__}: {error}") from None
    hints = {name: hint for name, hint in hints.items() if names is None or name in names}
    if _is_model(cls):
        cls._hints = hints
    return hints


def fields_outline(
    cls: Any, namespace: dict[str, Any], outer: tuple[type[Any], ...], options: dict[str, Any]
) -> Outline:
    if cls in outer:
        raise SpecError(f"{cls.__name__} contains itself, which a schema cannot")
    defaults = (
        {field.name: field.default for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else {}
    )
    placed = []
    for name, hint in _hints(cls, namespace).items():
        optional = name in getattr(cls, "__optional_keys__", ()) or defaults.get(name, ...) is None
        try:
            outline = _field_outline(hint, optional, namespace, (*outer, cls))
            if outline is None and options.get("strict"):
                raise SpecError("a strict model can hold only tensors and nested models")
        except SpecError as error:
            raise SpecError(f"{cls.__name__}.{name}: {error}") from None
        if outline is not None:
            placed.append(((name,), outline))
    return make_outline(placed, **options)


def _members(hint: Any) -> list[Any]:
    if typing.get_origin(hint) in (typing.Union, types.UnionType, *_MARKERS):
        return [member for argument in typing.get_args(hint) for member in _members(argument)]
    return [hint]


def _field_outline(
    hint: Any, optional: bool, namespace: dict[str, Any], outer: tuple[type[Any], ...]
) -> Outline | None:
    """None for a field that holds no tensor."""
    members = [member for member in _members(hint) if member is not types.NoneType] or [hint]
    if isinstance(members[0], torch.dtype):
        raise SpecError(f"write Annotated[Tensor, Spec(dtype={members[0]})] rather than a bare dtype")
    optional = (
        optional
        or types.NoneType in _members(hint)
        or typing.get_origin(hint) is typing_extensions.NotRequired
    )
    if len(members) == 1 and _is_record(members[0]):
        nested = members[0]
        outline = (
            nested._schema._outline if _is_model(nested) else fields_outline(nested, namespace, outer, {})
        )
        return outline._replace(optional=optional) if outline.keys else None
    pattern = Reader({}, namespace, True).pattern(members[0] if len(members) == 1 else hint)
    if isinstance(pattern, str):
        return make_outline(Spec.parse(pattern), optional=optional)
    if pattern is not None:
        raise SpecError(
            "a field is one tensor with one Spec, or a nested class; @checked handles lists and unions"
        )
    plain = typing.get_args(members[0])[0] if typing.get_origin(members[0]) is Annotated else members[0]
    plain = typing.get_origin(plain) or plain
    library = library_of(plain) if len(members) == 1 and isinstance(plain, type) else None
    return None if library is None else make_outline(Spec(library=library), optional=optional)


def instance_of(cls: Any, tensors: dict[str, Any]) -> Any:
    fields = dict(tensors)
    for name, hint in _hints(cls, {}).items():
        if isinstance(fields.get(name), dict):
            fields[name] = instance_of(next(filter(_is_record, _members(hint))), fields[name])
    return cls(**fields)
