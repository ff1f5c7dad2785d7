"""Specs inside containers, as annotations put them: `list[Spec]`, a dataclass's fields and so on.

A pattern is plain data, since a node holds one when a single Proxy stands for the whole container:
a Spec's text, or a tuple that starts with one of the tags below.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, Union, get_args

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, current_level
from tensorlike._base.limits import MEASURED_FROM, plain_parts, require_within
from tensorlike._base.origin import Origin
from tensorlike._base.recording import is_tracing
from tensorlike._base.torch_private import compile_time
from tensorlike._match.instances import holds_arrays, is_instance
from tensorlike._match.matcher import value_text
from tensorlike._spec.arrays import describe
from tensorlike._spec.spec import ParsedSpec, parsed_spec

Pattern: TypeAlias = Union[str, "tuple[Pattern | None, ...]"]
_Part: TypeAlias = tuple[str, object, Pattern]  # a part of a value: the step to it, itself, and its pattern
Form: TypeAlias = Literal[
    "spec",
    "all",
    "optional",
    "either",
    "own names",
    "fields",
    "keys",
    "items",
    "instance",
    "unresolved",
    "open",
]

OPTIONAL = "optional"  # (tag, pattern)
EACH = "each"  # (tag, pattern), for a list, a set, a tuple of any length and the like
ITEMS = "items"  # (tag, pattern or None, ...), for a tuple of fixed length
VALUES = "values"  # (tag, pattern), for a mapping
KEYS = "keys"  # (tag, (key, pattern), ...), for a TypedDict
FIELDS = "fields"  # (tag, (attribute, pattern), ...)
IF_SET = "if set"  # (tag, pattern), for a key or an attribute that may be absent
OWN_NAMES = "own names"  # (tag, pattern, braced name, ...): names bind afresh, and braces read the value
ALL = "all"  # (tag, pattern, ...)
EITHER = "either"  # (tag, pattern, ...)
NO_ARRAY = "no array"  # (tag,), for a union's member that admits whatever the others do not claim
INSTANCE = "instance"  # (tag, class name), for a union's member
SPREAD = "spread"  # (tag, ITEMS pattern, pattern or None, ITEMS pattern): first items, any more, last items
ITERABLE = "iterable"  # (tag, pattern): each item sees the names so far, and binds further ones for itself
STREAM = "stream"  # (tag, yielded, sent, returned), each a pattern or None; only `@checked` can follow one
RECURSIVE = "recursive"  # (tag, pattern, name)
AGAIN = "again"  # (tag, name), for the RECURSIVE pattern of that name around it
UNRESOLVED = "unresolved"  # (tag, complaint): a Spec may hide in this annotation, so it admits no tensor

# How many of a pattern's parts are patterns, where not all are.
_SUBPATTERNS: dict[object, int] = {OWN_NAMES: 1, RECURSIVE: 1, INSTANCE: 0, AGAIN: 0, UNRESOLVED: 0}
_FORMS: dict[object, Form] = {**{tag: tag for tag in get_args(Form)}, IF_SET: "optional"}
_OPENED_ON_A_PROXY: tuple[str, ...] = (FIELDS, OWN_NAMES, ALL)


class Leaf(NamedTuple):
    """A value that is not opened: it has a Spec, is a Proxy, or may fit several members of a union."""

    value: object
    pattern: Pattern
    origin: Origin


class Group(NamedTuple):
    """Leaves that share their names."""

    leaves: list[Leaf]
    sizes: dict[str, object]
    parent: int | None = None  # the earlier group whose names it starts from


class Child(NamedTuple):
    key: str | int | None  # the attribute, key or index under which its value is found
    step: str  # the same, as it is added to a label
    pattern: Pattern


class ParsedPattern:
    """A pattern as the passes read it. Its form is "open" if it does not say how many values there are."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.spec: ParsedSpec | None = parsed_spec(pattern) if isinstance(pattern, str) else None
        self.form: Form = "spec" if isinstance(pattern, str) else _FORMS.get(pattern[0], "open")
        self.length: int = len(pattern) - 1 if self.form == "items" else 0
        # The braced names of "own names", or the complaint of "unresolved".
        words = {"own names": pattern[2:], "unresolved": pattern[1:]}.get(self.form, ())
        self.words: tuple[str, ...] = tuple(map(str, words))

    @staticmethod
    def for_keys(patterns: Mapping[str, Pattern]) -> Pattern:
        return KEYS, *patterns.items()

    def children(self) -> list[Child]:
        if self.form not in ("fields", "keys", "items"):
            return [Child(None, "", part) for part in subpatterns(self.pattern)]
        parts: Any = self.pattern[1:]
        return [
            Child(key, f".{key}" if self.form == "fields" else f"[{key!r}]", part)
            for key, part in (enumerate(parts) if self.form == "items" else parts)
            if part is not None
        ]

    def braced_sizes(self, value: object) -> dict[str, object]:
        return _braced_sizes(self.words, value)

    def specs(self) -> list[ParsedSpec]:
        inner = [spec for part in subpatterns(self.pattern) for spec in ParsedPattern(part).specs()]
        return inner if self.spec is None else [self.spec]

    def names(self) -> set[str]:
        """The size names that it shares with its surroundings."""
        if self.spec is not None:
            return set(self.spec.names())
        parts = [] if self.form == "own names" else subpatterns(self.pattern)
        return {name for part in parts for name in ParsedPattern(part).names()}

    def map_specs(self, change: Callable[[str], str]) -> Pattern:
        """Changes each Spec's text. A union stays whole, since any part may decide which member binds."""
        if isinstance(self.pattern, str):
            return change(self.pattern)
        if self.form == "either":
            return self.pattern
        return with_subpatterns(tuple(self.pattern), lambda part: ParsedPattern(part).map_specs(change))


