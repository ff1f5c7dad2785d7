"""Has pydantic enforce Specs, wherever it validates: in models, dataclasses, adapters and calls."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from tensorlike._base.errors import SpecError
from tensorlike._base.level import set_level
from tensorlike._base.origin import Origin
from tensorlike._guards.annotations.hints import Hint
from tensorlike._guards.annotations.reader import PatternReader, braced_names
from tensorlike._guards.bindings import Bindings
from tensorlike._match.patterns import Pattern, braced_value
from tensorlike._spec.spec import Spec

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, ValidationInfo

_SCHEMAS = "pydantic_core.core_schema"  # loaded by the time that pydantic asks for a schema


def _core_schema(spec: Spec, source: object, handler: Any) -> object:
    reader = PatternReader()
    pattern = reader.pattern(Hint(Annotated, (reader.hint(source), Hint(spec))))
    assert pattern is not None
    # Pydantic has no public way to ask which class it is building.
    owner = handler._generate_schema.model_type_stack.get()
    schemas = sys.modules[_SCHEMAS]
    return schemas.with_info_after_validator_function(_Validator(pattern, owner), handler(source))


# The method that pydantic looks for. `Spec` cannot import the reader that it needs.
setattr(Spec, "__get_pydantic_core_schema__", _core_schema)  # noqa: B010 (checkers forbid `=`)


class _Validator:
    """Holds a value to its Spec, with the names that the fields before it have bound."""

    def __init__(self, pattern: Pattern, owner: type[object] | None) -> None:
        self._pattern = pattern
        self._braced: list[str] = braced_names(pattern)
        self._owner = owner

    @functools.cached_property
    def _fields(self) -> dict[str, "Pattern | None"]:
        if self._owner is None or issubclass(self._owner, tuple):  # pydantic shows no tuple's other fields
            return {}
        reader = PatternReader()
        return {field.name: reader.field_pattern(field) for field in reader.fields(Hint(self._owner))}

    def __call__(self, value: object, info: "ValidationInfo") -> object:
        names, data = list(self._fields), info.data or {}
        before = names[: names.index(info.field_name)] if info.field_name in names else []
        earlier = {name: part for name in before if name in data and (part := self._fields[name]) is not None}
        braced = [*self._braced, *(name for part in earlier.values() for name in braced_names(part))]
        fields = SimpleNamespace(**data)
        bindings = Bindings({})
        bindings.give({name: _size(name, fields, self._owner) for name in braced})
        if earlier:
            with set_level("off"):  # they have been checked, and are here for their names
                for name, part in earlier.items():
                    bindings.enforce(data[name], part, Origin(name))
        bindings.enforce(value, self._pattern, Origin(info.field_name or ""))
        return value


def _size(name: str, fields: SimpleNamespace, owner: type[object] | None) -> object:
    """The value of a `{...}`, from the fields so far or else from the class."""
    first = name.strip("{}").removeprefix("self.").partition(".")[0]
    source = fields if hasattr(fields, first) else owner
    if not hasattr(source, first) or first in vars(source).get("__pydantic_fields__", ()):
        raise SpecError(
            f"pydantic validates fields in order, so {name} needs a valid field {first!r} before it"
        )
    return braced_value(name, source, {"self": source})


def validate_after(cls: Any, check: Callable[[object], object]) -> None:
    """Has pydantic call `check` on each instance that it validates, of subclasses too."""
    own: classmethod[object, ..., object] | None = vars(cls).get("__get_pydantic_core_schema__")

    def core_schema(kind: type[object], source: object, handler: "GetCoreSchemaHandler") -> object:
        schema = handler(source) if own is None else own.__get__(None, kind)(source, handler)
        return sys.modules[_SCHEMAS].no_info_after_validator_function(check, schema)

    cls.__get_pydantic_core_schema__ = classmethod(core_schema)
    if hasattr(cls, "model_rebuild"):
        cls.model_rebuild(force=True, raise_errors=False)
    else:
        sys.modules["pydantic.dataclasses"].rebuild_dataclass(cls, force=True, raise_errors=False)
