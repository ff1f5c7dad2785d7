"""Finds the rule for a call, and adds dtypes and devices to the shapes that it gives."""

import dataclasses
import functools
import itertools
import math
import operator
import re
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.node import Target

from fx_passes._analysis.fake.dtypes import Options, Promotion, candidates, loosened, summarised
from fx_passes._analysis.fake.operations import KnownCall, Outcome, as_device
from fx_passes._analysis.rules.arithmetic import COPIES, ELEMENTWISE, PROBED, into_first
from fx_passes._analysis.rules.fitting import Fitting, NoRuleError, Rule, Several, Shape, given
from fx_passes._analysis.rules.layers import KERNELS, LOOKUPS, NORMS_AND_POOLS, PRODUCTS, call_made_by
from fx_passes._analysis.rules.views import JOINS, VIEWS
from fx_passes._analysis.sizes.algebra import Expr
from fx_passes._analysis.sizes.expressions import Size, plain
from fx_passes._analysis.sizes.facts import (
    FLOATS,
    Device,
    Dtypes,
    Items,
    KnownType,
    SomeFloat,
    TensorFacts,
    leaves,
    mapped,
)
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._graph.operations import FACTORIES, IN_PLACE_OPERATORS
from fx_passes._runtime.in_place import NAMESPACES

_KEEP_DTYPE: dict[str, Rule] = {**VIEWS, **COPIES, **NORMS_AND_POOLS}
_RULES: dict[str, Rule] = {**_KEEP_DTYPE, **PROBED, **JOINS, **PRODUCTS, **KERNELS, **LOOKUPS}
_ONLY_OF_F: frozenset[str] = frozenset(
    ["embedding", "batch_norm", "group_norm"]
)  # torch's take other arguments
_INDICES: frozenset[torch.dtype] = frozenset([torch.int64, torch.int32])
_MOST_PROBES = 144
_UNDRAWN: dict[str, str] = {
    f"{name}{like}": f"zeros{like}" for name in ("rand", "randn") for like in ("", "_like")
}


def by_rule(call: KnownCall, symbols: Symbols, autocast: bool) -> Outcome | None:
    """What a call gives; None if no rule covers it."""
    if autocast:
        call = call._replace(args=mapped(call.args, _of_any_width), kwargs=mapped(call.kwargs, _of_any_width))
    try:
        outcome = _RuledCall(call, symbols).outcome()
    except (NoRuleError, TypeError):  # the latter for arguments that the rule does not take
        return None
    return outcome._replace(value=mapped(outcome.value, _of_any_width)) if autocast else outcome


def _of_any_width(value: object) -> object:
    if isinstance(value, TensorFacts):
        return dataclasses.replace(value, dtypes=Dtypes(loosened(value.dtypes.options, True)))
    return value


