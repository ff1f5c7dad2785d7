"""Specs inside containers, as annotations put them: `list[Spec]`, a dataclass's fields and so on.

A pattern is plain data, since a node holds one when a single Proxy stands for the whole container:
a Spec's text, or a tuple that starts with one of the tags below.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from torch.fx import Proxy

from tensorlike._arrays import describe
from tensorlike._aten import keep_in_graph
from tensorlike._errors import GuardError, SpecError
from tensorlike._level import OFF, current_level
from tensorlike._match import Scope, match_value, value_text, with_sizes
from tensorlike._origin import Origin, failure
from tensorlike._spec import statement

Pattern: TypeAlias = "str | tuple[Any, ...]"

OPTIONAL = "optional"  # (tag, pattern)
EACH = "each"  # (tag, pattern), for a list or a tuple of any length
ITEMS = "items"  # (tag, pattern or None, ...), for a tuple of fixed length
VALUES = "values"  # (tag, pattern), for a mapping
KEYS = "keys"  # (tag, (key, pattern), ...), for a TypedDict
FIELDS = "fields"  # (tag, (attribute, pattern), ...)
OWN_NAMES = "own names"  # (tag, pattern, braced name, ...): names bind afresh, and braces read the value
ALL = "all"  # (tag, pattern, ...)
EITHER = "either"  # (tag, pattern, ...)
NO_ARRAY = "no array"  # (tag,), for the members of a union that are not tensors


class Leaf(NamedTuple):
    value: Any
    pattern: Pattern
    origin: Origin


class Group(NamedTuple):
    """Leaves that share their names."""

    leaves: list[Leaf]
    sizes: dict[str, Any]


def subpatterns(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, str):
        return []
    parts = pattern[1:2] if pattern[0] == OWN_NAMES else pattern[1:]
    return [part[1] if pattern[0] in (FIELDS, KEYS) else part for part in parts if part is not None]


def flatten(value: Any, pattern: Pattern, origin: Origin) -> list[Group]:
    """Opens containers as far as they are real. The first group is the one that shares the caller's names."""
    groups = [Group([], {})]
    _flatten(Leaf(value, pattern, origin), groups[0], groups)
    return groups


def _flatten(leaf: Leaf, group: Group, groups: list[Group]) -> None:
    value, pattern, origin = leaf
    tag = "" if isinstance(pattern, str) else pattern[0]
    if tag in ("", EITHER, NO_ARRAY) or (isinstance(value, Proxy) and tag not in (FIELDS, OWN_NAMES, ALL)):
        group.leaves.append(leaf)
        return
    if tag == OWN_NAMES:
        group = Group([], {name: braced_value(name, value, {"self": value}) for name in pattern[2:]})
        groups.append(group)
    children = _children(value, tuple(pattern))
    if isinstance(children, str):
        if current_level() != OFF:
            raise failure(origin, f"expected {children}, got {_container_text(value)}")
        return
    for step, child, child_pattern in children:
        _flatten(Leaf(child, child_pattern, origin.named(origin.label + step)), group, groups)


def _children(value: Any, pattern: tuple[Any, ...]) -> list[tuple[str, Any, Pattern]] | str:
    """Each child with the step to it and its pattern, or else words for the container that was expected."""
    tag, parts = pattern[0], pattern[1:]
    if tag == ALL:
        return [("", value, part) for part in parts]
    if tag in (OPTIONAL, OWN_NAMES):
        return [] if value is None and tag == OPTIONAL else [("", value, parts[0])]
    if tag == FIELDS:
        missing = [name for name, _ in parts if not hasattr(value, name)]
        return (
            f"a field {missing[0]!r}"
            if missing
            else [("." + name, getattr(value, name), part) for name, part in parts]
        )
    if tag in (VALUES, KEYS):
        if not isinstance(value, Mapping):
            return "a mapping"
        keyed = parts if tag == KEYS else [(key, parts[0]) for key in value]
        return [(f"[{key!r}]", value.get(key), part) for key, part in keyed]
    if not isinstance(value, (list, tuple)) or (tag == ITEMS and len(value) != len(parts)):
        return f"a tuple of {len(parts)}" if tag == ITEMS else "a list or tuple"
    patterns = parts if tag == ITEMS else parts * len(value)
    return [(f"[{index}]", value[index], part) for index, part in enumerate(patterns) if part is not None]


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
    if isinstance(pattern, str):
        spec = statement(pattern)
        return keep_in_graph(value, spec, match_value(value, spec, scope, origin, assumed), origin, assumed)
    if pattern[0] == EITHER:
        return _match_either(value, pattern[1:], scope, origin)
    if pattern[0] == NO_ARRAY:
        if describe(value) is not None:
            raise failure(origin, f"expected no tensor, got {value_text(value)}")
        return scope
    scopes: list[Scope] = []
    for group in flatten(value, pattern, origin):
        group_scope = with_sizes(None, group.sizes) if scopes else scope
        for leaf in group.leaves:
            group_scope = match_pattern(leaf.value, leaf.pattern, group_scope, leaf.origin, assumed)
        scopes.append(group_scope)
    return scopes[0]


def _match_either(value: Any, patterns: tuple[Pattern, ...], scope: Scope, origin: Origin) -> Scope:
    problems = []
    for pattern in patterns:
        try:
            # Assumed, so that the same member binds the names at every level.
            return match_pattern(value, pattern, scope, Origin(), assumed=current_level() == OFF)
        except GuardError as error:
            problems.append(error.args[0])
    if current_level() == OFF:
        return scope
    raise failure(origin, "fits no member of its union:\n  " + "\n  ".join(problems))
