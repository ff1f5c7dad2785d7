"""The names that `_schemas` still imports."""

from typing_extensions import is_typeddict

from tensorlike._guards.annotations import resolver


def has_declared_fields(cls: object) -> bool:
    return resolver.has_declared_fields(cls) and not is_typeddict(cls)
