"""Applies one of torch's operations to what is known of its arguments."""

import functools
import inspect
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from fx_passes._analysis.fake.cases import Case, Shapes, agreement, cases_of, first_run
from fx_passes._analysis.fake.dtypes import Options, likely_dtypes, promotion
from fx_passes._analysis.fake.run import ABSENT, Example, FakeCall, LayerSkeleton, Operand, Setting, plain_run
from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import (
    Condition,
    Size,
    is_size,
    is_symbolic,
    substituted,
    symbol,
    symbols_in,
)
from fx_passes._analysis.sizes.facts import (
    ALL_DTYPES,
    FLOATS,
    Device,
    Dtypes,
    Items,
    Kind,
    SomeFloat,
    TensorFacts,
    leaves,
    mapped,
)
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.sizes.torch_private import result_types
from fx_passes._graph.calls import TorchCall

_CONSTANTS: tuple[Any, ...] = (
    int,
    float,
    complex,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.layout,
    torch.memory_format,
)
_MOVES = {"cpu": Device("cpu"), "cuda": Device("cuda")}
_CASTS: tuple[torch.dtype, ...] = (torch.float64, torch.bfloat16, torch.float16, torch.float32)
_READS_DATA: frozenset[str] = frozenset(["item", "tolist", "numpy", "backward"])


class Outcome(NamedTuple):
    value: Any = None  # None if fake tensors cannot tell
    problem: str | None = None
    equalities: tuple[Condition, ...] = ()  # that the sizes must meet for the call to succeed
    follows_weights: bool = False  # whether a result's dtype changes with that of the layer


def is_known(value: Any) -> bool:
    """Whether fake tensors can stand in for all of it."""
    return all(
        leaf.shape is not None
        if isinstance(leaf, TensorFacts)
        else is_size(leaf) or isinstance(leaf, (*_CONSTANTS, SomeFloat, Dtypes, Device, torch.device))
        for leaf in leaves(value)
    )


