"""Holds a real value against a pattern, by giving each of its leaves to the matcher."""

from torch.fx import Proxy

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.level import OFF, current_level
from tensorlike._base.origin import Origin
from tensorlike._match.aten import keep_in_graph
from tensorlike._match.matcher import Scope, match_value, with_sizes
from tensorlike._match.patterns import Pattern, claimants, flatten, subpatterns
from tensorlike._spec.spec import parsed_spec


def match_pattern(
    value: object, pattern: Pattern, scope: Scope, origin: Origin, assumed: bool = False
) -> Scope:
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
            if isinstance(leaf.pattern, str) or isinstance(leaf.value, Proxy):
                names = match_pattern(leaf.value, leaf.pattern, names, leaf.origin, assumed)
            else:
                names = _match_either(leaf.value, tuple(leaf.pattern), names, leaf.origin)
        scopes.append(names)
    return scopes[0]


def _match_either(value: object, union: tuple[Pattern | None, ...], scope: Scope, origin: Origin) -> Scope:
    problems = []
    for pattern in claimants(value, union) or subpatterns(union):
        try:
            # Assumed, so that the same member binds the names at every level.
            return match_pattern(value, pattern, scope, Origin(), assumed=current_level() == OFF)
        except GuardError as error:
            problems.append(error.args[0])
    if current_level() == OFF:
        return scope
    raise origin.failure("fits no member of its union:\n  " + "\n  ".join(problems))
