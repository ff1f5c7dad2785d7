"""Runs one call on fake tensors. A call is plain data, so that equal calls are worked out once."""

import dataclasses
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx.node import Target

from fx_passes._analysis.sizes.algebra import Basic, Expr, Symbol
from fx_passes._analysis.sizes.expressions import PYTHON, Condition, InexpressibleError, Size, fold, plain
from fx_passes._analysis.sizes.facts import Items, SomeFloat, TensorFacts, mapped
from fx_passes._analysis.sizes.torch_private import FakeContext
from fx_passes._torch_private.execution import EagerDispatchMode

Example: TypeAlias = tuple[tuple[Symbol, int], ...]  # a size for each symbol
# Nests `(field names, parts)` as a result does. A tensor is its index among the outputs, and None is unknown.
Layout: TypeAlias = "int | str | tuple[tuple[str, ...], tuple[Layout, ...]] | None"

# Unlike any size that a model is likely to hold, so that nothing fits by chance.
EXAMPLES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)
_ABSENT = "None"  # in a layout

# An error is the model's fault if it has one of the first words, and none that marks a limit of fake tensors.
_MISFITS: re.Pattern[str] = re.compile(
    r"size|shape|dim|length|channel|rank|range|bound|element|feature|expected|\b\d-?d\b|must", re.IGNORECASE
)
_LIMITS: re.Pattern[str] = re.compile(
    r"fake|\bmeta\b|symbolic|symint|symfloat|subclass|data.dependent|data pointer|storage|device|cuda"
    r"|not implemented|not (yet )?supported|unsupported|unbacked|\bz?uf?\d+\b|grad",
    re.IGNORECASE,
)
_DTYPES: re.Pattern[str] = re.compile(
    r"float|\b(half|double|long|bool|complex|u?int\d+|d?type)s?\b", re.IGNORECASE
)
_FAULTS = (RuntimeError, IndexError, ValueError, AssertionError)
# Their fake kernels accept a mix of dtypes, which the real ones reject at every size.
_PRODUCTS: frozenset[str] = frozenset(["mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"])
MIXED_PRODUCT = "the operands must have one dtype"


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor whose dtype is that of a numbered variable. With no shape, that dtype itself."""

    variable: int
    shape: tuple[Size, ...] | None


@dataclasses.dataclass(frozen=True)
class _Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class LayerSkeleton:
    """One of torch's layers without its data, from which a twin with fake weights is built."""

    kind: type[nn.Module]
    attributes: dict[str, object]

    @staticmethod
    def of(layer: nn.Module) -> "LayerSkeleton":
        return LayerSkeleton(type(layer), mapped(vars(layer), _without_data))


def _without_data(value: object) -> object:
    if isinstance(value, nn.Module):
        return LayerSkeleton.of(value)
    if isinstance(value, Tensor):
        return _Weight(tuple(value.shape), value.dtype)
    return None if isinstance(value, weakref.ref) else value  # a recurrent layer notices new weights by one