class Operation:
    """One call, put into symbols and dtype variables of its own so that it equals other calls like it."""

    def __init__(
        self, node: Node, call: TorchCall, args: Any, kwargs: Any, root: nn.Module, symbols: Symbols
    ) -> None:
        self._symbols = symbols
        target = LayerSkeleton.of(root.get_submodule(str(node.target))) if call.space == "nn" else node.target
        if call.space == "Tensor" and target in _MOVES:
            target, args, kwargs = "to", (args[0], _MOVES[call.name]), {}
        elif call.name == "to":
            args = [_as_device(argument) for argument in args]
        kwargs = {name: _as_device(value) if name == "device" else value for name, value in kwargs.items()}
        given = [
            _as_device(leaf) if isinstance(leaf, torch.device) else leaf for leaf in leaves((args, kwargs))
        ]
        self._tensors: list[TensorFacts] = [leaf for leaf in given if isinstance(leaf, TensorFacts)]
        self._destinations: set[str | None] = {leaf.kind for leaf in given if isinstance(leaf, Device)}
        dims = [symbols.knowledge.simplified(size) for tensor in self._tensors for size in tensor.shape or ()]
        numbers = [symbols.knowledge.simplified(leaf) for leaf in given if is_size(leaf)]
        inner, outer = _renamed(dims, numbers)
        self._inner: dict[Size, Size] = inner
        self._outer: dict[Any, Size] = outer
        self._domain: tuple[Condition, ...] = tuple(
            {self._inner[size] >= 0: None for size in dims if is_symbolic(size)}.keys() - {True}
        )
        self._variables: dict[Dtypes, int] = {}
        args, kwargs = mapped((args, kwargs), self._template)
        self._question = FakeCall(target, args, kwargs, tuple(outer))

    def _template(self, value: Any) -> Any:
        if isinstance(value, (TensorFacts, Dtypes)):
            dtypes = value.dtypes if isinstance(value, TensorFacts) else value
            variable = self._variables.setdefault(dtypes, len(self._variables))
            return Operand(
                variable, mapped(value.shape, self._template) if isinstance(value, TensorFacts) else None
            )
        if isinstance(value, (Device, torch.device)):
            return "cpu"
        value = self._symbols.knowledge.simplified(value) if is_symbolic(value) else value
        return self._inner[value] if is_symbolic(value) else value

    def apply(self, proving: bool, autocast: bool, weights: Sequence[Tensor], device: str | None) -> Outcome:
        """`weights` are those of the layer, if any, and `device` is where they can be relied on to be."""
        options = tuple(
            _loosened(dtypes.options) if autocast else dtypes.options for dtypes in self._variables
        )
        found = self._cases(options)
        if isinstance(found, Outcome):
            return found
        setting, cases = found
        equalities = _agreed(cases).equalities
        if proving:
            cases = self._possible(cases_of(self._question, setting, self._domain, True) or ())
            cases = [case for case in cases if case.run.problem is None]
        if not cases:
            return Outcome()
        layout, shapes, _ = _agreed(cases)
        examples = tuple(tuple(case.example.items()) for case in (cases if proving else cases[:1]))
        promoted = functools.partial(promotion, self._question, options, examples, len(shapes), proving)
        if layout is None or promoted().changes_shapes:
            return Outcome()
        place = self._device(setting, examples[0], {device} if weights else set())
        tensors = [TensorFacts(Kind.TENSOR, self._shape(shape), device=place) for shape in shapes]
        for tensor, possible, variable in zip(tensors, promoted().options, promoted().follows, strict=True):
            if variable is None or autocast:
                tensor.dtypes = Dtypes((_loosened(possible) if autocast else possible) or ALL_DTYPES)
            else:
                tensor.dtypes, tensor.shares_dtypes = list(self._variables)[variable], True
        casts = _CASTS if proving and any(weight.is_floating_point() for weight in weights) else ()
        follows_weights = any(promoted(cast) != promoted() and all(promoted(cast).options) for cast in casts)
        equalities = tuple(substituted(equality, self._outer) for equality in equalities)
        return Outcome(_arranged(layout, tensors), None, equalities, follows_weights)

    def _cases(self, options: Options) -> tuple[Setting, list[Case]] | Outcome:
        """The first dtypes with which the call can succeed, and the cases in which it does."""
        problems: list[str | None] = []
        seen: set[str | None] = set()
        for dtypes in likely_dtypes(options):
            first = first_run(self._question, Setting(dtypes))
            if problems and first.problem is not None and first.problem in seen:
                continue
            seen.add(first.problem)
            cases = cases_of(self._question, Setting(dtypes), self._domain, False)
            possible = self._possible(cases or ())
            if fitting := [case for case in possible if case.run.problem is None]:
                return Setting(dtypes), fitting
            if cases is not None or not first.is_opaque:  # or else it is these dtypes that it cannot take
                problems.append(possible[0].run.problem if possible else None)
            if cases is None and first.outputs:
                break  # the dtypes are not what stands in the way
        problem = next(iter(problems), None)
        if problem is None or None in problems[:3]:
            return Outcome()
        names = {name.name: self._symbols.text(size) for name, size in self._outer.items()}
        return Outcome(problem=re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), problem))

    def _possible(self, cases: Sequence[Case]) -> list[Case]:
        decide = functools.cache(
            lambda condition: self._symbols.knowledge.decide(substituted(condition, self._outer))
        )
        return [
            case for case in cases if not any(decide(condition) is False for condition in case.conditions)
        ]

    def _shape(self, shape: tuple[Size | None, ...] | None) -> tuple[Size, ...] | None:
        if shape is None:
            return None
        sizes = [self._symbols.new() if size is None else substituted(size, self._outer) for size in shape]
        return tuple(1 if size in self._symbols.ones else size for size in sizes)

    def _device(self, setting: Setting, example: Example, others: set[str | None]) -> str | None:
        """Where the results are told to go, or else where the operands are, if the results follow them."""
        places = self._destinations or {tensor.device for tensor in self._tensors} | others
        if len(places) != 1 or None in places:
            return None
        if not self._destinations:
            run = plain_run(self._question, setting._replace(device="meta"), example)
            if {output.device for output in run.outputs} != {"meta"}:
                return None
        return next(iter(places))


