"""Finds `[B]` against `[B, 1]`, and follows their square to tell a slip from an outer product."""

import contextlib
import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, MutableMapping, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fx_passes._check.findings import Effect
from tensorlike._internal import INDEXING, Site, broadcasting_operation, expanded_pair

_ADDS_AN_AXIS = ("__getitem__", "unsqueeze", "view", "reshape")
# Nobody does these to a square that they took for a vector.
_ON_MATRICES: re.Pattern[str] = re.compile(
    r"m?T|t|transpose|swapaxes|permute|tri[ul]_?|diag(onal)?|fill_diagonal_|trace|(__)?matmul(__)?|b?mm"
    r"|einsum|(log_)?softmax|logsumexp|cross_entropy|\w+_attention\w*"
)
_OF_A_MEAN_SQUARE: re.Pattern[str] = re.compile(
    r"r?(add|sub|mul|(true)?div|pow)|neg|square|mean|sum|float|double|to|type|detach|clone"
)


@dataclasses.dataclass
class Square:
    """The result of an operation that took one size from each operand, and so has it twice."""

    site: Site
    shapes: tuple[Sequence[int], Sequence[int]]
    size: int
    added: bool  # whether the code gave an operand its axis of 1
    added_here: bool  # by `[:, None]` on this very line
    is_indexed: bool = False  # made by `q[:, action]`
    is_matrix: bool = False  # an annotation or an operation treats it as one
    is_read_by_rows: bool = False
    is_pairwise: bool = False  # something is done to each pair that would be pointless on a sum or a product
    meets_vector: bool = False  # it is combined with a vector once more, or goes into a loss

    @property
    def effect(self) -> Effect | None:
        if self.is_matrix or (self.added and self.is_read_by_rows and not self.meets_vector):
            return None
        may_be_meant = self.added_here or (self.added and self.is_pairwise)
        return "warning" if may_be_meant and not self.meets_vector else "error"


class Broadcasts:
    """Sees every operation of one call."""

    def __init__(self) -> None:
        self.squares: dict[Site, Square] = {}
        # The site of each tensor's `[:, None]`, or None for other ways to add an axis.
        self._added: MutableMapping[Tensor, Site | None] = WeakIdKeyDictionary()
        self._made_of: MutableMapping[Tensor, tuple[Square, ...]] = WeakIdKeyDictionary()

    def see(
        self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], site: Callable[[], Site]
    ) -> None:
        for square in self._squares_in(operands) if self.squares else ():
            self._follow(square, name, operands, results)
        operation = broadcasting_operation(name)
        if operation is not None and len(operands) > 1:
            compared = (
                [each for each in operands[1:] if each.dtype != torch.bool]
                if operation == INDEXING
                else operands
            )
            self._look_for_square(operation, compared, results, site)
        if name == "__getitem__" and len(operands) == 2:
            self._look_for_every_row(operands[0], operands[1], results[0], site)
        for result in results if operands else ():
            if 1 not in result.shape:
                continue
            if (
                name in _ADDS_AN_AXIS
                and result.ndim > operands[0].ndim
                and result.numel() == operands[0].numel()
            ):
                self._added[result] = site() if name == "__getitem__" else None
            for operand in operands:
                is_elementwise = operation is not None or len(operands) == 1
                if is_elementwise and operand in self._added and operand.shape == result.shape:
                    self._added[result] = self._added[operand]

    def vouch_for(self, tensors: Iterable[Tensor], is_annotated: bool) -> None:
        """These tensors met an annotation that gives their shape, or else were returned without one."""
        for square in self._squares_in(tensors):
            square.is_matrix |= is_annotated
            square.is_read_by_rows = True

    def _squares_in(self, tensors: Iterable[Tensor]) -> list[Square]:
        return [square for tensor in tensors for square in self._made_of.get(tensor, ())]

    def _look_for_square(
        self, operation: str, operands: Sequence[Tensor], results: Sequence[Tensor], site: Callable[[], Site]
    ) -> None:
        pair = expanded_pair([each.shape for each in operands], operator.eq)
        if pair is None:
            return
        first, second = (operands[index] for index in pair)
        shared = sorted(_only_in(first, second) & _only_in(second, first))
        if not shared or _is_same_vector(first, second):
            return
        place, added = site(), [self._added[each] for each in (first, second) if each in self._added]
        square = Square(place, (first.shape, second.shape), shared[0], bool(added), place in added)
        square = self.squares.setdefault(place, square)
        square.meets_vector |= operation.endswith("_loss")
        self._descend(square, results)

    def _look_for_every_row(
        self, table: Tensor, index: Tensor, result: Tensor, site: Callable[[], Site]
    ) -> None:
        """`q[:, action]` takes each action from every row, where one from each row was likely meant."""
        if index.ndim != 1 or index.dtype == torch.bool or table.ndim != result.ndim:
            return
        size = len(index)
        if size > 1 and table.shape.count(size) == 1 and result.shape[:2] == (size, size) != table.shape[:2]:
            square = Square(site(), (table.shape, index.shape), size, True, True, is_indexed=True)
            self._descend(self.squares.setdefault(square.site, square), [result])

    def _follow(
        self, square: Square, name: str, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        others = [each for each in operands if each not in self._made_of]
        counts = [each.shape.count(square.size) for each in others if each not in self._added]
        square.is_matrix |= bool(_ON_MATRICES.fullmatch(name)) or any(count > 1 for count in counts)
        is_combined = 1 in counts and broadcasting_operation(name) not in (None, INDEXING)
        is_weighted = square.added and square.is_pairwise
        square.meets_vector |= name.endswith("_loss") or (is_combined and not is_weighted)
        square.is_pairwise |= _OF_A_MEAN_SQUARE.fullmatch(name.strip("_")) is None
        square.is_read_by_rows |= name == "__getitem__" or any(
            each.shape.count(square.size) == 1 for each in results
        )
        self._descend(square, results)

    def _descend(self, square: Square, results: Sequence[Tensor]) -> None:
        for result in results:
            known = self._made_of.get(result, ())
            if result.shape.count(square.size) > 1 and not any(each is square for each in known):
                self._made_of[result] = (*known, square)


def _only_in(tensor: Tensor, other: Tensor) -> set[int]:
    """The sizes along which `tensor` expands `other`."""
    spans = range(-tensor.ndim, 0)
    return {tensor.shape[axis] for axis in spans if axis < -other.ndim or other.shape[axis] == 1} - {1}


def _is_same_vector(first: Tensor, second: Tensor) -> bool:
    """Whether all pairs of one vector's elements are compared, as in `x[:, None] - x`."""
    with contextlib.suppress(RuntimeError):  # a tensor without storage
        if first.numel() == second.numel():
            is_view = first.data_ptr() == second.data_ptr()
            return is_view or (
                torch.equal(first.flatten(), second.flatten()) and len(torch.unique(first)) > 2
            )
    return False
