"""Which operations broadcast their operands, and when that is likely a mistake."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorlike._base.torch_private import compile_time

_Size = TypeVar("_Size")

INDEXING = "indexing"
# As functions, methods, operators or layers. In place they cannot expand their target, and do not count.
_OPERATIONS = """
    add sub subtract rsub mul multiply div divide truediv true_divide floordiv floor_divide mod remainder fmod
    pow float_power addcmul addcdiv lerp atan2 arctan2 hypot copysign nextafter ldexp heaviside gcd lcm
    logaddexp logaddexp2 xlogy special_xlogy special_xlog1py igamma igammac complex polar normal binomial
    special_gammainc special_gammaincc special_zeta
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose allclose
    and or xor lshift rshift logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    max min maximum minimum fmax fmin clamp clip clamp_min clamp_max where masked_fill masked_select
    broadcast_tensors dist cosine_similarity pairwise_distance linalg_vecdot
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss gaussian_nll_loss
    hinge_embedding_loss soft_margin_loss multilabel_soft_margin_loss margin_ranking_loss
"""
_BY_LETTERS: dict[str, str] = {
    **{name.replace("_", ""): name for name in _OPERATIONS.split()},
    **dict.fromkeys(("getitem", "setitem", "indexput"), INDEXING),
    "kldivloss": "kl_div",
}


@compile_time(cache=1024)
def broadcasting_operation(name: str) -> str | None:
    """The plain name of a function, method or layer that broadcasts its tensors; None for any other."""
    name = name.partition(".")[0]  # as in `sub.Tensor`
    letters = name.lower().replace("_", "")
    if name.startswith("__r") and letters[1:] in _BY_LETTERS:  # reflected
        letters = letters[1:]
    if "polynomial" in letters:
        return name
    is_in_place = name.endswith("_") and not name.endswith("__") and letters not in ("and", "or", "indexput")
    return None if is_in_place else _BY_LETTERS.get(letters)


def expanded_pair(
    shapes: Sequence[Sequence[_Size]], equals: Callable[[_Size, int], bool]
) -> tuple[int, int] | None:
    """The positions of two shapes of different ranks that each expand the other, as `[B]` and `[B, 1]` do.

    It is None also if the result is empty, or has the shape of a third operand. `equals` compares a size with
    0 or 1. The shapes are taken to broadcast.
    """
    if any([equals(size, 0) for shape in shapes for size in shape]):
        return None
    # The axes, counted from the end, along which each operand has more than one element.
    spans = [{axis for axis in range(-len(shape), 0) if not equals(shape[axis], 1)} for shape in shapes]
    whole = {axis for span in spans for axis in span}
    if any([len(span) == len(whole) for span in spans]):
        return None
    for second in range(len(shapes)):
        for first in range(second):
            a, b = spans[first], spans[second]
            if len(shapes[first]) != len(shapes[second]) and len(a | b) > max(len(a), len(b)):
                return first, second
    return None
