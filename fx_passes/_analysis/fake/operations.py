"""Applies one of torch's operations to what is known of its arguments."""

import functools
import inspect
import operator
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fx_passes._analysis.fake.cases import Case, Shapes, agreement, cases_of, first_run
from fx_passes._analysis.fake.dtypes import Options, likely_dtypes, loosened, promotion
from fx_passes._analysis.fake.run import FakeCall, LayerSkeleton, Operand, Setting, arranged, plain_run
from fx_passes._analysis.sizes.algebra import Expr, Symbol
from fx_passes._analysis.sizes.expressions import Condition, Size, is_size, renamed, substituted
from fx_passes._analysis.sizes.facts import Device, Dtypes, KnownType, SomeFloat, TensorFacts, leaves, mapped
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.sizes.torch_private import result_types
from fx_passes._graph.calls import TorchCall
from tensorlike._internal import signature_of

_CONSTANTS: tuple[type[object], ...] = (int, float, complex, str, type(None), type(...), SomeFloat, Dtypes)
_CONSTANTS += (Device, torch.device, torch.dtype, torch.layout, torch.memory_format)
_MOVES = {"cpu": Device("cpu"), "cuda": Device("cuda")}
_CASTS: tuple[torch.dtype, ...] = (torch.float64, torch.bfloat16, torch.float16, torch.float32)
_READS_DATA: frozenset[str] = frozenset(["item", "tolist", "numpy", "backward"])
_GIVE_NO_TENSOR = ("setitem", "contains", "index")


class Outcome(NamedTuple):
    """What is known of a call's result, or why its arguments cannot fit."""

    value: object = None  # None if fake tensors cannot tell
    problem: str | None = None
    equalities: tuple[Condition, ...] = ()  # that the sizes must meet for the call to succeed
    follows_weights: bool = False  # whether a result's dtype changes with that of the layer


class KnownCall(NamedTuple):
    """A node that calls torch, with what is known of each argument in place of the argument."""

    node: Node
    callee: TorchCall
    args: Sequence[object]
    kwargs: Mapping[str, object]

    @property
    def operands(self) -> list[TensorFacts]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, TensorFacts)]

    def can_run_fake(self) -> bool:
        """Whether fake tensors can stand in. Running `torch.manual_seed` or `torch.save` has real effects."""
        space, name = self.callee.space, self.callee.name
        others = [leaf for leaf in leaves((self.args, self.kwargs)) if not isinstance(leaf, TensorFacts)]
        if any(tensor.shape is None for tensor in self.operands):
            return False
        if not all(is_size(leaf) or isinstance(leaf, _CONSTANTS) for leaf in others):
            return False
        if space == "torch":
            return any("Tensor" in result for results in result_types(name) for result in results)
        return name not in _READS_DATA

    def reads_dtype_as_shape(self) -> bool:
        """Whether a dtype may decide the shape, as for an index that may be a mask, or `view(dtype)`."""
        rest = leaves((self.args[1:], self.kwargs))
        if self.callee.name.strip("_") in ("getitem", "index"):
            masks = {torch.bool, torch.uint8}
            return any(isinstance(part, TensorFacts) and part.dtypes.options & masks for part in rest)
        return self.callee.name == "view" and any(isinstance(part, (torch.dtype, Dtypes)) for part in rest)

    def gives_a_tensor(self) -> bool:
        """Whether the result is one tensor whatever the shapes, going by torch's schemas and annotations."""
        target, (space, name, _, _, layer), args = self.node.target, self.callee, self.args
        on_tensor = bool(args) and _is_tensor(args[0])
        if layer is not None:
            if getattr(layer, "return_indices", False) or not (on_tensor or list(layer.parameters())):
                return False
            return signature_of(type(layer).forward).return_annotation in (Tensor, "Tensor")
        if space == "operator":
            are_numbers = all(_is_tensor(a) or isinstance(a, (int, float, SomeFloat, Expr)) for a in args)
            is_arithmetic = hasattr(Tensor, f"__{name.rstrip('_')}__") and name not in _GIVE_NO_TENSOR
            is_lookup = on_tensor and target is operator.getitem
            return is_lookup or (are_numbers and any(map(_is_tensor, args)) and is_arithmetic)
        if (not on_tensor and space != "torch") or target is getattr:
            return False
        if inspect.isfunction(target):
            return on_tensor and signature_of(target).return_annotation in (Tensor, "Tensor")
        return space not in ("aten", "other") and result_types(name) == {("Tensor",)}


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorFacts) and value.kind is KnownType.TENSOR


