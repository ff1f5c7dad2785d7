"""What the name of a size or of an argument suggests. Names guide the search; a call gives the verdict."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

Family: TypeAlias = Literal["limit", "batch", "heads", "spatial", "sequence", "features"]

_FAMILIES: dict[Family, str] = {
    "limit": r"max_?\w+|\w+_max|n_ctx|block_size|context_(length|size)|n_positions|capacity",
    "batch": r"b|bs|bsz|(\w+_)?batch(_?size|_dim)?(\[\d\])?",
    "heads": r"(\w+_)?heads|n_?head|num_head|nh",
    "spatial": r"h|w|height|width|rows|cols|(img|image|grid)_\w+|resolution",
    "sequence": r"t|l|time|pos|horizon|(\w+_)?(seq|sequence|len|length|steps|timesteps|frames)(_\w+)?",
    "features": r"(\w+_)?(dim|features|channels|ch|hidden|embd|embed|classes|actions)(_\w+)?|d_\w+"
    r"|(\w+_)?(latents?|units|filters|planes|bottleneck|embedding|vocab)(_size)?|(in|out)(put)?_size",
}
_WIDTHS = r"[cde]|ch|xyz|rgb|coords|d_\w+|(\w+_)?(dim|features|channels|hidden|embd|embed)(_\w+)?"
_SIZE = r"dim|size|feature|channel|width|height|hidden|head|class|action|input|output|embe?d|^(n|d|num)_|len"
# Integers that are no sizes, with the values to try.
_USUAL: dict[str, tuple[int, ...]] = {
    r"(\w+_)?(strides?|dilation|groups)": (1, 2),
    r"(\w+_)?pad(ding)?": (1, 0, 2),
    r"kernel(_size)?": (3, 5, 2, 4),
    r"(\w+_)?(layers?|depth|blocks)": (2, 3),
    r"(\w+_)?(seed|index|idx|id)": (0, 1),
}
_AXIS_NUMBER = r"(start_|end_)?(dims?|axis|axes)\d?"
_COUNT, _WIDTH = r"(?:n|num)_?(\w+?)s?", r"d_(\w+)|dim_(\w+)|(\w+?)_(?:dim|size|features|channels)"


@functools.cache
def family(name: str) -> Family | None:
    for each, form in _FAMILIES.items():
        if re.fullmatch(form, name.lower()):
            return each
    return None


def is_width(name: str) -> bool:
    """Whether it plainly counts the features or the channels of one element."""
    return re.fullmatch(_WIDTHS, name.lower()) is not None


def is_image_size(name: str) -> bool:
    return re.fullmatch(r"(img|image)_size", name) is not None


def sides_among(axes: Sequence[str]) -> list[str]:
    """The height and the width, if both are there: an `h` alone may count heads."""
    sides = [axis for axis in axes if axis.lower() in ("h", "w", "height", "width")]
    return sides if len(sides) == 2 else []


def is_size_like(name: str) -> bool:
    return family(name) is not None or re.search(_SIZE, name.lower()) is not None


def usual_values(name: str, in_constructor: bool) -> tuple[int, ...]:
    """The values to try for an integer that is no size; none if it may be one."""
    if not in_constructor and re.fullmatch(_AXIS_NUMBER, name):
        return -1, 0, 1, 2, 8
    return next((values for form, values in _USUAL.items() if re.fullmatch(form, name)), ())


def may_stand_for(axis: str, argument: str) -> bool:
    """Whether an axis may have the size of a constructor's argument: `seq` is never `hidden_dim`."""
    ours, theirs = family(axis), family(argument)
    if "batch" in (ours, theirs):
        return ours == theirs
    if theirs == "heads":
        return ours == "heads" or axis.lower().startswith(("h", "n_h"))
    if theirs == "limit":
        return ours == "limit" or (ours is None and len(axis) > 1)
    return {ours, theirs} != {"features", "sequence"}


def namesake(axis: str, names: Iterable[str]) -> str | None:
    """The only one of `names` that plainly means the same: `obs_dim` for `obs`, `n_actions` for `actions`."""
    found = [name for name in names if _means_the_same(axis.lower(), name.lower())]
    return found[0] if len(found) == 1 else None


@functools.cache
def _means_the_same(axis: str, name: str) -> bool:
    if counted := re.fullmatch(_COUNT, name):
        return len(axis) > 2 and axis.removesuffix("s") == counted[1].removesuffix("s")
    stem, whole = _stem(axis), _stem(name)
    return (len(stem) > 2 and whole.startswith(stem) and "_" not in whole[len(stem) :]) or axis == name != "h"


def _stem(name: str) -> str:
    found = re.fullmatch(_WIDTH, name)
    return name if found is None else next(filter(None, found.groups()))
