"""Lets torch's `tree_map` and `default_collate` take a `SchemaModel` apart and put it together.

Neither validates what it makes, since adding or removing an axis is what they are for.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from tensorlike._base.errors import SpecError
from tensorlike._base.torch_private import register_collation, register_record

# The names of the fields that are children, and the other fields with their values. Export saves it as JSON.
_Context: TypeAlias = tuple[list[str], list[list[Any]]] | list[Any]


def _fields(record: Any) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _made(cls: type[object], fields: Iterable[Sequence[Any]]) -> object:
    record = object.__new__(cls)
    for name, value in fields:
        object.__setattr__(record, name, value)
    return record


def register_as_tree(cls: type[object], tensors: Collection[str]) -> None:
    """None is no leaf, and nor is a number or a text outside the fields that hold `tensors`."""

    def flatten(record: object) -> tuple[dict[str, object], _Context]:
        fields = _fields(record)
        children = {
            name: value
            for name, value in fields.items()
            if value is not None and (name in tensors or not isinstance(value, (str, int, float)))
        }
        return children, [list(children), [[name, fields[name]] for name in fields if name not in children]]

    def unflatten(children: Iterable[object], context: _Context) -> object:
        return _made(cls, [*zip(context[0], children, strict=True), *context[1]])

    register_record(cls, flatten, unflatten)


def register_for_collation(base: type[object]) -> None:
    def collated(records: Sequence[object], collate: Callable[[list[object]], object]) -> object:
        cls, rows = type(records[0]), [_fields(record) for record in records if isinstance(record, base)]
        if any(type(record) is not cls for record in records):
            raise SpecError(f"cannot collate a {cls.__name__} with samples of another class")
        columns = {name: [row.get(name) for row in rows] for name in rows[0]}
        for name, column in columns.items():
            if len({value is None for value in column}) > 1:
                raise SpecError(f"cannot collate {cls.__name__}.{name}, which is None in only some samples")
        return _made(
            cls, [(name, None if column[0] is None else collate(column)) for name, column in columns.items()]
        )

    register_collation(base, collated)
