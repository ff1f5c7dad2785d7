"""Judges one call of torch, of Python or of another library, as the stock tracer would make it."""

import ast

import torch

from fx_passes._fix.kinds import MEASURING_METHODS
from fx_passes._fix.names import is_torch_operation
from fx_passes._fix.program import libraries
from fx_passes._fix.program.held import FOREIGN, INPUT, Held, Proxied, Sure
from fx_passes._fix.syntax import method_name
from fx_passes._graph.operations import Measure, Traits, traits_of

_TYPE_TESTS: set[str] = {f"builtins.{name}" for name in ("callable", "hasattr", "id", "isinstance", "type")}
_TEXTS: set[str] = {f"builtins.{name}" for name in ("format", "hash", "repr", "str")}
_CONVERSIONS: set[str] = {f"builtins.{name}" for name in ("float", "int", "len", "range", "round")}
_HIGHER_ORDER = ("builtins.map", "builtins.filter", "builtins.sorted", "functools.", "itertools.")
_OF_TENSORS_ALONE: frozenset[str] = frozenset(dir(torch.Tensor)).difference(*map(dir, (str, dict, list, int)))


class OutsideCall:
    """`names` are what may be called; none for a method of a tensor or of a plain container."""

    def __init__(
        self, call: ast.Call, names: list[str], receiver: Held, given: dict[ast.expr, Held], is_used: bool
    ) -> None:
        self._call = call
        self._names = names
        self._receiver = receiver
        self._is_used = is_used
        self.arguments: Held = Held.of_all(list(given.values()))
        self._first: Held = given[call.args[0]] if call.args else Held()
        self._traced: Proxied = max(receiver.traced, self.arguments.traced)
        self._method: str = method_name(call)
        self._layers: list[str] = [name.rpartition(".")[2][:-2] for name in names if name.endswith("()")]
        self._functions: list[str] = [
            name for name in names if "()" not in name and not libraries.is_layer(name.rpartition(".")[0])
        ]
        self._operations: list[str] = [name.rpartition(".")[2] for name in self._functions]
        self._operations += [] if self._functions or self._layers else [self._method]
        self._traits: list[Traits] = [traits_of(name) for name in self._operations]

    def problem(self) -> str | None:
        """What the graph would lose, with `{}` in place of the call."""
        call, names = self._call, self._names
        if not all(map(libraries.is_vouched_for, names)) or self._method in ("sample", "sample_n"):
            return "would run {} only once, or may lose what it does"
        if any(each.draws for each in self._traits) and self._traced is not Proxied.ALWAYS:
            return "would draw {} once and for all"
        constants = (getattr(each, "value", None) for each in call.args)
        if "builtins.getattr" in names and "training" in constants:
            return "would freeze {}"
        words = {word.arg: word.value for word in call.keywords}
        is_in_place = any(each.is_in_place for each in self._traits)
        is_in_place |= getattr(words.get("inplace"), "value", None) is True
        subject = self._first if self._functions else self._receiver
        is_recorded = self._is_used and subject.traced is Proxied.ALWAYS
        assigns = "out" in words or "setattr" in self._operations or "delattr" in self._operations
        if assigns or (is_in_place and not is_recorded):
            return "may lose the change that {} makes"
        return None

    def asks_a_proxy(self) -> bool:
        """Whether Python answers for the Proxy, and not for what it stands for."""
        names = set(self._names)
        has_default = "builtins.getattr" in names and len(self._call.args) > 2
        is_test = has_default or "torch.is_tensor" in names or names & _TYPE_TESTS
        is_lookup = self._method == "get" and not self._receiver.traced
        return bool(self._first.traced and (is_test or is_lookup or names & _TEXTS))

    def mutated(self) -> ast.expr | None:
        """The container, module or iterator that the call changes."""
        match self._call:
            case ast.Call(_, [ast.Name() | ast.Attribute() as first, *_]) if "builtins.next" in self._names:
                return first
            case ast.Call(ast.Attribute(owner, method)) if method in libraries.MUTATORS:
                is_a_tensors = self._is_used and method in ("add", "sort")
                return None if self._functions or self._layers or is_a_tensors else owner
        return None

    def calls_back(self) -> bool:
        """Whether it may call a function that it is given."""
        return any(n.startswith(_HIGHER_ORDER) or not libraries.is_vouched_for(n) for n in self._names)

    def sure(self) -> Sure:
        names, first = self._names, self._first.sure
        if not names and self._method == "get" and self._receiver.sure is Sure.INPUT:
            return Sure.INPUT
        if not names:
            if not (self._receiver.sure and self._method in _OF_TENSORS_ALONE):
                return Sure.NOTHING
            return Sure.MEASURE if self._method in MEASURING_METHODS else max(self._receiver.sure, Sure.DATA)
        if names == ["builtins.len"]:
            return first if first is Sure.MEASURE else Sure.NOTHING
        if not all(is_torch_operation(name) or libraries.is_layer(name.removesuffix("()")) for name in names):
            return Sure.NOTHING
        return Sure.MEASURE if first and MEASURING_METHODS.intersection(self._operations) else first

    def result(self) -> Held:
        """What the call gives. Among its holders, INPUT stands for the arguments."""
        is_pythons = any(name.startswith(("math.", "numpy.", *_CONVERSIONS)) for name in self._functions)
        if is_pythons or any(each.measure is Measure.RANK for each in self._traits):  # a guard may fix it
            return Held(min(self._traced, Proxied.MAYBE))
        if self._operations and MEASURING_METHODS.issuperset(self._operations):
            return Held(self._traced)
        if self._functions and all(map(libraries.passes_on, self._names)):
            is_collection = any(map(libraries.CONTAINERS.fullmatch, self._names))
            return self.arguments._replace(holders=frozenset({INPUT}), is_collection=is_collection)
        if {"builtins.max", "builtins.min", "builtins.getattr"}.intersection(self._names):
            return self.arguments.item()._replace(holders=frozenset({INPUT}))
        layers = [traits_of(name.lower(), is_layer=True) for name in self._layers]
        is_new = all(each.allocates for each in layers + self._traits)
        holders = frozenset({FOREIGN} if not self._traced else () if is_new else {INPUT})
        return Held(max(self._traced, Proxied.MAYBE) if self._layers else self._traced, holders)
