"""`Fact`: what a graph takes for granted about a place. The names of the tests are a stored format."""

import numbers
import operator
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fx_passes._live.places import MISSING, Place, is_plain
from fx_passes._torch_private.modules import CALL_HOOKS

IS, EQUALS, NUMBER, INSTANCE, CLASS, SAME = "is", "equals", "number", "instance", "class", "same"
KEYS, LENGTH, SHAPE, CONTENTS, HOOKS, GLOBAL_HOOKS = "keys", "length", "shape", "contents", "hooks", "global"
EQUIVALENT, AGREES, BROKEN = "equivalent", "agrees", "broken"
# These expect what is at another place.
BETWEEN_PLACES: tuple[str, ...] = (SAME, AGREES)
APART = "apart"  # and this, what is at several


class Fact(NamedTuple):
    """The value at `place` passes `test`, a key of `TESTS`, against `expected`."""

    place: Place
    test: str
    expected: object
    where: tuple[str, int, str] = ("", 0, "")  # the file, line and function that relied on it

    @property
    def other(self) -> Place:
        """What a test in `BETWEEN_PLACES` expects."""
        assert isinstance(self.expected, Place)
        return self.expected

    @property
    def others(self) -> tuple[Place, ...]:
        """What `APART` expects."""
        assert isinstance(self.expected, tuple)
        return self.expected

    @property
    def is_decision(self) -> bool:
        """Whether the model's code has read a value that people set, such as a flag."""
        return self.test in (IS, EQUALS) and is_plain(self.expected) and bool(self.where[0])

    def __str__(self) -> str:
        if self.test == BROKEN:
            return str(self.expected)
        if self.test == IS and isinstance(self.expected, (dict, list)):
            return f"{self.place.label} is the same object"
        return f"{self.place.label} {TESTS[self.test].says(self.expected)}"


class Test(NamedTuple):
    """How one kind of fact is checked and worded. Each kind expects a value of its own type."""

    passes: Callable[[Any, Any], bool]  # takes the value and what is expected
    surely: str  # Python for `{value}`, its `{own}` attributes and `{expected}`, which may wrongly say no
    says: Callable[[Any], str]
    measure: Callable[[Any], object] = lambda value: value  # the expectation that a value meets


def shown(value: object) -> str:
    """A short text for a value in a message."""
    if value is MISSING:
        return "not set"
    if isinstance(value, (type, str)) or hasattr(value, "__code__"):
        text = str(getattr(value, "__qualname__", repr(value)))
    elif isinstance(value, (Tensor, nn.Module)) or type(value).__repr__ is object.__repr__:
        text = f"a {type(value).__name__}"
    else:
        text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_number(value: object) -> bool:
    kind = type(value)
    return kind is float or kind is int or (kind is not bool and issubclass(kind, numbers.Real))


def _equals(value: object, expected: object) -> bool:
    if type(value) is not type(expected):
        return False
    return bool(value == expected or (value != value and expected != expected))


def _is_same(value: object, expected: object) -> bool:
    """Two tuples of the same objects count as one: dynamo keeps no identity for a function's defaults."""
    if type(value) is tuple and type(expected) is tuple and len(value) == len(expected):
        return all([one is other for one, other in zip(value, expected)])  # noqa: B905, C419  # for dynamo
    return value is expected


def _is_equivalent(value: object, expected: object) -> bool:
    """Whether they are equal and read alike. Equal dates may differ in time zone, and decimals in digits."""
    return value is expected or (_equals(value, expected) and repr(value) == repr(expected))


def _agrees(value: object, other: object) -> bool:
    """Whether an object and its copy still give the same results."""
    if type(value) is not type(other):
        return False
    if isinstance(value, nn.Module) and isinstance(other, nn.Module):
        ours, theirs = ([each.training, *each.parameters(), *each.buffers()] for each in (value, other))
        return len(ours) == len(theirs) and all(map(_agrees, ours, theirs))
    if isinstance(value, Tensor):  # the gradient would go to the other one
        return not (value.requires_grad and torch.is_grad_enabled()) and _has_contents(value, other)
    if hasattr(value, "tobytes"):
        return _has_contents(value, _contents_of(other))
    return not is_plain(value) or _equals(value, other)


