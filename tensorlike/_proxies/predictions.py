"""Lets Python branch and loop, under the stock tracer, on what a guard has fixed.

A guarded Proxy carries a stand-in: an ordinary object that knows its rank and some of its sizes. Operations
still record their usual nodes, and are tried on the stand-ins too. Only when Python demands a real value
does the stand-in supply it, and an assumption then makes the graph verify that very value at run time.
So a wrong prediction can make a graph raise, but never give a wrong result.
"""

import contextlib
import functools
import linecache
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

import torch
from torch.fx import Proxy
from torch.fx.proxy import Attribute

from tensorlike import _nodes
from tensorlike._base.bytecode import calls_a_library, unpack_count
from tensorlike._base.origin import Origin, caller, is_ours
from tensorlike._base.torch_private import has_no_node_yet
from tensorlike._proxies.stand_ins import Record, ShapeStandIn, TensorStandIn, UnknownError

_STAND_IN = "_tensorlike_stand_in"
_RELIED = "_tensorlike_relied"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BINARY: list[str] = [*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"]
_OPERATORS: list[str] = [*_COMPARISONS, *_BINARY, *("r" + name for name in _BINARY), "neg", "pos", "abs"]
# Makes a special method from the inherited one and its name.
_Maker: TypeAlias = Callable[[Any, str], Callable[..., Any]]


def stand_in_of(value: Any) -> Any:
    """What is known of `value`: a real value stands for itself. Raises UnknownError if nothing is."""
    if isinstance(value, Proxy):
        stand_in = vars(value).get(_STAND_IN)
        if stand_in is None or (
            isinstance(stand_in, TensorStandIn) and stand_in.changes != changes_to(value)
        ):
            raise UnknownError
        return stand_in
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(stand_in_of, value))
    if isinstance(value, slice):
        return slice(*map(stand_in_of, (value.start, value.stop, value.step)))
    return value


def changes_to(proxy: Proxy) -> int:
    """How many operations so far have changed the Proxy's shape in place, as `unsqueeze_` does."""
    if has_no_node_yet(proxy):
        return 0
    return sum(user.op == "call_method" and _reshapes_in_place(str(user.target)) for user in proxy.node.users)


@functools.lru_cache(maxsize=1024)
def _reshapes_in_place(method: str) -> bool:
    packet = getattr(torch.ops.aten, method, None) if method.endswith("_") else None
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, name).tags for name in packet)


def attach(proxy: Proxy, stand_in: object) -> None:
    """Makes `proxy` predict with `stand_in`, keeping whatever its own class does."""
    base = vars(type(proxy)).get("_tensorlike_base", type(proxy))
    kind: Any = next((kind for kind in _METHODS if isinstance(stand_in, kind)), object)
    proxy.__class__ = _predicting(base, kind)
    vars(proxy)[_STAND_IN] = stand_in


def attach_guarded(proxy: Proxy, stand_in: Record) -> None:
    """`attach`, and for `batch.state` also tells `batch`, since each access makes a new Proxy."""
    attach(proxy, stand_in)
    if isinstance(proxy, Attribute):
        parent = vars(proxy.root).get(_STAND_IN)
        parent = parent if isinstance(parent, Record) else Record()
        parent.attributes[proxy.attr] = stand_in
        attach_guarded(proxy.root, parent)


@functools.lru_cache(maxsize=256)
def _predicting(base: Any, kind: Any) -> Any:
    methods = {
        f"__{name}__": make(getattr(base, f"__{name}__", None), name) for name, make in _METHODS[kind].items()
    }
    # Defining __eq__ would otherwise remove the hash.
    shared = {"_tensorlike_base": base, "__module__": base.__module__, "__hash__": base.__hash__}
    return type(base.__name__, (base,), {**shared, **methods})


def _recorded_and_predicted(inherited: Any, name: str) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        result = inherited(self, *args, **kwargs)
        if isinstance(result, Proxy) and not (name == "getattr" and args[0].startswith("_")):
            # Otherwise it is an ordinary Proxy; if the operation is wrong, running the graph will say so.
            with contextlib.suppress(UnknownError, ArithmeticError, LookupError, TypeError):
                attach(result, _predict(name, stand_in_of(self), stand_in_of(args), kwargs))
        return result

    return method


