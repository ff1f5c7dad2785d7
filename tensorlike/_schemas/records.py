"""Reads an outline off the annotations of a record: a dataclass, a named tuple, a TypedDict and the like."""

from typing import Annotated, Any

import torch
import typing_extensions

from tensorlike._base.errors import SpecError
from tensorlike._guards.annotations.hints import NONE, Hint, Unresolved, is_spec
from tensorlike._guards.annotations.names import Names
from tensorlike._guards.annotations.opening import Field, has_declared_fields
from tensorlike._guards.annotations.reader import Reader
from tensorlike._schemas.outline import Outline, make_outline
from tensorlike._spec.arrays import library_of
from tensorlike._spec.spec import Spec


def outline_of_class(cls: type[Any]) -> Outline:
    if not _is_record(cls):
        raise SpecError(f"expected a dataclass, NamedTuple, TypedDict or tensorclass, got {cls!r}")
    return cls._schema._outline if _is_model(cls) else fields_outline(cls, {})


def _is_model(cls: Any) -> bool:
    """Whether it is a `SchemaModel`, which has worked out its schema already."""
    return hasattr(cls, "_schema") and hasattr(cls, "_options")


def _is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (has_declared_fields(cls) or typing_extensions.is_typeddict(cls))


def _reader() -> Reader:
    return Reader(Names({}, {}, {}), final=True)


def fields_outline(cls: type[Any], options: dict[str, Any]) -> Outline:
    return _outline(Hint(cls), _reader(), (), options)


def _outline(record: Hint, reader: Reader, outer: tuple[Hint, ...], options: dict[str, Any]) -> Outline:
    cls = record.origin
    if record in outer:
        raise SpecError(f"{cls.__name__} contains itself, which a schema cannot")
    placed = []
    for field in reader.hints.fields(record) or ():
        parts = reader.hints.reachable([field.hint], through_records=False)
        for part in parts:
            if isinstance(part.origin, Unresolved) and field.is_declared:
                raise SpecError(f"cannot resolve the annotations of {cls.__name__}: {part.origin.cause}")
        try:
            if not field.is_declared:
                if any(map(is_spec, parts)):
                    raise SpecError(
                        "a schema holds fields, not an InitVar, a ClassVar or a plain base's attribute"
                    )
                continue
            outline = _field_outline(field, reader, (*outer, record))
            if outline is None and options.get("strict"):
                raise SpecError("a strict model can hold only tensors and nested models")
        except SpecError as error:
            raise SpecError(f"{cls.__name__}.{field.name}: {error}") from None
        if outline is not None:
            placed.append(((field.name,), outline))
    return make_outline(placed, **options)


def _field_outline(field: Field, reader: Reader, outer: tuple[Hint, ...]) -> Outline | None:
    """None for a field that holds no tensor."""
    members = reader.hints.members(field.hint)
    present = [member for member in members if member != NONE] or members
    if isinstance(present[0].origin, torch.dtype):
        raise SpecError(f"write Annotated[Tensor, Spec(dtype={present[0].origin})] rather than a bare dtype")
    is_spare = field.may_be_absent and typing_extensions.is_typeddict(outer[-1].origin)
    optional = is_spare or field.defaults_to_none or NONE in members
    if len(present) == 1 and _is_record(nested := present[0].origin):
        is_known = _is_model(nested) and not present[0].arguments and "_schema" in vars(nested)
        options = vars(nested).get("_options", {}) if _is_model(nested) else {}
        outline = nested._schema._outline if is_known else _outline(present[0], reader, outer, options)
        return outline._replace(optional=optional) if outline.keys else None
    pattern = reader.pattern(present[0] if len(present) == 1 else field.hint)
    if isinstance(pattern, str):
        return make_outline(Spec.parse(pattern), optional=optional)
    if pattern is not None:
        raise SpecError(
            "a field is one tensor with one Spec, or a nested class; @checked handles lists and unions"
        )
    plain = (present[0].arguments[0] if present[0].origin is Annotated else present[0]).origin
    library = library_of(plain) if len(present) == 1 and isinstance(plain, type) else None
    return None if library is None else make_outline(Spec(library=library), optional=optional)


def instance_of(cls: type[Any], tensors: dict[str, Any]) -> Any:
    return _instance(Hint(cls), _reader(), tensors)


def _instance(record: Hint, reader: Reader, tensors: dict[str, Any]) -> Any:
    fields = dict(tensors)
    for field in reader.hints.fields(record) or ():
        if isinstance(fields.get(field.name), dict):
            nested = next(member for member in reader.hints.members(field.hint) if _is_record(member.origin))
            fields[field.name] = _instance(nested, reader, fields[field.name])
    return record.origin(**fields)
