"""The class form: a schema written as annotations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from typing_extensions import dataclass_transform

from tensorlike._base.errors import SpecError
from tensorlike._base.signatures import annotations_of
from tensorlike._base.stored import stored_in
from tensorlike._guards.annotations.hints import Hint
from tensorlike._guards.annotations.namespaces import class_statement_locals, keep_locals
from tensorlike._guards.annotations.reader import PatternReader
from tensorlike._guards.dims import Dims
from tensorlike._schemas.batching import register_as_tree, register_for_collation
from tensorlike._schemas.outline import Batch, CustomCheck
from tensorlike._schemas.records import fields_outline, instance_of
from tensorlike._schemas.schema import Schema, schema_of
from tensorlike._spec.spec import SizeLike

Model = TypeVar("Model", bound="SchemaModel")


@stored_in("tensorlike")
@dataclass_transform(kw_only_default=True, eq_default=False)
class SchemaModel:
    """A subclass is a keyword-only dataclass that validates itself when made, and a schema for other batches.

    Annotate fields as `Annotated[Tensor, Spec(...)]` or with a nested model. Class keywords are `Schema`'s
    options, and are inherited: `class Step(SchemaModel, batch_size="batch", strict=True)`.
    torch's `tree_map` and `default_collate` take instances, and do not validate those that they make.

    >>> class Step(tl.SchemaModel):
    ...     obs: Annotated[Tensor, tl.Spec("batch 4")]
    >>> Step(obs=torch.zeros(8, 4)).obs.shape
    torch.Size([8, 4])
    """

    _schema: ClassVar[Schema] = Schema({})
    _options: ClassVar[dict[str, object]] = {}
    _tensorlike_plain_dataclass: ClassVar[bool] = True  # to our own walks, although it is a pytree node

    def __init_subclass__(
        cls,
        *,
        batch_size: SizeLike | str | Sequence[SizeLike | str | None] | None = None,
        device: str | torch.device | None = None,
        strict: bool | None = None,
        coerce: bool | None = None,
        checks: CustomCheck | Sequence[CustomCheck] = (),
    ) -> None:
        super().__init_subclass__()
        if "_schema" in vars(cls):  # a copy of a model, as `@dataclass(slots=True)` makes
            register_as_tree(cls, cls._schema._outline.keys)
            return
        inherited = [vars(base)["_options"] for base in reversed(cls.__mro__[1:]) if "_options" in vars(base)]
        options = {name: value for earlier in inherited for name, value in earlier.items()}
        stated = {"batch_size": batch_size, "device": device, "strict": strict, "coerce": coerce}
        every = [check for earlier in inherited for check in earlier.get("checks", ())]
        options["checks"] = list(dict.fromkeys(every + ([checks] if callable(checks) else list(checks))))
        cls._options = options | {name: value for name, value in stated.items() if value is not None}
        reserved = annotations_of(cls).keys() & {"validate", "to_schema", "example"}
        if reserved:
            raise SpecError(f"a field cannot be called {reserved.pop()!r}, which is a method of SchemaModel")
        if "Config" in vars(cls):
            raise SpecError(
                "a SchemaModel has no Config; give options as class keywords, such as strict=True"
            )
        keep_locals(cls, class_statement_locals())
        dataclasses.dataclass(kw_only=True, eq=False)(cls)
        cls._schema = schema_of(fields_outline(Hint(cls), PatternReader(), cls._options))
        register_as_tree(cls, cls._schema._outline.keys)
        initialise: Callable[..., None] = cls.__init__
        depth: int = len(cls.__mro__)

        def __init__(self: SchemaModel, /, *args: object, **fields: object) -> None:
            initialise(self, *args, **fields)
            # The `__init__` of a subclass may set further fields, so the validation is left to it.
            if len(type(self).__mro__) == depth:
                coerced = self._schema.validate(self)
                if coerced is not self:
                    for field in dataclasses.fields(cast(Any, self)):
                        if hasattr(coerced, field.name):
                            object.__setattr__(self, field.name, getattr(coerced, field.name))

        setattr(cls, "__init__", functools.wraps(initialise)(__init__))  # noqa: B010 (checkers forbid `=`)

    @classmethod
    def validate(cls, batch: Batch, *, lazy: bool = False, dims: Dims | None = None) -> Batch:
        """`Schema.validate`, for an instance or any other container with these keys."""
        return cls._schema.validate(batch, lazy=lazy, dims=dims)

    @classmethod
    def to_schema(cls) -> Schema:
        """The `Schema` that the annotations and the class keywords describe."""
        return cls._schema

    @classmethod
    def example(cls: type[Model], seed: SizeLike = 0, /, **sizes: SizeLike | Sequence[SizeLike]) -> Model:
        """An instance with random tensors; see `Schema.example`."""
        instance: Model = instance_of(Hint(cls), PatternReader(), cls._schema.example(seed, **sizes))
        return instance


register_for_collation(SchemaModel)