def _predict(name: str, stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "getattr":
        return stand_in.attribute(*args)
    if name == "call":
        return stand_in(*args, **{key: stand_in_of(value) for key, value in kwargs.items()})
    if name == "getitem":
        return stand_in[args[0]]
    operands = [
        operand.sizes if isinstance(operand, ShapeStandIn) else operand for operand in (stand_in, *args)
    ]
    if not hasattr(operator, f"__{name}__"):  # reflected
        name, operands = name[1:], operands[::-1]
    result = getattr(operator, f"__{name}__")(*operands)
    if not isinstance(result, (int, float)):
        raise UnknownError
    return result


def _users_line() -> Origin:
    origin = caller("", None)
    source = linecache.getline(origin.file, origin.line).strip()
    return origin._replace(message=source or None)


def _first_reliance(proxy: Proxy, on: object) -> bool:
    relied = vars(proxy).setdefault(_RELIED, set())
    first = on not in relied
    relied.add(on)
    return first


def _rely_on_value(proxy: Any) -> Any:
    value = vars(proxy)[_STAND_IN]
    if _first_reliance(proxy, "value"):
        condition = (
            proxy if value is True else cast(Any, torch).sym_not(proxy) if value is False else proxy == value
        )
        words = "this line would go the other way" if isinstance(value, bool) else "this line would get {}"
        template = f"{words}, but the graph was traced for {value}"
        _nodes.require(
            condition, template, () if isinstance(value, bool) else (proxy,), _users_line(), assumed=True
        )
    return value


def _rely_on_length(shape: ShapeStandIn) -> int:
    tensor = shape.tensor
    length = len(shape.sizes)
    if _first_reliance(tensor.proxy, ("rank", tensor.changes)):
        origin = _users_line().named(tensor.label)
        _nodes.match((tensor.proxy,), ((f"[{' '.join('_' * tensor.rank())}]", *origin),), assumed=True)
    return length


def _conversion(convert: Callable[[Any], Any]) -> _Maker:
    return lambda _inherited, _name: lambda self: convert(_rely_on_value(self))


def _index(_inherited: Any, _name: str) -> Callable[..., Any]:
    def method(self: Proxy) -> int:
        # torch tries __index__ first, and `torch.randperm(n)` would then be drawn once, while tracing.
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") == "tensorlike._proxies.stock_tracing":  # a mere relay
            frame = frame.f_back
        if calls_a_library(frame):
            raise TypeError("a traced size is not an int; write int(size) to fix it in the graph")
        return operator.index(_rely_on_value(self))

    return method


def _hash(_inherited: Any, _name: str) -> Callable[..., Any]:
    def method(self: Proxy) -> int:
        if is_ours(sys._getframe(1).f_code.co_filename):  # a guard is looking for a fast path
            raise TypeError("a traced size is no key for a cache")
        return hash(_rely_on_value(self))

    return method


def _length(proxy: Any) -> int:
    stand_in = stand_in_of(proxy)
    if isinstance(stand_in, ShapeStandIn):
        return _rely_on_length(stand_in)
    if not isinstance(stand_in.shape()[0], int):
        raise UnknownError
    return int(proxy.shape[0])


def _len(inherited: Any, _name: str) -> Callable[..., Any]:
    def method(self: Proxy) -> Any:
        try:
            return _length(self)
        except (UnknownError, IndexError):
            return inherited(self)

    return method


def _iter(_inherited: Any, _name: str) -> Callable[..., Any]:
    def method(self: Any) -> Iterator[Any]:
        try:
            # `a, b = x.shape` needs no assumption: the stock tracer handles it too.
            count = unpack_count(sys._getframe(1)) or _length(self)
        except (UnknownError, IndexError):
            return cast(Iterator[Any], iter(self.tracer.iter(self)))
        return (self[index] for index in range(count))

    return method


def _passed_on(*names: str) -> dict[str, _Maker]:
    return dict.fromkeys(names, cast(_Maker, _recorded_and_predicted))


_SIZED: dict[str, _Maker] = {"len": _len, "iter": _iter}
_REAL: dict[str, _Maker] = {
    "bool": _conversion(bool),
    "int": _conversion(int),
    "float": _conversion(float),
    "hash": _hash,
}
# The special methods that a Proxy gains, by the type of its stand-in. The first type that fits is taken.
_METHODS: dict[type[Any], dict[str, _Maker]] = {
    TensorStandIn: {**_passed_on("getattr"), **_SIZED},
    Record: _passed_on("getattr"),
    ShapeStandIn: {**_passed_on("getitem", "eq", "ne"), **_SIZED},
    int: {**_passed_on(*_OPERATORS), **_REAL, "index": _index},
    float: {**_passed_on(*_OPERATORS), **_REAL},
    functools.partial: _passed_on("call"),
    object: _passed_on("eq", "ne"),
}


def is_known_not_to_be_a_tensor(proxy: Proxy) -> bool:
    """True for a shape, a size or a dtype."""
    stand_in = vars(proxy).get(_STAND_IN)
    return stand_in is not None and not isinstance(stand_in, Record)
