"""What the guards so far have fixed about traced values, as objects that behave like those values."""

import contextlib
import functools
import operator

from torch import Tensor
from torch.fx import Proxy

from tensorlike._spec.dtypes import TORCH_DTYPES
from tensorlike._spec.shapes import Shape
from tensorlike._spec.spec import ParsedSpec


class UnknownError(Exception):
    """A stand-in was asked for something that no guard has fixed."""


class UnknownSize:
    """A size that is only known to equal itself, wherever one name or one axis stands for it."""

    def __eq__(self, other: object) -> bool:
        if other is not self:
            raise UnknownError
        return True

    def __hash__(self) -> int:
        return id(self)


class ObjectStandIn:
    """A value of which some attributes are known."""

    def __init__(self) -> None:
        self.attributes: dict[str, object] = {}

    def attribute(self, name: str) -> object:
        return self.attributes[name]


class TensorStandIn(ObjectStandIn):
    """What is known of a traced tensor, after `changes` changes of its shape in place."""

    def __init__(self, proxy: Proxy, label: str, changes: int, real: Tensor | None = None) -> None:
        super().__init__()
        self.proxy = proxy
        self.label = label
        self.changes = changes
        self._rank: int | None = None
        self._sizes: dict[int, object] = {}  # by axis; counted from the end only while the rank is unknown
        if real is not None:  # the Proxy stands for a real tensor, such as a buffer
            self._rank, self._sizes = real.ndim, dict(enumerate(real.shape))
            self.attributes["dtype"] = real.dtype

    def rank(self) -> int:
        if self._rank is None:
            raise UnknownError
        return self._rank

    def sizes(self) -> tuple[object, ...]:
        return tuple(self._sizes[index] for index in range(self.rank()))

    def size(self, dim: int | None = None) -> object:
        if dim is None:
            return ShapeStandIn(self)
        return self._sizes[dim] if self._rank is None else self.sizes()[dim]

    def attribute(self, name: str) -> object:
        if name in ("dim", "ndimension", "size"):
            return functools.partial(self.size if name == "size" else self.rank)
        if name in ("ndim", "shape"):
            return self.rank() if name == "ndim" else self.size()
        return super().attribute(name)

    def learn(self, spec: ParsedSpec, names: dict[str, object]) -> None:
        """Takes in what `spec` says, and adds to `names` what it binds."""
        if len(spec.dtypes) == 1 and spec.dtypes[0] in TORCH_DTYPES:
            self.attributes["dtype"] = TORCH_DTYPES[spec.dtypes[0]]
        shapes = [shape for shape in spec.shapes if self._rank is None or shape.allows_rank(self._rank)]
        ranks = {len(shape.head) if shape.variadic is None else None for shape in shapes}
        if len(shapes) == 1:
            self._learn_shape(shapes[0], names)
        elif len(ranks) == 1 and (rank := ranks.pop()) is not None:
            self._set_rank(rank)

    def _learn_shape(self, shape: Shape, names: dict[str, object]) -> None:
        head, variadic, tail = len(shape.head), shape.variadic, len(shape.tail)
        key = variadic.text if variadic and variadic.value != "" and not variadic.broadcasts else ""
        middle = () if variadic is None else names.get(key)
        if isinstance(middle, tuple):
            self._set_rank(head + len(middle) + tail)
            for index, size in enumerate(middle, head):
                self._set_size(index, size)
        elif self._rank is None:
            for index in range(-tail, head):
                self._sizes.setdefault(index, UnknownSize())
        elif key:
            names[key] = self.sizes()[head : self.rank() - tail]
        for index, axis in shape.positions():
            if not axis.broadcasts:
                with contextlib.suppress(ArithmeticError, KeyError, TypeError, AssertionError):
                    self._set_size(index, axis.evaluate(names.__getitem__))
                if axis.kind == "name" and not isinstance(names.get(axis.text), int):
                    names[axis.text] = self.size(index)

    def _set_rank(self, rank: int) -> None:
        if rank != self._rank:
            unknown: dict[int, object] = {index: UnknownSize() for index in range(rank)}
            known, self._rank, self._sizes = self._sizes, rank, unknown
            for index in [*range(rank), *range(-rank, 0)]:
                self._set_size(index, known.get(index))

    def _set_size(self, index: int, size: object) -> None:
        if size is not None and not isinstance(self.size(index), int):
            self._sizes[index % self._rank if self._rank else index] = size


class ShapeStandIn:
    """A tensor's shape, or the `part` of it that slicing took."""

    def __init__(self, tensor: TensorStandIn, part: tuple[object, ...] | None = None) -> None:
        self.tensor = tensor
        self._part = part

    @property
    def sizes(self) -> tuple[object, ...]:
        return self.tensor.sizes() if self._part is None else self._part

    def __getitem__(self, index: "int | slice[int | None, int | None, int | None]") -> object:
        if isinstance(index, slice):
            return ShapeStandIn(self.tensor, self.sizes[index])
        return self.tensor.size(operator.index(index)) if self._part is None else self._part[index]
