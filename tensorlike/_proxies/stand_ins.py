"""What the guards so far have fixed about traced values, as objects that behave like those values."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from tensorlike._spec.dtypes import TORCH_DTYPES
from tensorlike._spec.shapes import ANY, NAME, Axis, Shape, evaluate
from tensorlike._spec.spec import ParsedSpec


class UnknownError(Exception):
    """No guard has fixed this."""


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
        self.attributes: dict[str, Any] = {}

    def attribute(self, name: str) -> Any:
        return self.attributes[name]


class TensorStandIn(ObjectStandIn):
    """`head` holds the leading sizes; `tail` the trailing ones, or None if `head` is all of them."""

    def __init__(self, proxy: Proxy, label: str, changes: int) -> None:
        super().__init__()
        self.proxy = proxy
        self.label = label
        self.changes = changes
        self.head: tuple[Any, ...] = ()
        self.tail: tuple[Any, ...] | None = ()

    def rank(self) -> int:
        if self.tail is not None:
            raise UnknownError
        return len(self.head)

    def shape(self) -> "ShapeStandIn":
        return ShapeStandIn(self)

    def size(self, dim: int | None = None) -> Any:
        return self.shape() if dim is None else self.shape()[dim]

    def attribute(self, name: str) -> Any:
        if name in ("dim", "ndimension", "size"):
            return functools.partial(self.size if name == "size" else self.rank)
        if name in ("ndim", "shape"):
            return self.rank() if name == "ndim" else self.shape()
        return super().attribute(name)

    def learn(self, spec: ParsedSpec, names: dict[str, Any]) -> None:
        """Takes in what `spec` says, and adds to `names` what it binds."""
        if len(spec.dtypes) == 1 and spec.dtypes[0] in TORCH_DTYPES:
            self.attributes["dtype"] = TORCH_DTYPES[spec.dtypes[0]]
        shapes = [
            shape for shape in spec.shapes if self.tail is not None or shape.allows_rank(len(self.head))
        ]
        if len(shapes) == 1:
            self._learn_shape(shapes[0], names)
        elif shapes and all(
            shape.variadic is None and len(shape.head) == len(shapes[0].head) for shape in shapes
        ):
            self._set_rank(len(shapes[0].head))

    def _learn_shape(self, shape: Shape, names: dict[str, Any]) -> None:
        variadic = shape.variadic
        named = variadic is not None and variadic.value != "" and not variadic.broadcasts
        key = variadic.text if variadic is not None and named else ""
        middle = () if variadic is None else names.get(key)
        if middle is not None:
            self._set_rank(len(shape.head) + len(middle) + len(shape.tail))
            for index, size in enumerate(middle, len(shape.head)):
                self._set_size(index, size)
        elif (tail := self.tail) is not None:
            self.head += tuple(UnknownSize() for _ in shape.head[len(self.head) :])
            self.tail = tuple(UnknownSize() for _ in shape.tail[len(tail) :]) + tail
        elif key:
            names[key] = self.head[len(shape.head) : len(self.head) - len(shape.tail)]
        for index, axis in shape.positions():
            if not axis.broadcasts and axis.kind != ANY:
                self._set_size(index, _size_of(axis, names))
                if axis.kind == NAME and not isinstance(names.get(axis.text), int):
                    names[axis.text] = self.size(index)

    def _set_rank(self, rank: int) -> None:
        head, tail = self.head, self.tail
        if tail is not None or len(head) != rank:
            self.head, self.tail = tuple(UnknownSize() for _ in range(rank)), None
            for index, size in [*enumerate(head), *enumerate(tail or (), -len(tail or ()))]:
                if -rank <= index < rank:
                    self._set_size(index, size)

    def _set_size(self, index: int, size: Any) -> None:
        if size is None or isinstance(self.size(index), int):
            return
        sizes = list(self.head if index >= 0 or self.tail is None else self.tail)
        sizes[index] = size
        if index >= 0 or self.tail is None:
            self.head = tuple(sizes)
        else:
            self.tail = tuple(sizes)


def _size_of(axis: Axis, names: Mapping[str, Any]) -> Any:
    try:
        return evaluate(axis.value, dict(names))
    except (ArithmeticError, KeyError, TypeError, AssertionError):
        return None


class ShapeStandIn:
    """A tensor's shape, or the `part` of it that slicing took."""

    def __init__(self, tensor: TensorStandIn, part: tuple[Any, ...] | None = None) -> None:
        self.tensor = tensor
        self._part = part

    @property
    def sizes(self) -> tuple[Any, ...]:
        self.tensor.rank()  # raises while it is unknown
        return self.tensor.head if self._part is None else self._part

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ShapeStandIn(self.tensor, self.sizes[index])
        if self.tensor.tail is None:
            return self.sizes[index]
        return (self.tensor.head if index >= 0 else self.tensor.tail)[index]


def known_in_full(proxy: Proxy, example: Tensor, changes: int) -> TensorStandIn:
    """For a Proxy that stands for a real tensor, such as a buffer."""
    stand_in = TensorStandIn(proxy, "buffer", changes)
    stand_in.head, stand_in.tail = tuple(example.shape), None
    stand_in.attributes["dtype"] = example.dtype
    return stand_in