class FakeCall:
    """A function, a layer or the name of a method, and arguments whose sizes are written in `symbols`."""

    def __init__(self, target: Target | LayerSkeleton, arguments: object, symbols: Sequence[Symbol]) -> None:
        self.target = target
        self.arguments = arguments  # (args, kwargs)
        self.symbols = symbols
        function = None if isinstance(target, LayerSkeleton) else target
        self._key: object = (function, repr((target, arguments)), torch.get_default_dtype())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FakeCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Setting(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # of each variable
    weights: torch.dtype | None = None  # what a layer's floating-point weights are cast to
    device: str = "cpu"


class Output(NamedTuple):
    shape: tuple[Size | None, ...]  # None for a size that depends on data
    dtype: torch.dtype
    device: str


class FakeResult(NamedTuple):
    """What one run gave. It holds for all sizes that meet the conditions in `branches`."""

    branches: tuple[Condition, ...] = ()
    layout: Layout = None
    outputs: tuple[Output, ...] = ()
    problem: str | None = None  # why the arguments do not fit
    is_opaque: bool = False  # fake tensors cannot tell


class _MixedDtypesError(RuntimeError):
    pass


def _is_a_misfit(error: BaseException) -> bool:
    """Whether an error is the model's fault. Fake kernels reject some dtypes that the real ones take."""
    text = str(error)
    is_about_shapes = _MISFITS.search(text) and not _LIMITS.search(text) and not _DTYPES.search(text)
    return isinstance(error, _MixedDtypesError) or (type(error) in _FAULTS and bool(is_about_shapes))


class _Supervisor(EagerDispatchMode):  # type: ignore[no-untyped-call]  # torch leaves it unannotated
    def __init__(self, context: FakeContext, is_pinned: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # likewise
        self._context = context
        self._is_pinned = is_pinned

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if self._is_pinned():  # the run says nothing of other sizes, and may be a long loop over this one
            raise InexpressibleError
        name = func.overloadpacket.__name__
        dtypes = sorted({str(part.dtype) for part in args if isinstance(part, Tensor)})
        if len(dtypes) > 1 and (name in _PRODUCTS or name == "convolution"):
            rule = MIXED_PRODUCT if name in _PRODUCTS else "the input must have the dtype of the weights"
            raise _MixedDtypesError(f"{rule}, but got {' and '.join(dtypes)}")
        run = functools.partial(func, *args, **(kwargs or {}))
        return self._context.convolve(run) if name == "convolution" else run()


def run_fake(call: FakeCall, setting: Setting, sizes: Mapping[Symbol, int], symbolic: bool) -> FakeResult:
    """Runs the call at `sizes`. If `symbolic`, those from 2 up stand for all that take the same branches."""
    context: FakeContext = FakeContext()
    symbols = {name: context.size(name.name, n) for name, n in sizes.items() if symbolic and n > 1}
    values: dict[Symbol, int | torch.SymInt] = {**sizes, **symbols}
    ours: dict[Expr, Symbol] = {context.expression(n): name for name, n in symbols.items()}

    def is_pinned() -> bool:
        return any(
            plain(context.expression(values[name])) == sizes[name] in EXAMPLES for name in ours.values()
        )

    def translated(expression: Basic) -> Any:
        if not expression.free_symbols <= ours.keys():
            raise InexpressibleError
        return fold(expression, ours.__getitem__)

    def size_of(size: int) -> Size | None:
        try:
            found: Size = translated(context.expression(size))
        except InexpressibleError:
            return None
        return found

    try:
        try:
            with warnings.catch_warnings(), context.entered(), _Supervisor(context, is_pinned):
                warnings.simplefilter("ignore")
                result = _call(call, setting, values, context)
        except _FAULTS as error:
            if not _is_a_misfit(error):
                return FakeResult(is_opaque=True)
            names = {str(theirs): name.name for theirs, name in ours.items()}
            problem = re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(error))
            first_line = problem.strip().partition("\n")[0]
            return FakeResult(tuple(map(translated, context.branches())), problem=first_line)
        if is_pinned():
            raise InexpressibleError
        tensors: list[Tensor] = []
        layout = _layout(result, tensors)
        outputs = tuple(Output(tuple(map(size_of, t.shape)), t.dtype, t.device.type) for t in tensors)
        return FakeResult(tuple(map(translated, context.branches())), layout, outputs)
    except Exception:  # noqa: BLE001  # a fake kernel may raise anything, and it only means "unknown"
        return FakeResult(is_opaque=True)


@functools.lru_cache(maxsize=4096)
def plain_run(call: FakeCall, setting: Setting, example: Example) -> FakeResult:
    return run_fake(call, setting, dict(example), symbolic=False)


def _call(call: FakeCall, setting: Setting, sizes: Mapping[Symbol, object], context: FakeContext) -> object:
    def built(value: object) -> object:
        if isinstance(value, Operand):
            dtype, shape = setting.dtypes[value.variable], mapped(value.shape, built)
            return dtype if shape is None else torch.empty(shape, dtype=dtype, device=setting.device)
        if isinstance(value, _Weight):
            dtype = setting.weights if setting.weights and value.dtype.is_floating_point else value.dtype
            return torch.empty(value.shape, dtype=dtype, device=setting.device)
        if isinstance(value, LayerSkeleton):
            layer = object.__new__(value.kind)
            vars(layer).update(mapped(value.attributes, built))
            return layer
        if isinstance(value, SomeFloat):
            return 1 if value.is_whole else context.some_float()
        return fold(value, sizes.__getitem__, PYTHON)

    (args, kwargs), target = mapped((call.arguments, call.target), built)
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return (target.forward if isinstance(target, nn.Module) else target)(*args, **kwargs)


def _layout(result: object, tensors: list[Tensor]) -> Layout:
    if isinstance(result, Tensor) and result.layout is torch.strided and not result.is_nested:
        tensors.append(result)
        return len(tensors) - 1
    if isinstance(result, (tuple, list)):
        parts = tuple(_ABSENT if part is None else _layout(part, tensors) for part in result)
        return getattr(result, "__match_args__", ()), parts
    return None


def arranged(layout: Layout, tensors: list[TensorFacts]) -> object:
    """The result that a layout describes, with these in the place of its tensors."""
    if isinstance(layout, tuple):
        return Items.of([arranged(part, tensors) for part in layout[1]], layout[0])
    return tensors[layout] if isinstance(layout, int) else None if layout == _ABSENT else TensorFacts()
