"""Lets Python branch and loop, under the stock tracer, on what a guard has fixed.

A guarded Proxy carries a stand-in: an ordinary object that knows its rank and some of its sizes. Operations
still record their usual nodes, and are tried on the stand-ins too. Only when Python demands a real value
does the stand-in supply it, and an assumption then makes the graph verify that very value at run time.
So a wrong prediction can make a graph raise, but never give a wrong result.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Proxy
from torch.fx.proxy import Attribute

from tensorlike import _nodes
from tensorlike._base.bytecode import calls_a_library, unpack_count
from tensorlike._base.origin import Origin, caller
from tensorlike._base.sites import is_ours
from tensorlike._base.torch_private import has_no_node_yet
from tensorlike._proxies.overrides import Method, Overrides
from tensorlike._proxies.stand_ins import ObjectStandIn, ShapeStandIn, TensorStandIn, UnknownError
from tensorlike._spec.spec import ParsedSpec

_STAND_IN = "_tensorlike_stand_in"
_RELIED = "_tensorlike_relied"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BINARY: list[str] = [*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"]
_SYM_NOT: Callable[[object], object] = torch.sym_not  # torch leaves it untyped
_OPERATORS: list[str] = [*_COMPARISONS, *_BINARY, *("r" + name for name in _BINARY), "neg", "pos", "abs"]


def stand_in_of(value: object) -> object:
    """What is known of `value`: a real value stands for itself. Raises UnknownError if nothing is."""
    if isinstance(value, Proxy):
        stand_in = vars(value).get(_STAND_IN)
        is_stale = isinstance(stand_in, TensorStandIn) and stand_in.changes != changes_to(value)
        if stand_in is None or is_stale:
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
    """Whether the Tensor method of this name changes its tensor's shape or strides."""
    packet = getattr(torch.ops.aten, method, None) if method.endswith("_") else None
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, name).tags for name in packet)


def attach(proxy: Proxy, stand_in: object) -> None:
    """Makes `proxy` predict with `stand_in`, keeping whatever its own class does."""
    next(overrides for kind, overrides in _OVERRIDES if isinstance(stand_in, kind)).apply(proxy)
    vars(proxy)[_STAND_IN] = stand_in


def learn_sizes(sizes: Mapping[str, object], names: dict[str, object]) -> None:
    """Puts in `names` what is known of the sizes that a guard was given."""
    for name, size in sizes.items():
        names.pop(name, None)
        with contextlib.suppress(UnknownError):
            known = _as_operand(stand_in_of(size))
            names["*" + name.lstrip("*") if isinstance(known, tuple) else name] = known


def learn(proxy: Proxy, spec: ParsedSpec, label: str, names: dict[str, object]) -> None:
    """Makes `proxy` predict what a guard has fixed, and adds to `names` what that binds."""
    stand_in = vars(proxy).get(_STAND_IN)
    if not isinstance(stand_in, TensorStandIn) or stand_in.changes != changes_to(proxy):
        stand_in = TensorStandIn(proxy, label, changes_to(proxy))
    # What may be None says nothing about the other tensors' sizes.
    stand_in.learn(spec, dict(names) if spec.optional else names)
    _attach_with_owners(proxy, stand_in)


def _attach_with_owners(proxy: Proxy, stand_in: ObjectStandIn) -> None:
    """`attach`, and for `batch.state` also tells `batch`, since each access makes a new Proxy."""
    attach(proxy, stand_in)
    if isinstance(proxy, Attribute):
        parent = vars(proxy.root).get(_STAND_IN)
        parent = parent if isinstance(parent, ObjectStandIn) else ObjectStandIn()
        parent.attributes[proxy.attr] = stand_in
        _attach_with_owners(proxy.root, parent)


def _recorded_and_predicted(name: str) -> Method:
    def method(self: Proxy, inherited: Method, /, *args: object, **kwargs: object) -> object:
        result = inherited(self, *args, **kwargs)
        if isinstance(result, Proxy) and not (name == "getattr" and str(args[0]).startswith("_")):
            # Otherwise it is an ordinary Proxy; if the operation is wrong, running the graph will say so.
            with contextlib.suppress(UnknownError, ArithmeticError, LookupError, TypeError):
                attach(result, _predict(name, stand_in_of(self), [*map(stand_in_of, args)], kwargs))
        return result

    return method


def _predict(name: str, stand_in: Any, args: list[object], kwargs: dict[str, object]) -> object:
    """The stand-in for the result of an operation."""
    if name == "getattr":
        return stand_in.attribute(*args)
    if name == "call":
        return stand_in(*args, **{key: stand_in_of(value) for key, value in kwargs.items()})
    if name == "getitem":
        return stand_in[args[0]]
    operands = [_as_operand(each) for each in (stand_in, *args)]
    if not hasattr(operator, f"__{name}__"):  # reflected
        name, operands = name[1:], operands[::-1]
    result = getattr(operator, f"__{name}__")(*operands)
    if not isinstance(result, (int, float)):
        raise UnknownError
    return result


