"""The pattern that says what a Spec, a shape, a dict of those or a Schema says of shapes and dtypes."""

from collections.abc import Mapping
from typing import cast

from tensorlike._base.limits import require_within
from tensorlike._match.patterns import ALL, ITEMS, ParsedPattern, Pattern
from tensorlike._schemas.outline import Keys, Outline, as_spec, tensor_entries
from tensorlike._schemas.schema import Schema
from tensorlike._spec.spec import ShapeLike, Spec


def as_pattern(given: object) -> Pattern:
    """For an analysis, which is told what inputs are like. Of a Schema it takes the keys and the Specs."""
    if isinstance(given, Schema):
        entries = tensor_entries(given._outline)
        leaves = {each.path: (ALL, each.spec, *(shape for _, shape in each.leading)) for each in entries}
        return _nested(given._outline, (), leaves)
    if isinstance(given, Mapping):
        require_within(
            given, lambda part: part.values() if isinstance(part, Mapping) else (), "a dict of Specs"
        )
        return ParsedPattern.for_keys({key: as_pattern(part) for key, part in given.items()})
    return str(as_spec(cast("Spec | ShapeLike", given)))  # which rejects anything else


def _nested(outline: Outline, at: Keys, leaves: Mapping[Keys, Pattern]) -> Pattern:
    if outline.spec is not None:
        return leaves[at]
    parts = {key: _nested(child, (*at, key), leaves) for key, child in outline.keys.items()}
    return (ITEMS, *parts.values()) if outline.space == "Tuple" else ParsedPattern.for_keys(parts)