class Operation:
    """One call, put into symbols and dtype variables of its own so that it equals other calls like it."""

    def __init__(self, known: KnownCall, symbols: Symbols) -> None:
        self._symbols = symbols
        node, callee, args, kwargs = known
        target = node.target if callee.layer is None else LayerSkeleton.of(callee.layer)
        if callee.space == "Tensor" and target in _MOVES:
            target, args, kwargs = "to", (args[0], _MOVES[callee.name]), {}
        elif callee.name == "to":
            args = [as_device(argument) for argument in args]
        kwargs = {name: as_device(value) if name == "device" else value for name, value in kwargs.items()}
        given = leaves((args, kwargs))
        devices = [as_device(leaf) for leaf in given if isinstance(leaf, (Device, torch.device))]
        self._tensors: list[TensorFacts] = known.operands
        self._destinations: set[str | None] = {place.kind for place in devices if isinstance(place, Device)}
        dims = [symbols.solver.simplified(size) for tensor in self._tensors for size in tensor.shape or ()]
        inner, outer = renamed(dims, [symbols.solver.simplified(leaf) for leaf in given if is_size(leaf)])
        self._inner: dict[Size, Size] = inner
        self._outer: dict[Symbol, Size] = outer
        limits = [inner[size] >= 0 for size in dims if size in inner]
        self._domain: tuple[Condition, ...] = tuple(dict.fromkeys(limits).keys() - {True})
        self._variables: dict[Dtypes, int] = {}
        self._call = FakeCall(target, mapped((args, kwargs), self._template), tuple(outer))

    def _template(self, value: object) -> object:
        if isinstance(value, (TensorFacts, Dtypes)):
            dtypes, shape = (value.dtypes, value.shape) if isinstance(value, TensorFacts) else (value, None)
            variable = self._variables.setdefault(dtypes, len(self._variables))
            return Operand(variable, mapped(shape, self._template))
        if isinstance(value, Expr):
            size = self._symbols.solver.simplified(value)
            return self._inner.get(size, size)
        return "cpu" if isinstance(value, (Device, torch.device)) else value

    def apply(self, proving: bool, autocast: bool, weights: Sequence[Tensor]) -> Outcome:
        """Works out the result. `weights` are those of the layer, if the call is of one."""
        options = tuple(loosened(dtypes.options, autocast) for dtypes in self._variables)
        found = self._cases(options)
        if isinstance(found, Outcome):
            return found
        setting, cases = found
        equalities = _agreed(cases).equalities
        if proving:
            cases = self._possible(cases_of(self._call, setting, self._domain, True) or ())
            cases = [case for case in cases if case.run.problem is None]
        if not cases:
            return Outcome()
        layout, shapes, _ = _agreed(cases)
        examples = tuple(tuple(case.example.items()) for case in (cases if proving else cases[:1]))
        promoted = functools.partial(promotion, self._call, options, examples, len(shapes), proving)
        if layout is None or promoted().changes_shapes:
            return Outcome()
        # Short of a proof, a layer may be moved before it is run.
        place = self._device(setting, cases[0], {w.device.type if proving else None for w in weights})
        tensors = [TensorFacts(KnownType.TENSOR, self._shape(shape), device=place) for shape in shapes]
        for tensor, possible, variable in zip(tensors, promoted().options, promoted().follows, strict=True):
            if variable is None or autocast:
                tensor.dtypes = Dtypes(loosened(possible, autocast)) if possible else Dtypes()
            else:
                tensor.dtypes, tensor.shares_dtypes = list(self._variables)[variable], True
        casts = _CASTS if proving and any(weight.is_floating_point() for weight in weights) else ()
        follows_weights = any(promoted(cast) != promoted() and all(promoted(cast).options) for cast in casts)
        equalities = tuple(substituted(equality, self._outer) for equality in equalities)
        return Outcome(arranged(layout, tensors), None, equalities, follows_weights)

    def _cases(self, options: Options) -> tuple[Setting, list[Case]] | Outcome:
        """The first dtypes with which the call can succeed, and the cases in which it does."""
        problems: list[str | None] = []
        seen: set[str | None] = set()
        for dtypes in likely_dtypes(options):
            first = first_run(self._call, Setting(dtypes))
            if problems and first.problem is not None and first.problem in seen:
                continue
            seen.add(first.problem)
            cases = cases_of(self._call, Setting(dtypes), self._domain, False)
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
        conditions = dict.fromkeys(condition for case in cases for condition in case.conditions)
        false = {c for c in conditions if self._symbols.solver.decide(substituted(c, self._outer)) is False}
        return [case for case in cases if false.isdisjoint(case.conditions)]

    def _shape(self, shape: tuple[Size | None, ...] | None) -> tuple[Size, ...] | None:
        if shape is None:
            return None
        sizes = [self._symbols.new() if size is None else substituted(size, self._outer) for size in shape]
        return tuple(1 if size in self._symbols.ones else size for size in sizes)

    def _device(self, setting: Setting, case: Case, others: set[str | None]) -> str | None:
        """Where the results are told to go, or else where the operands are, if the results follow them."""
        places = self._destinations or {tensor.device for tensor in self._tensors} | others
        if len(places) != 1 or None in places:
            return None
        if not self._destinations:
            run = plain_run(self._call, setting._replace(device="meta"), tuple(case.example.items()))
            if {output.device for output in run.outputs} != {"meta"}:
                return None
        return next(iter(places))


def _agreed(cases: Sequence[Case]) -> Shapes:
    return agreement(tuple((case.conditions, case.run) for case in cases))


def as_device(value: object) -> object:
    return Device(str(value).partition(":")[0]) if isinstance(value, (str, torch.device)) else value
