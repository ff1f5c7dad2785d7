"""Reads an outline off the annotations of a record: a dataclass, a named tuple, a TypedDict and the like."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from typing_extensions import is_typeddict

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import quoted
from tensorlike._guards.annotations.hints import NONE, Hint, Unresolved, is_spec, text_of
from tensorlike._guards.annotations.reader import PatternReader
from tensorlike._guards.annotations.resolver import HintResolver, RecordField, has_declared_fields
from tensorlike._schemas.outline import Outline, make_outline
from tensorlike._spec.arrays import library_of
from tensorlike._spec.spec import Spec


def outline_of_class(cls: type[object]) -> Outline:
    if not has_declared_fields(cls):
        raise SpecError(f"expected a dataclass, NamedTuple, TypedDict or tensorclass, got {quoted(cls)}")
    return _model_outline(cls) or fields_outline(Hint(cls), PatternReader(), {})


def _model_outline(cls: Any) -> Outline | None:
    """The outline that a `SchemaModel` has worked out already; None for other classes."""
    return cls._schema._outline if hasattr(cls, "_schema") and hasattr(cls, "_options") else None


def fields_outline(
    record: Hint, reader: PatternReader, options: Mapping[str, object], outer: tuple[Hint, ...] = ()
) -> Outline:
    """The outline of a record with these options of a schema. `outer` lists the records that hold it."""
    name = text_of(Hint(record.origin))
    if record in outer:
        raise SpecError(f"{name} contains itself, which a schema cannot")
    placed = []
    for field in reader.fields(record):
        parts = reader.reachable([field.hint], through_records=False)
        for part in parts:
            if isinstance(part.origin, Unresolved) and field.is_declared:
                raise SpecError(f"cannot resolve the annotations of {name}: {part.origin.cause}")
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
            raise SpecError(f"{name}.{field.name}: {error}") from None
        if outline is not None:
            placed.append(((field.name,), outline))
    return make_outline(placed, **options)


def _field_outline(field: RecordField, reader: PatternReader, outer: tuple[Hint, ...]) -> Outline | None:
    """The outline of one field, or None if it holds no tensor."""
    members = reader.members(field.hint)
    present = [member for member in members if member != NONE] or members
    if isinstance(present[0].origin, torch.dtype):
        raise SpecError(f"write Annotated[Tensor, Spec(dtype={present[0].origin})] rather than a bare dtype")
    is_spare = field.may_be_absent and is_typeddict(outer[-1].origin)
    optional = is_spare or field.defaults_to_none or NONE in members
    if len(present) == 1 and has_declared_fields(nested := present[0].origin):
        outline = _model_outline(nested)
        if outline is None or present[0].arguments or "_schema" not in vars(nested):
            options = {} if outline is None else vars(nested).get("_options", {})
            outline = fields_outline(present[0], reader, options, outer)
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


def instance_of(record: Hint, resolver: HintResolver, tensors: dict[str, object]) -> Any:
    """An instance of a record, and of those inside it, made from nested dicts."""
    fields = dict(tensors)
    for field in resolver.fields(record):
        if isinstance(inner := fields.get(field.name), dict):
            nested = next(hint for hint in resolver.members(field.hint) if has_declared_fields(hint.origin))
            fields[field.name] = instance_of(nested, resolver, inner)
    assert callable(record.origin)
    return record.origin(**fields)