def _as_operand(stand_in: object) -> object:
    return stand_in.sizes if isinstance(stand_in, ShapeStandIn) else stand_in


def _users_line() -> Origin:
    origin = caller("", None)
    return origin._replace(message=origin.site.source or None)


def _first_reliance(proxy: Proxy, on: object) -> bool:
    """Notes that Python relies on a fact about `proxy`, and says whether the graph has yet to assume it."""
    relied = vars(proxy).setdefault(_RELIED, set())
    first = on not in relied
    relied.add(on)
    return first


def _rely_on_value(proxy: Any) -> float:
    """The predicted number or truth value. The graph then assumes it."""
    value: float = vars(proxy)[_STAND_IN]
    if _first_reliance(proxy, "value"):
        if isinstance(value, bool):
            condition, words, shown = proxy if value else _SYM_NOT(proxy), "go the other way", []
        else:
            condition, words, shown = proxy == value, "get {}", [proxy]
        template = f"this line would {words}, but the graph was traced for {value}"
        _nodes.require(condition, template, tuple(shown), _users_line(), assumed=True)
    return value


def _conversion(convert: Callable[[float], object]) -> Method:
    return lambda self, _inherited: convert(_rely_on_value(self))


def _index(self: Proxy, _inherited: Method) -> int:
    # torch tries __index__ first, and `torch.randperm(n)` would then be drawn once, while tracing.
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__") == "tensorlike._proxies.stock_tracing" and frame.f_back:  # a relay
        frame = frame.f_back
    if calls_a_library(frame):
        raise TypeError("a traced size is not an int; write int(size) to fix it in the graph")
    return int(_rely_on_value(self))


def _hash(self: Proxy, _inherited: Method) -> int:
    if is_ours(sys._getframe(1).f_code.co_filename):  # a guard is looking for a fast path
        raise TypeError("a traced size is no key for a cache")
    return hash(_rely_on_value(self))


def _length(proxy: Any) -> int:
    """The predicted `len` of a tensor or a shape. The graph then assumes it."""
    stand_in = stand_in_of(proxy)
    if isinstance(stand_in, TensorStandIn) and isinstance(stand_in.size(0), int):
        return int(proxy.shape[0])
    if not isinstance(stand_in, ShapeStandIn):
        raise UnknownError
    tensor, length = stand_in.tensor, len(stand_in.sizes)
    if _first_reliance(tensor.proxy, ("rank", tensor.changes)):
        origin = _users_line().named(tensor.label)
        _nodes.match((tensor.proxy,), ((f"[{' '.join('_' * tensor.rank())}]", *origin),), assumed=True)
    return length


def _len(self: Proxy, inherited: Method) -> object:
    try:
        return _length(self)
    except (UnknownError, LookupError):
        return inherited(self)


def _iter(self: Any, _inherited: Method) -> object:
    try:
        # `a, b = x.shape` needs no assumption: the stock tracer handles it too.
        count = unpack_count(sys._getframe(1)) or _length(self)
    except (UnknownError, LookupError):
        return iter(self.tracer.iter(self))
    return (self[index] for index in range(count))


def _predicting(*names: str, **answering: Method) -> Overrides:
    """The operations `names` pass a prediction on to their result. The others give Python a real value."""
    methods = {name: _recorded_and_predicted(name) for name in names} | answering
    return Overrides("predictions", {f"__{name}__": method for name, method in methods.items()})


_REAL: dict[str, Method] = {cls.__name__: _conversion(cls) for cls in (bool, int, float)} | {"hash": _hash}
# The special methods that a Proxy gains, by the type of its stand-in. The first type that fits is taken.
_OVERRIDES: list[tuple[type[object], Overrides]] = [
    (TensorStandIn, _predicting("getattr", len=_len, iter=_iter)),
    (ObjectStandIn, _predicting("getattr")),
    (ShapeStandIn, _predicting("getitem", "eq", "ne", len=_len, iter=_iter)),
    (int, _predicting(*_OPERATORS, **_REAL, index=_index)),
    (float, _predicting(*_OPERATORS, **_REAL)),
    (functools.partial, _predicting("call")),
    (object, _predicting("eq", "ne")),
]


def is_known_not_to_be_a_tensor(proxy: Proxy) -> bool:
    """Whether a guard has shown the Proxy to be a shape, a size or a dtype."""
    stand_in = vars(proxy).get(_STAND_IN)
    return stand_in is not None and not isinstance(stand_in, ObjectStandIn)