def subpatterns(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, str):
        return []
    parts: Any = pattern[1:][: _SUBPATTERNS.get(pattern[0])]
    return [part[1] if pattern[0] in (FIELDS, KEYS) else part for part in parts if part is not None]


def with_subpatterns(pattern: tuple[Any, ...], change: Callable[[Pattern], Pattern]) -> Pattern:
    """`pattern` with `change` applied to each of its subpatterns."""
    tag, parts = pattern[0], pattern[1:]
    if tag in (FIELDS, KEYS):
        return (tag, *[(key, change(part)) for key, part in parts])
    count = _SUBPATTERNS.get(tag, len(parts))
    changed = [None if part is None else change(part) for part in parts[:count]]
    return (tag, *changed + list(parts[count:]))


@compile_time(cache=256)
def unrolled(recursive: tuple[Any, ...]) -> Pattern:
    """One level of a RECURSIVE pattern."""

    def filled(part: Pattern) -> Pattern:
        if isinstance(part, str):
            return part
        if part[0] == RECURSIVE and part[2] == recursive[2]:
            return tuple(part)
        return recursive if part == (AGAIN, recursive[2]) else with_subpatterns(part, filled)

    return filled(recursive[1])


def has_specs(pattern: Pattern) -> bool:
    return isinstance(pattern, str) or any([has_specs(part) for part in subpatterns(pattern)])


