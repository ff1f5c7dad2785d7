"""The class form: a schema written as annotations."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import torch
import typing_extensions
from typing_extensions import dataclass_transform

from tensorlike._annotations import Reader
from tensorlike._arrays import library_of
from tensorlike._dims import Dims
from tensorlike._errors import SpecError
from tensorlike._schemas.outline import Outline, make_outline
from tensorlike._schemas.schema import Schema, schema_of
from tensorlike._spec import Spec

Batch = TypeVar("Batch")
Model = TypeVar("Model", bound="SchemaModel")

_MARKERS: tuple[object, ...] = (
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)


@dataclass_transform(kw_only_default=True, eq_default=False)
class SchemaModel:
    """A subclass is a keyword-only dataclass that validates itself when made, and a schema for other batches.

    Annotate fields as `Annotated[Tensor, Spec(...)]` or with a nested model. Class keywords are `Schema`'s
    options, and are inherited: `class Step(SchemaModel, batch_size="batch", strict=True)`.
    """

    _schema: ClassVar[Schema] = Schema({})
    _options: ClassVar[dict[str, Any]] = {}
    _hints: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(
        cls,
        *,
        batch_size: int | str | Sequence[int | str | None] | None = None,
        device: str | torch.device | None = None,
        strict: bool | None = None,
        coerce: bool | None = None,
        checks: Callable[[Any], object] | Sequence[Callable[[Any], object]] = (),
    ) -> None:
        super().__init_subclass__()
        inherited = [vars(base)["_options"] for base in reversed(cls.__mro__[1:]) if "_options" in vars(base)]
        options = {name: value for earlier in inherited for name, value in earlier.items()}
        stated = {"batch_size": batch_size, "device": device, "strict": strict, "coerce": coerce}
        every = [check for earlier in inherited for check in earlier.get("checks", ())]
        options["checks"] = list(dict.fromkeys(every + ([checks] if callable(checks) else list(checks))))
        cls._options = options | {name: value for name, value in stated.items() if value is not None}
        reserved = inspect.get_annotations(cls).keys() & {"validate", "to_schema", "example"}
        if reserved:
            raise SpecError(f"a field cannot be called {reserved.pop()!r}, which is a method of SchemaModel")
        if "Config" in vars(cls):
            raise SpecError(
                "a SchemaModel has no Config; give options as class keywords, such as strict=True"
            )
        dataclasses.dataclass(kw_only=True, eq=False)(cls)
        cls._schema = schema_of(_fields_outline(cls, dict(sys._getframe(1).f_locals), (), cls._options))
        initialise: Any = cls.__init__

        def __init__(self: SchemaModel, **fields: Any) -> None:
            initialise(self, **fields)
            coerced = self._schema.validate(self)
            if coerced is not self:
                vars(self).update(vars(coerced))

        setattr(cls, "__init__", functools.wraps(initialise)(__init__))  # noqa: B010 (checkers forbid `=`)

    @classmethod
    def validate(cls, batch: Batch, *, lazy: bool = False, dims: Dims | None = None) -> Batch:
        """`Schema.validate`, for an instance or any other container with these keys."""
        return cls._schema.validate(batch, lazy=lazy, dims=dims)

    @classmethod
    def to_schema(cls) -> Schema:
        return cls._schema

    @classmethod
    def example(cls: type[Model], seed: int = 0, /, **sizes: int | Sequence[int]) -> Model:
        """An instance with random tensors; see `Schema.example`."""
        instance: Model = _instance(cls, cls._schema.example(seed, **sizes))
        return instance


SchemaModel.__module__ = "tensorlike"


def outline_of_class(cls: type[Any]) -> Outline:
    if not _is_record(cls):
        raise SpecError(f"expected a dataclass, NamedTuple, TypedDict or tensorclass, got {cls!r}")
    return cls._schema._outline if issubclass(cls, SchemaModel) else _fields_outline(cls, {}, (), {})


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
    if issubclass(cls, SchemaModel):
        cls._hints = hints
    return hints


def _fields_outline(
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
            nested._schema._outline
            if issubclass(nested, SchemaModel)
            else _fields_outline(nested, namespace, outer, {})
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


def _instance(cls: Any, tensors: dict[str, Any]) -> Any:
    fields = dict(tensors)
    for name, hint in _hints(cls, {}).items():
        if isinstance(fields.get(name), dict):
            fields[name] = _instance(next(filter(_is_record, _members(hint))), fields[name])
    return cls(**fields)
