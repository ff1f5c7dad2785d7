"""Specs inside containers, as annotations put them: `list[Spec]`, a dataclass's fields and so on.

A pattern is plain data, since a node holds one when a single Proxy stands for the whole container:
a Spec's text, or a tuple that starts with one of the tags below.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.level import OFF, current_level
from tensorlike._base.origin import Origin, failure
from tensorlike._base.recording import is_tracing
from tensorlike._base.torch_private import compile_time
from tensorlike._match.aten import keep_in_graph
from tensorlike._match.instances import holds_arrays, is_instance
from tensorlike._match.matcher import Scope, match_value, value_text, with_sizes
from tensorlike._spec.arrays import describe
from tensorlike._spec.spec import parsed_spec

Pattern: TypeAlias = "str | tuple[Any, ...]"
_Child: TypeAlias = tuple[str, Any, Pattern]  # the step to it, its value and its pattern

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
SPREAD = (
    "spread"  # (tag, ITEMS pattern, pattern or None, ITEMS pattern): first items, any more, and last items
)
ITERABLE = "iterable"  # (tag, pattern): each item sees the names so far, and binds further ones for itself
STREAM = "stream"  # (tag, yielded, sent, returned), each a pattern or None; only `@checked` can follow one
RECURSIVE = "recursive"  # (tag, pattern, name)
AGAIN = "again"  # (tag, name), for the RECURSIVE pattern of that name around it
UNRESOLVED = "unresolved"  # (tag, complaint): a Spec may hide in this annotation, so it admits no tensor

# How many of a pattern's parts are patterns, where not all are.
_SUBPATTERNS: dict[str, int] = {OWN_NAMES: 1, RECURSIVE: 1, INSTANCE: 0, AGAIN: 0, UNRESOLVED: 0}
_OPENED_ON_A_PROXY: tuple[str, ...] = (FIELDS, OWN_NAMES, ALL)


class Leaf(NamedTuple):
    value: Any
    pattern: Pattern
    origin: Origin


class Group(NamedTuple):
    """Leaves that share their names."""

    leaves: list[Leaf]
    sizes: dict[str, Any]
    parent: int | None = None  # the earlier group whose names it starts from


def subpatterns(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, str):
        return []
    parts = pattern[1:][: _SUBPATTERNS.get(pattern[0])]
    return [part[1] if pattern[0] in (FIELDS, KEYS) else part for part in parts if part is not None]


def with_subpatterns(pattern: tuple[Any, ...], change: Callable[[Any], Pattern]) -> Pattern:
    """`pattern` with `change` applied to each of its subpatterns."""
    tag, parts = pattern[0], pattern[1:]
    if tag in (FIELDS, KEYS):
        return (tag, *[(key, change(part)) for key, part in parts])
    count = _SUBPATTERNS.get(tag, len(parts))
    changed: list[Any] = [None if part is None else change(part) for part in parts[:count]]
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


def flatten(value: Any, pattern: Pattern, origin: Origin) -> list[Group]:
    """Opens containers as far as they are real. The first group is the one that shares the caller's names."""
    if isinstance(pattern, str):
        return [Group([Leaf(value, pattern, origin)], {})]
    groups = [Group([], {})]
    pending = [(Leaf(value, pattern, origin), 0)]
    visited: dict[tuple[int, Pattern], Any] = {}
    while pending:
        leaf, group = pending.pop()
        value, pattern, origin = leaf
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
                groups.append(
                    Group([], {name: braced_value(name, value, {"self": value}) for name in pattern[2:]})
                )
            elif pattern[0] == ITERABLE:
                groups.append(Group([], {}, group))
            place = len(groups) - 1 if pattern[0] in (OWN_NAMES, ITERABLE) else group
            found.append((Leaf(child, part, origin.named(origin.label + step)), place))
        pending += found[::-1]
    return groups


def _opened(value: Any, pattern: tuple[Any, ...], origin: Origin) -> list[_Child] | None:
    """None if the value has to meet the pattern as a whole."""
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
    children = _children(value, tuple(pattern))
    if isinstance(children, str) and current_level() != OFF:
        raise failure(origin, f"expected {children}, got {_container_text(value)}")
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


def _class_of(member: Pattern) -> "Pattern | None":
    """The INSTANCE pattern of a union's member that is a record."""
    return member[1] if member[0] == ALL and member[1][0] == INSTANCE else None


def _has_form(value: object, pattern: Pattern) -> bool:
    if isinstance(value, Proxy) or pattern[0] in (RECURSIVE, UNRESOLVED):
        return True
    if isinstance(pattern, str):
        return describe(value) is not None or (value is None and parsed_spec(pattern).optional)
    if pattern[0] == EITHER:
        return len(claimants(value, pattern)) > 0
    if pattern[0] in (ITERABLE, STREAM) and is_lazy(value, pattern[0]):
        return True
    # A record is known by its class, so that a field of the wrong kind is reported as such.
    children = _children(value, tuple(_class_of(pattern) or pattern))
    return not isinstance(children, str) and all([_has_form(child, part) for _, child, part in children])


def _children(value: Any, pattern: tuple[Any, ...]) -> list[_Child] | str:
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
    return pattern[1] if pattern[0] == IF_SET else pattern


def _items(value: Any, tag: str, parts: tuple[Any, ...]) -> list[_Child] | str:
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


def _container_text(value: object) -> str:
    return (
        f"a {type(value).__name__} of {len(value)}" if isinstance(value, (list, tuple)) else value_text(value)
    )


def braced_value(name: str, owner: object, variables: Mapping[str, Any]) -> Any:
    """The value of `{a.b}`, where `a` is among the `variables` or else an attribute of `owner`."""
    first, *path = name.strip("{}").split(".")
    value = variables.get(first, owner)
    for attribute in path if first in variables else [first, *path]:
        if not hasattr(value, attribute):
            raise SpecError(f"cannot read {name}: {type(value).__name__} has no attribute {attribute!r}")
        value = getattr(value, attribute)
    return value


def match_pattern(value: Any, pattern: Pattern, scope: Scope, origin: Origin, assumed: bool = False) -> Scope:
    """`match_value` for any pattern."""
    if isinstance(value, Proxy):
        raise SpecError(
            "cannot tell which member of a union a record of traced values is; "
            "give the members different classes, or pass the record by itself"
        )
    if isinstance(pattern, str):
        spec = parsed_spec(pattern)
        return keep_in_graph(value, spec, match_value(value, spec, scope, origin, assumed), origin, assumed)
    scopes: list[Scope] = []
    for group in flatten(value, pattern, origin):
        outer = scope if not scopes else None if group.parent is None else scopes[group.parent]
        names = with_sizes(outer, group.sizes)
        for leaf in group.leaves:
            if leaf.pattern[0] != EITHER or isinstance(leaf.value, Proxy):
                names = match_pattern(leaf.value, leaf.pattern, names, leaf.origin, assumed)
            else:
                names = _match_either(leaf.value, tuple(leaf.pattern), names, leaf.origin)
        scopes.append(names)
    return scopes[0]


def _match_either(value: Any, union: tuple[Any, ...], scope: Scope, origin: Origin) -> Scope:
    problems = []
    for pattern in claimants(value, union) or union[1:]:
        try:
            # Assumed, so that the same member binds the names at every level.
            return match_pattern(value, pattern, scope, Origin(), assumed=current_level() == OFF)
        except GuardError as error:
            problems.append(error.args[0])
    if current_level() == OFF:
        return scope
    raise failure(origin, "fits no member of its union:\n  " + "\n  ".join(problems))