def flatten(value: object, pattern: Pattern, origin: Origin) -> list[Group]:
    """Opens containers as far as they are real. The first group is the one that shares the caller's names."""
    if isinstance(pattern, str):
        return [Group([Leaf(value, pattern, origin)], {})]
    groups = [Group([], {})]
    pending = [(Leaf(value, pattern, origin), 0)]
    visited: dict[tuple[int, Pattern], object] = {}
    root, name, unmeasured = value, origin.label, MEASURED_FROM
    while pending:
        leaf, group = pending.pop()
        value, pattern, origin = leaf
        if unmeasured > 0 and type(value) in (list, tuple, dict):
            unmeasured -= len(plain_parts(value))
            if unmeasured <= 0:
                require_within(root, plain_parts, name, may_cycle=True)
        children = None if isinstance(pattern, str) else _opened(value, pattern, origin)
        if children is None:
            groups[group].leaves.append(leaf)
            continue
        # A value may lead back to itself. Dynamo cannot tell, so it is asked only far down.
        if pattern[0] == RECURSIVE and (not is_dynamo_compiling() or len(origin.label) > 200):
            children = [] if (id(value), pattern) in visited and describe(value) is None else children
            visited[id(value), pattern] = value
        found = []
        for step, child, part in children:
            if pattern[0] == OWN_NAMES:
                groups.append(Group([], _braced_sizes(pattern[2:], value)))
            elif pattern[0] == ITERABLE:
                groups.append(Group([], {}, group))
            place = len(groups) - 1 if pattern[0] in (OWN_NAMES, ITERABLE) else group
            found.append((Leaf(child, part, origin.named(origin.label + step)), place))
        pending += found[::-1]
    return groups


def _opened(value: object, pattern: tuple[Any, ...], origin: Origin) -> list[_Part] | None:
    """The parts of a value, each with its pattern; None if it has to meet the pattern as a whole."""
    tag = pattern[0]
    if isinstance(value, Proxy) and tag not in _OPENED_ON_A_PROXY:
        return None
    if tag == EITHER:
        # A graph may get a number for the example's tensor, or the reverse, so it keeps the whole union.
        if is_tracing() and (describe(value) is not None or is_instance(value, "builtins:complex")):
            return None
        members = claimants(value, pattern)
        is_decided = len(members) == 1 or (len(members) > 1 and not has_specs((ALL, *members)))
        return [("", value, members[0])] if is_decided else None
    if current_level() != OFF:
        if tag == UNRESOLVED and holds_arrays(value):
            raise SpecError(f"{origin.label}: {pattern[1]}")
        if tag in (ITERABLE, STREAM) and is_lazy(value, tag):
            raise SpecError(
                f"{origin.label}: cannot check the items of a {type(value).__name__} without using them up; "
                "that needs it to be an argument or a result by itself, outside a graph, "
                "that only one member of a union can describe. Give a list instead"
            )
    children = _children(value, pattern)
    if isinstance(children, str) and current_level() != OFF:
        got = f"a {type(value).__name__} of {len(value)}" if isinstance(value, (list, tuple)) else None
        raise origin.failure(f"expected {children}, got {got or value_text(value)}")
    return [] if isinstance(children, str) else children


def is_lazy(value: object, tag: str) -> bool:
    """Whether the items for an ITERABLE or a STREAM exist only as they are asked for."""
    if isinstance(value, (Proxy, str, bytes)) or _is_collection(value) or describe(value) is not None:
        return False
    return hasattr(value, "__iter__") or (tag == STREAM and hasattr(value, "__aiter__"))


def _is_collection(value: object) -> bool:
    if isinstance(value, (list, tuple, nn.ParameterList)):
        return True
    return describe(value) is None and isinstance(value, Collection) and not isinstance(value, (str, bytes))


def claimants(value: object, union: tuple[Any, ...]) -> list[Pattern]:
    """The members whose containers and classes `value` has, whatever its tensors are like."""
    members = [part for part in union[1:] if part[0] != NO_ARRAY and _has_form(value, part)]
    if members and _class_of(members[0]) is not None:  # subclasses come first, and their bases have no say
        return [part for part in members if _class_of(part) == _class_of(members[0])]
    return members or [part for part in union[1:] if part[0] == NO_ARRAY and _has_form(value, part)]


def _class_of(member: Sequence[Any]) -> Pattern | None:
    """The INSTANCE pattern of a union's member that is a record."""
    return member[1] if member[0] == ALL and member[1][0] == INSTANCE else None


