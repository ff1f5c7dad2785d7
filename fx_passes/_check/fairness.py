"""Which sizes a caller may fairly be expected to choose. Others would hide a bug by a coincidence."""

from collections.abc import Mapping

from fx_passes._check.inputs import names
from fx_passes._check.inputs.choices import Choices, Size
from fx_passes._check.targets import Target

_MOST_COORDINATES = 4


class Fairness:
    """Judges changes to the sizes of one call."""

    def __init__(self, target: Target, choices: Choices) -> None:
        self._target = target
        self._choices = choices
        self.given: list[Size] = [
            each for each in choices.sizes.values() if each.origin not in ("axis", "unnamed")
        ]

    def is_size(self, size: Size) -> bool:
        """False for an unnamed axis, and for an integer that may as well be an offset or a step."""
        is_named = bool(size.tensors) or size.name in self._target.size_names or names.is_size_like(size.name)
        return size.origin != "unnamed" and is_named

    def may_fix(self, size: Size, value: int) -> bool:
        """Whether code may work for just one value of a size without saying so."""
        choices, stated = self._choices, self._target.stated_sizes
        if size.origin == "constructor" and self.is_size(size):
            return value in stated
        if size.namesake is not None:
            return value % choices.sizes[size.namesake].value == 0
        if (image := size.image) is not None:  # or a map of its patches
            return max(value, image) % min(value, image) == 0
        if not size.is_free_axis or any(each.value == value for each in self.given):
            return True
        if names.family(size.name) == "batch" or any(
            value in choices.shapes.get(each, ()) for each in size.tensors if value in stated
        ):
            return False
        if any(
            each.value == value and choices.are_named_apart([size, each]) for each in choices.sizes.values()
        ):
            return True
        if choices.held:
            return value in choices.held or value not in [*stated, *self._target.literals]
        # Edges are one more than bins, but two axes of one tensor are hardly ever tied like that.
        apart = [
            each for each in choices.sizes.values() if each.value > 1 and not each.tensors & size.tensors
        ]
        others = [each.value for each in apart if each is not size]
        batches = [each.value for each in choices.sizes.values() if names.family(each.name) == "batch"]
        if names.is_width(size.name) and any(value == batch * each for batch in batches for each in others):
            return False  # a width never follows the batch size
        is_related = any(
            value % other == 0 or abs(value - other) == 1 or value - other in others for other in others
        )
        is_point = value <= _MOST_COORDINATES and names.is_width(size.name)  # as in three channels
        return value not in stated and (is_point or (is_related and value not in self._target.literals))

    def has_no_coincidence(self, changed: Mapping[str, int]) -> bool:
        sizes, after = self._choices.sizes, {**self._choices.values(), **changed}
        return all(
            self._may_equal(sizes[name], other, value)
            for name, value in changed.items()
            for other in sizes.values()
            if after[other.name] == value and other.value != sizes[name].value
        )

    def _may_equal(self, size: Size, other: Size, value: int) -> bool:
        if any(each.origin != "axis" and not self.is_size(each) for each in (size, other)):
            return not (size.name.startswith("len(") and names.family(other.name) == "batch")
        if size.is_free_axis and other.is_free_axis:
            if self._choices.are_named_apart([size, other]):
                return True
            if size.tensors & other.tensors:
                return {names.family(size.name), names.family(other.name)} == {"spatial"}
            return value in self._choices.held or any(
                each.value == value and not each.tensors for each in self.given
            )
        axis, given = (size, other) if size.origin == "axis" else (other, size)
        if axis.origin != "axis":
            return "argument" in (size.origin, other.origin)
        if axis.image is not None:
            return True
        if axis.tensors & given.tensors or axis.namesake is not None:
            return False
        # In `b n d`, a layer's width is `d` and not `n`.
        beside = [each for each in self._choices.sizes.values() if each.tensors & axis.tensors]
        is_misplaced = (
            names.is_width(given.name)
            and not names.is_width(axis.name)
            and any(names.is_width(each.name) for each in beside)
        )
        # Nor is it `n` in `n d_in -> n d_out`, where the layer's sizes have places of their own.
        named = self._target.size_names
        has_place = given.name in named or any(names.namesake(each, [given.name]) for each in named)
        is_tied = any(each.namesake or each in self.given for each in beside)
        has_place &= names.family(given.name) == "features" or "out" in given.name
        is_misplaced |= has_place and is_tied and not names.is_width(axis.name)
        return not is_misplaced and names.may_stand_for(axis.name, given.name)