def _agreed(cases: Sequence[Case]) -> Shapes:
    return agreement(tuple((case.conditions, case.run) for case in cases))


def _as_device(value: Any) -> Any:
    return Device(str(value).partition(":")[0]) if isinstance(value, (str, torch.device)) else value


def _loosened(options: frozenset[torch.dtype]) -> frozenset[torch.dtype]:
    """Autocast may turn any float into another."""
    return options | FLOATS if options & FLOATS else options


def _renamed(dims: Sequence[Size], numbers: Sequence[Size]) -> tuple[dict[Size, Size], dict[Any, Size]]:
    """Each size in a call's own symbols, and what those stand for.

    An axis such as `(h + 1)//2` becomes one symbol if no other size of the call has a part in it.
    """
    sizes = [size for size in dict.fromkeys([*dims, *numbers]) if is_symbolic(size)]
    names: dict[Size, Any] = {}
    inner = {}
    for size in sizes:
        others = set().union(*(symbols_in(other) for other in sizes if other is not size))
        is_whole = size in dims and not symbols_in(size) & others and not size.as_coeff_Mul()[1].is_Symbol
        for part in [size] if is_whole else sorted(symbols_in(size), key=str):
            names.setdefault(part, symbol(f"s{len(names)}"))
        inner[size] = names[size] if is_whole else substituted(size, names)
    return inner, {name: size for size, name in names.items()}


def _arranged(layout: Any, tensors: list[TensorFacts]) -> Any:
    if isinstance(layout, tuple):
        return Items.of([_arranged(part, tensors) for part in layout[1]], layout[0])
    return TensorFacts() if layout is None else None if layout == ABSENT else tensors[layout]


def can_rehearse(call: TorchCall) -> bool:
    """Running `torch.manual_seed` or `torch.save` would have its real effect."""
    if call.space == "torch":
        return any("Tensor" in result for results in result_types(call.name) for result in results)
    return call.name not in _READS_DATA


def gives_a_tensor(node: Node, call: TorchCall, args: Sequence[Any], root: nn.Module) -> bool:
    """Whether the result is one tensor whatever the shapes, going by torch's schemas and annotations."""
    on_tensor = bool(args) and isinstance(args[0], TensorFacts) and args[0].kind is Kind.TENSOR
    if call.space == "nn":
        layer = root.get_submodule(str(node.target))
        if getattr(layer, "return_indices", False) or not (on_tensor or list(layer.parameters())):
            return False
        return inspect.signature(type(layer).forward).return_annotation in (Tensor, "Tensor")
    if call.space == "operator":
        are_numbers = all(
            a.kind is Kind.TENSOR if isinstance(a, TensorFacts) else _is_number(a) for a in args
        )
        has_tensor = any(isinstance(argument, TensorFacts) for argument in args)
        is_arithmetic = hasattr(Tensor, f"__{call.name.rstrip('_')}__") and call.name not in (
            "setitem",
            "contains",
            "index",
        )
        return (on_tensor and node.target is operator.getitem) or (
            are_numbers and has_tensor and is_arithmetic
        )
    if (not on_tensor and call.space != "torch") or node.target is getattr:
        return False
    if inspect.isfunction(node.target):
        return on_tensor and inspect.signature(node.target).return_annotation in (Tensor, "Tensor")
    return call.space not in ("aten", "other") and result_types(call.name) == {("Tensor",)}


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, SomeFloat, sympy.Expr))
