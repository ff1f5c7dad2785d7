"""Walks a graph once, with what is known of each value in place of the value."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fx_passes._analysis import scalars
from fx_passes._analysis.fake.operations import Operation, can_rehearse, gives_a_tensor, is_known
from fx_passes._analysis.guards import Guards, Scope
from fx_passes._analysis.memory import ELEMENTS, MEMBERS, SHAPES, Memory
from fx_passes._analysis.scalars import UNKNOWN
from fx_passes._analysis.settings import used_as_sizes
from fx_passes._analysis.sizes.expressions import Condition, Size
from fx_passes._analysis.sizes.facts import (
    FLOATS,
    Dtypes,
    Kind,
    SomeFloat,
    TensorFacts,
    leaves,
    mapped,
    token,
)
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.spec_check import CATEGORY, DEVICE, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._graph.calls import TorchCall, torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.guards import input_nodes, is_guard, is_unconditional, metadata_nodes
from fx_passes._live.facts import EQUALS, INSTANCE, NUMBER, SHAPE, Fact, fact_about, is_number
from fx_passes._live.places import Place
from fx_passes._live.state import module_place
from fx_passes._live.state_nodes import read_by, value_at, value_read_by
from tensorlike._internal import Origin, Pattern, _nodes

_DIVISIONS: tuple[Any, ...] = (
    operator.floordiv,
    operator.truediv,
    operator.mod,
    operator.pow,
    math.log,
    math.sqrt,
)
_ARITHMETIC: tuple[Any, ...] = (operator.add, operator.sub, operator.mul, operator.truediv)
_PASS_ANYTHING_ON = ("identity", "sequential")
_ATTRIBUTES = ("shape", "ndim", "dtype", "device")


@dataclasses.dataclass(frozen=True)
class Scenario:
    """What an analysis is for, and what it may take for granted.

    While `proving`, its facts hold at every size. Otherwise they hold for sizes from 2 up, but for those in
    `ones`. Without `checks`, it leaves out the guards that the level switch can turn off.
    """

    proving: bool = False
    checks: bool = True
    specs: Mapping[Node, Pattern] = dataclasses.field(default_factory=dict)
    run_lengths: Sequence[int] = ()
    ones: frozenset[Size] = frozenset()


@dataclasses.dataclass
class Reliance:
    """What the facts about one node rest on, besides those of its operands."""

    on_precision: bool = False  # no autocast, and the default dtype
    dtypes: tuple[str, ...] = ()  # of the module's tensors with these names
    devices: tuple[str, ...] = ()
    clauses: tuple[tuple[Node, int], ...] = ()  # that what these admit is a torch tensor
    facts: tuple[Fact, ...] = ()  # about the model's Python state
    facts_for_category: tuple[Fact, ...] = ()
    reads: frozenset[str] = frozenset()  # DTYPE, DEVICE and CATEGORY, if its value was computed from one


class Analysis:
    def __init__(self, module: GraphModule, scenario: Scenario) -> None:
        self.values: dict[Node, Any] = {}
        self.verdicts: dict[Node, Verdict] = {}
        self.problems: dict[Node, str] = {}  # of the operations whose arguments cannot fit
        self.equalities: dict[Node, tuple[Condition, ...]] = {}  # that an operation needs
        self.reliance: dict[Node, Reliance] = {}
        self.infallible: set[Node] = set()  # cannot raise, or only where an earlier node has
        self.symbols = Symbols(scenario.ones)
        self.judge = SpecChecker(self.symbols, scenario.proving, scenario.run_lengths)
        self.calls: dict[Node, TorchCall | None] = {
            node: torch_call(node, module) for node in module.graph.nodes
        }
        self._module = module
        self.scenario = scenario
        self._effects: dict[Node, Effect] = {node: effect_of(node, call) for node, call in self.calls.items()}
        self._memory = Memory(module, scenario.proving)
        self._guards = Guards(self.judge, self.symbols, input_nodes(module.graph))
        self._metadata: set[Node] = metadata_nodes(module.graph)
        self._sizes: set[Node] = used_as_sizes(self.calls, self._metadata)
        self._identities: dict[object, object] = {}
        self._derivations: dict[Node, object] = {}
        self._autocasts: set[Node] = set()
        self._regions = 0  # how often a context manager has changed what operations do
        self._spec_names: dict[str, Any] = {}
        self._exposed: set[Node] | None = self._exposed_to_change()
        needed = self._needed()
        for node in module.graph.nodes:
            self.reliance[node] = Reliance(reads=self._reads(node))
            value = self._visit(node) if node in needed else UNKNOWN
            self._follow_effects(node)
            self.values[node] = value = TensorFacts() if value is UNKNOWN else value
            self._memory.store(node, value)
            if self._reshapes_its_first_operand(node) and isinstance(value, TensorFacts):
                self._memory.store(node.all_input_nodes[0], dataclasses.replace(value, shares_dtypes=True))
        self.symbols.forget_numbers()

    def absorbs(self, node: Node, number: Node) -> bool:
        """Whether it is arithmetic with a floating tensor, whose dtype no kind of real number changes."""
        tensors = [
            value for value in map(self.values.get, node.all_input_nodes) if isinstance(value, TensorFacts)
        ]
        return (
            node.target in _ARITHMETIC
            and isinstance(self.values[number], SomeFloat)
            and any(tensor.dtypes.options <= FLOATS for tensor in tensors)
        )

    def _counts(self, node: Node) -> bool:
        return is_guard(node) and (self.scenario.checks or is_unconditional(node))

    def _needed(self) -> set[Node]:
        """A proof has no use for what no guard looks at."""
        needed: set[Node] = set()
        for node in reversed(self.calls):
            if is_guard(node):
                is_needed = self._counts(node)
            else:
                is_needed = self._effects[node] is Effect.RESHAPES or not needed.isdisjoint(node.users)
            if is_needed or not self.scenario.proving:
                needed.add(node)
        return needed

    def _exposed_to_change(self) -> set[Node] | None:
        """The operands of what may reshape the module's tensors for the next call; None if nothing may."""
        least = Effect.UNKNOWN if self.scenario.proving else Effect.RESHAPES
        changers = [node for node, effect in self._effects.items() if effect >= least]
        changers = [node for node in changers if any(map(self._memory.is_outside, node.all_input_nodes))]
        return {operand for node in changers for operand in node.all_input_nodes} if changers else None

    def _reads(self, node: Node) -> frozenset[str]:
        own = {DTYPE, DEVICE} & set(node.args[1:2]) if node.target is getattr else set()
        if DTYPE in own or getattr(node.target, "__name__", node.target) == "is_floating_point":
            own.add(CATEGORY)
        sources = [source for source in node.all_input_nodes if source in self._metadata]
        return frozenset(own).union(*(self.reliance[source].reads for source in sources))

    def _read(self, argument: Any) -> Any:
        return mapped(argument, lambda part: self._memory.read(part) if isinstance(part, Node) else part)

    def _token(self, argument: Any) -> object:
        """Numbers that are equal now need not stay so, and share a key only if they are computed alike."""

        def key(part: Any) -> Any:
            if not isinstance(part, Node):
                return part
            value = self._memory.read(part)
            holds_tensors = any(isinstance(leaf, TensorFacts) for leaf in leaves(value))
            return value if holds_tensors else self._derivations.get(part, part)

        return token(mapped(argument, key))

    def _visit(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._input(node)
        if node.op == "get_attr":
            self.infallible.add(node)
            return self._state(node)
        if (found := read_by(node)) is not None:
            self.infallible.add(node)
            return self._setting(node, found[1], value_read_by(node))
        if is_guard(node):
            value, verdict = self._guards.visit(node, self._read, self._token)
            verdict.reads |= self.reliance[node].reads
            self.verdicts[node] = verdict
            return value
        args, kwargs = self._read((node.args, node.kwargs))
        if node.op == "output":
            return args[0]
        if node.target is _nodes.bound:
            size = args[0].size(args[1]) if isinstance(args[0], Scope) else None
            if size is not None:
                self.infallible.add(node)
            return UNKNOWN if size is None else size
        try:
            value = self._python(node, args, kwargs)
        except (ArithmeticError, IndexError) as error:
            self.problems[node] = str(error)
            return UNKNOWN
        except (TypeError, ValueError):
            return UNKNOWN
        may_divide_by_zero = not all(type(a) in (int, float) for a in args[-1:]) and node.target in _DIVISIONS
        if value is not UNKNOWN and not isinstance(value, TensorFacts) and not may_divide_by_zero:
            self.infallible.add(node)
        is_new = value is UNKNOWN
        value = self._operation(node, args, kwargs) if is_new else value
        if not self._is_repeatable(node):
            return value
        key = (node.target, self._token((node.args, node.kwargs)), self._regions)
        if not isinstance(value, TensorFacts):
            self._derivations[node] = self._identities.setdefault(key, object())
        else:
            if key in self._identities:
                self.infallible.add(node)
            identity = self._identities.setdefault(key, value.identity)
            value.identity = identity if is_new or node in self._metadata else value.identity
        return value

    def _is_repeatable(self, node: Node) -> bool:
        call = self.calls[node]
        is_simple = node.target is getattr or (
            call is not None and (call.space == "operator" or call.name in ("all", "any"))
        )
        compares_objects = node.target in (operator.is_, operator.is_not)
        return (
            (is_simple or node in self._metadata)
            and self._effects[node] is Effect.NONE
            and not compares_objects
        )

    def _input(self, node: Node) -> Any:
        if node.type is float and not self.scenario.proving:
            return SomeFloat()
        facts = TensorFacts()
        facts.dtypes.source = node
        if node in self.scenario.specs:
            origin, verdict = Origin(str(node.target)), Verdict()
            subject = GuardedValue(facts, origin, node, None, None, True)
            self._spec_names = self.judge.pattern(
                subject, self.scenario.specs[node], self._spec_names, verdict
            )
            if verdict.problems:
                self.problems[node] = verdict.problems[0][1]
        return facts

    def _state(self, node: Node) -> Any:
        path = str(node.target)
        tensor = value_at(module_place(path), operator.attrgetter(path)(self._module))
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            return UNKNOWN
        if self._exposed is not None and (node in self._exposed or type(tensor) is not nn.Parameter):
            return UNKNOWN
        self.reliance[node].dtypes = self.reliance[node].devices = (path,)
        self.reliance[node].facts = (fact_about(module_place(path), SHAPE, tensor),)
        device = tensor.device.type if self.scenario.proving else None  # it may be moved before it is run
        return TensorFacts(Kind.TENSOR, tuple(tensor.shape), Dtypes(frozenset([tensor.dtype])), device=device)

    def _setting(self, node: Node, place: Place, value: Any) -> Any:
        """A number, a tensor or an object that the graph reads from the model."""
        reliance, proving = self.reliance[node], self.scenario.proving
        if isinstance(value, Tensor):
            reliance.facts = (Fact(place, INSTANCE, Tensor),)
            if proving or self._exposed is not None:
                return TensorFacts(Kind.TENSOR)
            return TensorFacts(Kind.TENSOR, tuple(value.shape), Dtypes(frozenset([value.dtype])))
        if not is_number(value):
            return UNKNOWN
        is_whole = isinstance(value, numbers.Integral)
        if node in self._sizes:
            reliance.facts = (fact_about(place, EQUALS, value),)
            return int(value) if is_whole else float(value)
        kind = numbers.Integral if is_whole else float if isinstance(value, float) else type(value)
        reliance.facts = (fact_about(place, NUMBER, value),)
        reliance.facts_for_category = (Fact(place, INSTANCE, kind),)
        return SomeFloat(is_whole)

    def _python(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A read of metadata or of a container's member, or arithmetic on sizes."""
        first, is_attribute = args[0] if args else None, node.target is getattr and len(args) == 2
        if node.op == "call_module":
            return UNKNOWN
        if not isinstance(first, TensorFacts):
            return UNKNOWN if kwargs else scalars.computed(node.target, args)
        name = str(args[1] if is_attribute else getattr(node.target, "__name__", node.target))
        is_read = node.target is len or self.calls[node] is not None
        if is_read and is_attribute == (name in _ATTRIBUTES):
            value = scalars.metadata(name, first, () if is_attribute else args[1:], kwargs)
            if value is not UNKNOWN and (name in ("shape", "ndim") or self._are_tensors(node, [first])):
                return value
        is_lookup = is_attribute or (node.target is operator.getitem and type(args[1]) in (int, str))
        if is_lookup and first.kind < Kind.ARRAY:
            member = first.member("getattr" if is_attribute else "getitem", args[1])
            member.dtypes.source = member.dtypes.source or node
            return member
        return UNKNOWN

    def _are_tensors(self, node: Node, operands: Sequence[TensorFacts]) -> bool:
        """A guard admits any library's arrays. A proof by torch's rules needs it to admit torch's alone."""
        if any(met.library not in (None, "torch") for facts in operands for met in facts.met):
            return False
        vouchers = [facts.voucher for facts in operands if facts.kind is not Kind.TENSOR]
        self.reliance[node].clauses = tuple(voucher for voucher in vouchers if voucher is not None)
        return not self.scenario.proving or None not in vouchers

    def _operation(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self.calls[node]
        if call is None:
            return TensorFacts()
        if self._follows_torchs_rules(node, call, args, kwargs):
            value = self._rehearsed(node, call, args, kwargs)
            if value is not None:
                return value
        return TensorFacts(Kind.TENSOR if gives_a_tensor(node, call, args, self._module) else Kind.ANYTHING)

    def _follows_torchs_rules(
        self, node: Node, call: TorchCall, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> bool:
        if not (is_known((args, kwargs)) and can_rehearse(call)):
            return False
        if self.scenario.proving and _reads_dtype_as_shape(call, args, kwargs):
            return False
        if call.space not in ("operator", "Tensor") and call.name not in _PASS_ANYTHING_ON:
            return True  # it would reject another library's array
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, TensorFacts)]
        joins_containers = call.space == "operator" and isinstance(args[0], (tuple, list))
        return bool(operands) and not joins_containers and self._are_tensors(node, operands)

    def _rehearsed(self, node: Node, call: TorchCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        weights: dict[str, Tensor] = {}
        if call.space == "nn":
            layer, path = self._module.get_submodule(str(node.target)), str(node.target)
            weights = {**dict(layer.named_parameters(path)), **dict(layer.named_buffers(path))}
        proving, devices = self.scenario.proving, {weight.device.type for weight in weights.values()}
        if any(type(weight) not in (Tensor, nn.Parameter) for weight in weights.values()):
            return None
        outcome = Operation(node, call, args, kwargs, self._module, self.symbols).apply(
            proving,
            bool(self._autocasts),
            list(weights.values()),
            devices.pop() if proving and len(devices) == 1 else None,
        )
        if outcome.problem is not None:
            self.problems[node] = outcome.problem
        reliance = self.reliance[node]
        reliance.on_precision, reliance.devices = True, tuple(weights)
        reliance.dtypes = tuple(weights) if outcome.follows_weights else ()
        # No proof rests on a fake kernel's rejecting what the real one might accept.
        if not proving:
            self.equalities[node] = tuple(map(self.symbols.knowledge.simplified, outcome.equalities))
            for equality in outcome.equalities:
                self.symbols.knowledge.learn(equality)
        return outcome.value

    def _reshapes_its_first_operand(self, node: Node) -> bool:
        call = self.calls[node]
        return self._effects[node] is Effect.RESHAPES and call is not None and call.name.endswith("_")

    def _follow_effects(self, node: Node) -> None:
        effect, call, operands = self._effects[node], self.calls[node], node.all_input_nodes
        name = str(getattr(node.target, "__name__", ""))
        if ("autocast" in name or node.target is torch.set_default_dtype) and not name.startswith(
            ("is_", "get_")
        ):
            self._autocasts.add(node)
        elif node.target == "__exit__":
            self._autocasts.discard(operands[0])
        self._regions += node.target in ("__enter__", "__exit__") or isinstance(node.target, type)
        if effect is Effect.RESHAPES or (effect is Effect.UNKNOWN and self.scenario.proving):
            self._memory.change(operands, SHAPES, outside_too=effect is Effect.UNKNOWN)
        elif (
            call is not None and call.space in ("Tensor", "operator") and self._may_change_members(node, call)
        ):
            self._memory.change(operands[:1], MEMBERS, outside_too=False)
        if effect is Effect.WRITES and self.scenario.proving:
            self._memory.change(operands, ELEMENTS, outside_too=node.op == "call_module")

    def _may_change_members(self, node: Node, call: TorchCall) -> bool:
        """A method with the name of a tensor's may be a container's, such as a batch's `to`."""
        receiver = self._read(call.args[0])
        is_tensor = isinstance(receiver, TensorFacts) and receiver.kind >= Kind.ARRAY
        is_method = node.op == "call_method" and not self._is_repeatable(node) and self.scenario.proving
        return not is_tensor and (is_method or self._effects[node] is Effect.WRITES)


def _reads_dtype_as_shape(call: TorchCall, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """An index may turn out to be a mask, and `view(dtype)` changes sizes with the width of the elements."""
    rest = leaves((args[1:], kwargs))
    if call.name.strip("_") in ("getitem", "index"):
        masks = {torch.bool, torch.uint8}
        return any(isinstance(part, TensorFacts) and part.dtypes.options & masks for part in rest)
    return call.name == "view" and any(isinstance(part, (torch.dtype, Dtypes)) for part in rest)