def _has_form(value: object, pattern: Pattern) -> bool:
    if isinstance(value, Proxy) or pattern[0] in (RECURSIVE, UNRESOLVED):
        return True
    if isinstance(pattern, str):
        return describe(value) is not None or (value is None and parsed_spec(pattern).optional)
    if pattern[0] == EITHER:
        return len(claimants(value, tuple(pattern))) > 0
    if pattern[0] in (ITERABLE, STREAM) and is_lazy(value, str(pattern[0])):
        return True
    # A record is known by its class, so that a field of the wrong kind is reported as such.
    children = _children(value, tuple(_class_of(pattern) or pattern))
    return not isinstance(children, str) and all([_has_form(child, part) for _, child, part in children])


def _children(value: object, pattern: tuple[Any, ...]) -> list[_Part] | str:
    """Each child with the step to it and its pattern, or else words for what was expected."""
    tag, parts = pattern[0], pattern[1:]
    if tag == ALL:
        return [("", value, part) for part in parts]
    if tag in (OPTIONAL, OWN_NAMES):
        return [] if value is None and tag == OPTIONAL else [("", value, parts[0])]
    if tag == RECURSIVE:
        return [("", value, unrolled(pattern))]
    if tag == INSTANCE:
        return [] if is_instance(value, parts[0]) else parts[0].rpartition(":")[2].rpartition(".")[2]
    if tag in (NO_ARRAY, UNRESOLVED):
        return [] if tag == UNRESOLVED or describe(value) is None else "no tensor"
    if tag == FIELDS:
        present = [(name, part) for name, part in parts if part[0] != IF_SET or hasattr(value, name)]
        missing = [name for name, _ in present if not hasattr(value, name)]
        if missing:
            return f"a field {missing[0]!r}"
        return [("." + name, getattr(value, name), _once_set(part)) for name, part in present]
    if tag in (VALUES, KEYS):
        if not isinstance(value, (Mapping, nn.ParameterDict)):
            return "a mapping"
        keyed = parts if tag == KEYS else [(key, parts[0]) for key in value.keys()]  # noqa: SIM118 (a TensorDict)
        return [
            (f"[{key!r}]", value.get(key, None), _once_set(part))
            for key, part in keyed
            if part[0] != IF_SET or key in value
        ]
    return "an iterator" if tag == STREAM else _items(value, tag, parts)


def _once_set(pattern: Pattern) -> Pattern:
    return (pattern[1] or pattern) if pattern[0] == IF_SET else pattern


def _items(value: Any, tag: str, parts: tuple[Any, ...]) -> list[_Part] | str:
    if tag == ITERABLE:
        found = describe(value)
        if not (_is_collection(value) if found is None else len(found.shape or ()) > 0):
            return "an iterable"
    elif tag == EACH:
        if not _is_collection(value) or isinstance(value, Mapping):
            return "a list or tuple"
    else:
        fixed = len(parts) if tag == ITEMS else len(parts[0]) + len(parts[2]) - 2
        spare = len(value) - fixed if isinstance(value, (list, tuple)) else -1
        if spare < 0 or (spare > 0 and tag == ITEMS):
            return f"a tuple of {fixed}" if tag == ITEMS else f"a tuple of at least {fixed}"
        if tag == SPREAD:
            head, middle, tail = parts[0][1:], parts[1], parts[2][1:]
            parts = head + (middle,) * spare + tail
    patterns = parts * len(value) if tag in (EACH, ITERABLE) else parts
    pairs = enumerate(zip(list(value), patterns, strict=True))
    return [(f"[{index}]", item, part) for index, (item, part) in pairs if part is not None]


def braced_value(name: str, owner: object, variables: Mapping[str, object]) -> object:
    """The value of `{a.b}`, where `a` is among the `variables` or else an attribute of `owner`."""
    first, *path = name.strip("{}").split(".")
    value = variables.get(first, owner)
    for attribute in path if first in variables else [first, *path]:
        if not hasattr(value, attribute):
            raise SpecError(f"cannot read {name}: {type(value).__name__} has no attribute {attribute!r}")
        value = getattr(value, attribute)
    return value


def _braced_sizes(names: Iterable[object], value: object) -> dict[str, object]:
    return {str(name): braced_value(str(name), value, {"self": value}) for name in names}