class _RuledCall:
    def __init__(self, call: KnownCall, symbols: Symbols) -> None:
        self._symbols = symbols
        self._proving: bool = symbols.least == 0
        callee = call.callee._replace(args=(), kwargs={}).as_function()
        name, args, kwargs = callee.name, list(call.args), {**callee.kwargs, **call.kwargs}
        if callee.layer is not None:
            given(len(args) == 1 and not kwargs)
            name, settings = call_made_by(callee.layer, self._weight)
            args += settings
        elif call.node.target is getattr:
            args = args[:1]
        given(callee.space in ("nn", "F") or (callee.space != "other" and name not in _ONLY_OF_F))
        given(callee.space != "aten" and kwargs.get("out") is None)
        self._has_weights: bool = callee.layer is not None
        is_method = callee.space in ("Tensor", "nn")
        self._target: Target = (
            name if is_method else getattr(NAMESPACES[callee.space], _UNDRAWN.get(name, name))
        )
        self._name: str = re.sub(r"^__r(?=add|mul|truediv|pow|and|or)", "", name).strip("_")
        is_in_place = self._name in IN_PLACE_OPERATORS or (
            callee.traits.is_in_place and callee.space != "operator"
        )
        if name in COPIES:
            self._name, is_in_place = name, False
        elif is_in_place:
            self._name = self._name.removeprefix("i") if self._name in IN_PLACE_OPERATORS else self._name
            given(self._name in ELEMENTWISE)
        given(self._name in _RULES)
        self._rule: Rule = into_first if is_in_place else _RULES[self._name]
        self._arguments: tuple[Sequence[object], Mapping[str, object]] = args, kwargs
        self._tensors: list[TensorFacts] = [
            leaf for leaf in leaves(self._arguments) if isinstance(leaf, TensorFacts)
        ]

    def _weight(self, tensor: Tensor) -> TensorFacts:
        device = tensor.device.type if self._proving else None  # it may be moved before it is run
        return TensorFacts(
            KnownType.TENSOR, tuple(tensor.shape), Dtypes(frozenset([tensor.dtype])), device=device
        )

    def outcome(self) -> Outcome:
        solver: SizeSolver = self._symbols.solver
        fit = Fitting(self._symbols)

        def for_rule(value: object) -> object:
            if isinstance(value, TensorFacts):
                return Shape(solver.simplified_shape(value.shape or ()))
            return solver.simplified(value) if isinstance(value, Expr) else value

        args, kwargs = mapped(self._arguments, for_rule)
        given(self._name not in _KEEP_DTYPE or (args and isinstance(args[0], Shape)))
        (dtypes, follows_weights), device = self._dtypes(), self._device()
        found = self._rule(fit, *args, **kwargs)
        is_shared = any(dtypes is each for each in self._variables())
        results = [
            TensorFacts(
                KnownType.TENSOR, self._sized(shape), dtypes, is_shared or isinstance(found, Several), device
            )
            for shape in (found.shapes if isinstance(found, Several) else [found])
        ]
        value = Items(results) if isinstance(found, Several) else results[0]
        return Outcome(
            value, None, tuple(fit.equalities), follows_weights and self._has_weights and self._proving
        )

    def _sized(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(1 if size in self._symbols.ones else plain(size) for size in shape)

    def _variables(self) -> list[Dtypes]:
        parts = [leaf.dtypes if isinstance(leaf, TensorFacts) else leaf for leaf in leaves(self._arguments)]
        return list(dict.fromkeys(part for part in parts if isinstance(part, Dtypes)))

    def _dtypes(self) -> tuple[Dtypes, bool]:
        """Those of the result, and whether they change with those of a layer's weights."""
        name, operands = self._name, [tensor.dtypes for tensor in self._tensors]
        if name in _KEEP_DTYPE:
            given(
                name not in ("getitem", "gather") or all(index.options <= _INDICES for index in operands[1:])
            )
            return _kept(operands[0]), False
        if name in LOOKUPS:
            given(len(operands) == 2 and operands[0].options & _INDICES)
            return _kept(operands[1]), True
        if name not in PRODUCTS and name not in KERNELS:
            return self._probed(), False
        given(len(operands) >= 2)
        operands = operands[:3]  # without the mask of an attention
        shared = functools.reduce(operator.and_, (each.options for each in operands))
        given(shared)
        if all(each is operands[0] for each in operands):
            return _kept(operands[0]), False
        if name in KERNELS and self._proving:
            return Dtypes(shared) if all(each.only for each in operands) else Dtypes(), True
        return Dtypes(shared), bool(operands[0].options & FLOATS - shared)

    def _probed(self) -> Dtypes:
        variables: list[Dtypes] = self._variables()

        def template(value: object) -> object:
            if isinstance(value, (TensorFacts, Dtypes)):
                dtypes, shape = (
                    (value.dtypes, value.shape) if isinstance(value, TensorFacts) else (value, None)
                )
                return _Small(variables.index(dtypes), None if shape is None else len(shape))
            if isinstance(value, (Expr, SomeFloat)):
                return 1.5 if value == SomeFloat(False) else 1
            if self._name in FACTORIES or self._name.startswith("new_"):
                value = 1 if type(value) is int else value  # which may be a large size
            return "cpu" if self._is_device(value) else value

        args, kwargs = mapped(self._arguments, template)
        options = tuple(variable.options for variable in variables)
        call = _Probe(self._target, repr((args, kwargs)), (args, kwargs))
        found = _promotion(call, options, self._proving, torch.get_default_dtype())
        given(found.options[0])
        followed = found.follows[0]
        return Dtypes(found.options[0]) if followed is None else variables[followed]

    def _is_device(self, value: object) -> bool:
        is_named = isinstance(value, str) and (
            self._name == "to" or value is self._arguments[1].get("device")
        )
        return is_named or isinstance(value, (Device, torch.device))

    def _device(self) -> str | None:
        told = [as_device(leaf) for leaf in leaves(self._arguments) if self._is_device(leaf)]
        places = {each.kind for each in told if isinstance(each, Device)} or {t.device for t in self._tensors}
        return places.pop() if len(places) == 1 else None


def _kept(dtypes: Dtypes) -> Dtypes:
    return dtypes if dtypes.only is None else Dtypes(dtypes.options)


@dataclasses.dataclass(frozen=True)
class _Small:
    """A tensor of one element, whose dtype is that of a numbered variable. With no rank, that dtype."""

    variable: int
    rank: int | None


@dataclasses.dataclass(frozen=True)
class _Probe:
    """A call on small tensors. Equal ones have the same text, which tells 1 from 1.0."""

    target: Target
    text: str
    arguments: object = dataclasses.field(compare=False)

    def dtype_with(self, dtypes: Sequence[torch.dtype]) -> torch.dtype | None:
        def built(value: object) -> object:
            if not isinstance(value, _Small):
                return value
            dtype = dtypes[value.variable]
            return dtype if value.rank is None else torch.ones((1,) * value.rank, dtype=dtype, device="cpu")

        target = self.target
        try:
            args, kwargs = mapped(self.arguments, built)
            result = (
                getattr(args[0], target)(*args[1:], **kwargs)
                if isinstance(target, str)
                else target(*args, **kwargs)
            )
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, OverflowError):
            return None
        return result.dtype if isinstance(result, Tensor) else None


@functools.lru_cache(maxsize=4096)
def _promotion(probe: _Probe, options: Options, proving: bool, default: torch.dtype) -> Promotion:
    choices = candidates(options)
    given(math.prod(map(len, choices)) <= _MOST_PROBES)
    with warnings.catch_warnings(), torch.autocast("cpu", enabled=False), torch.no_grad():
        warnings.simplefilter("ignore")
        runs = {dtypes: probe.dtype_with(dtypes) for dtypes in itertools.product(*choices)}
    results = [(dtypes, (result,)) for dtypes, result in runs.items() if result is not None]
    given(results)
    return summarised(results, options, 1, is_complete=not proving or len(results) == len(runs))
