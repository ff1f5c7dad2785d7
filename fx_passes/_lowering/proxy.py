"""What the emitter computes with: a Proxy, or a plain value where that is known already."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, cast

from torch import fx
from torch.fx.node import Argument, map_aggregate

from fx_passes._graph.nodes import expression_text

if TYPE_CHECKING:

    class Proxy(fx.proxy.Attribute):
        """`fx.Proxy`, with the operators that torch adds to it only at run time."""

        def __getattr__(self, k: str) -> "Proxy": ...
        def __call__(self, *args: object, **kwargs: object) -> "Proxy": ...
        def __getitem__(self, index: "int | slice[int | None, int | None, None]") -> "Proxy": ...
        def __eq__(self, other: object) -> "Proxy": ...  # type: ignore[override]  # as for a tensor
        def __ne__(self, other: object) -> "Proxy": ...  # type: ignore[override]  # as for a tensor
        def __lt__(self, other: "Number") -> "Proxy": ...
        def __le__(self, other: "Number") -> "Proxy": ...
        def __gt__(self, other: "Number") -> "Proxy": ...
        def __ge__(self, other: "Number") -> "Proxy": ...
        def __add__(self, other: "Number | Sizes") -> "Proxy": ...
        def __radd__(self, other: "Number | Sizes") -> "Proxy": ...
        def __sub__(self, other: "Number") -> "Proxy": ...
        def __rsub__(self, other: "Number") -> "Proxy": ...
        def __mul__(self, other: "Number") -> "Proxy": ...
        def __rmul__(self, other: "Number | Sizes") -> "Proxy": ...
        def __truediv__(self, other: "Number") -> "Proxy": ...
        def __and__(self, other: "Condition") -> "Proxy": ...
        def __or__(self, other: "Condition") -> "Proxy": ...  # pyre-ignore[15]: it looks at `type.__or__`
        def __neg__(self) -> "Proxy": ...
        def __invert__(self) -> "Proxy": ...

else:
    Proxy = fx.Proxy

Condition: TypeAlias = Proxy | bool
Number: TypeAlias = Proxy | float
Sizes: TypeAlias = Proxy | tuple[Proxy | int, ...]
Operand: TypeAlias = "Proxy | Argument"
BITWISE: tuple[Callable[..., object], ...] = (operator.and_, operator.or_, operator.xor)
COMPARISONS: tuple[object, ...] = tuple(getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge"))


def as_argument(value: object) -> Argument:
    """`value` as a node holds it, with each Proxy in it replaced by its node."""
    return map_aggregate(cast(Argument, value), lambda part: part.node if isinstance(part, Proxy) else part)


def is_traced(option: object) -> bool:
    """Whether it is a Proxy or holds one."""
    return any(map(is_traced, option)) if isinstance(option, (tuple, list)) else isinstance(option, Proxy)


def text_of(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return ", ".join(map(text_of, value))
    return expression_text(value.node) if isinstance(value, Proxy) else str(value)