def _contents_of(value: Any) -> object:
    """A copy of the data of a tensor, an array or another buffer."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if hasattr(value, "dtype"):
        return value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    return bytes(value)


def _has_contents(value: object, expected: object) -> bool:
    if isinstance(expected, Tensor):
        return isinstance(value, Tensor) and torch.equal(value, expected.to(value))
    return bool(_contents_of(value) == expected)


def hooks_of(module: object) -> tuple[int, ...]:
    return tuple([key for table in CALL_HOOKS for key in getattr(module, table, ())])


def users_hooks(table: Mapping[int, object]) -> tuple[int, ...]:
    """The global hooks in a table, less torch's own, which only watch."""
    return tuple([key for key in table if not str(table[key].__module__).startswith("torch.")])


def _measured(measure: Callable[[Any], object], surely: str, says: Callable[[Any], str]) -> Test:
    """A test that passes while `measure` gives what it gave at first."""
    return Test(lambda value, expected: measure(value) == expected, surely, says, measure)


def _keys_of(value: Mapping[object, object]) -> tuple[object, ...] | None:
    return tuple(value) if hasattr(value, "keys") else None


def _length_of(value: Sized) -> int | None:
    return len(value) if hasattr(value, "__len__") else None


def _shape_of(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _is(expected: object) -> str:
    return f"is {shown(expected)}"


_IDENTICAL = "{value} is {expected}"
_NO_HOOKS: str = " or ".join(f"{{own}}[{table!r}]" for table in CALL_HOOKS)

TESTS: dict[str, Test] = {
    IS: Test(_is_same, _IDENTICAL, _is),
    EQUALS: Test(_equals, _IDENTICAL, _is),
    NUMBER: Test(
        lambda value, _: is_number(value), "type({value}) is float", lambda _: "is a number", lambda _: None
    ),
    INSTANCE: Test(isinstance, "isinstance({value}, {expected})", lambda kind: f"is a {shown(kind)}"),
    CLASS: _measured(type, "type({value}) is {expected}", lambda kind: f"is of class {shown(kind)}"),
    SAME: Test(operator.is_, _IDENTICAL, lambda other: f"and {other.label} are one object"),
    EQUIVALENT: Test(_is_equivalent, _IDENTICAL, _is),
    AGREES: Test(
        _agrees, "False", lambda _: "is as in the model that this one was copied from, which its code reads"
    ),
    BROKEN: Test(lambda *_: False, "False", str),  # for good: it expects the words of the problem
    APART: Test(
        lambda value, others: all(value is not other for other in others),
        "False",
        lambda others: f"is another object than {' and '.join(other.label for other in others)}",
    ),
    KEYS: _measured(_keys_of, "tuple({value}) == {expected}", lambda keys: f"has the keys {shown([*keys])}"),
    LENGTH: _measured(_length_of, "len({value}) == {expected}", lambda length: f"has length {length}"),
    SHAPE: _measured(_shape_of, "{value}.shape == {expected}", lambda shape: f"has the shape {[*shape]}"),
    CONTENTS: Test(_has_contents, "False", lambda _: "holds the same values", _contents_of),
    HOOKS: _measured(hooks_of, f"not ({_NO_HOOKS} or {{expected}})", lambda _: "gains and loses no hook"),
    GLOBAL_HOOKS: _measured(users_hooks, "not {value}", lambda _: "are none"),
}


def fact_about(place: Place, test: str, value: object) -> Fact:
    """The fact that `value`, which is at `place`, meets as it is now."""
    return Fact(place, test, TESTS[test].measure(value))
