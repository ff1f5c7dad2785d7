"""Walks a graph once, with what is known of each value in place of the value."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fx_passes._analysis import scalars
from fx_passes._analysis.fake.operations import KnownCall, Operation
from fx_passes._analysis.guards import GuardChecker, MatchResult
from fx_passes._analysis.memory import ELEMENTS, MEMBERS, SHAPES, Memory
from fx_passes._analysis.model_values import ModelValues, ProofReliance
from fx_passes._analysis.scalars import UNKNOWN
from fx_passes._analysis.shape_match import BoundSizes
from fx_passes._analysis.sizes.expressions import Condition, Size
from fx_passes._analysis.sizes.facts import FLOATS, KnownType, SomeFloat, TensorFacts, leaves, mapped, token
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.spec_check import CATEGORY, DEVICE, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.effects import Effect
from fx_passes._graph.guard_nodes import GuardNode, views_in
from fx_passes._graph.nodes import input_nodes, is_tensor_attribute, metadata_nodes, name_read, target_name
from fx_passes._live.state_nodes import read_by
from tensorlike._internal import Origin, Pattern

_PARTIAL: list[object] = [operator.floordiv, operator.truediv, operator.mod, operator.pow]
_PARTIAL += [math.log, math.sqrt]
_ARITHMETIC: list[object] = [operator.add, operator.sub, operator.mul, operator.truediv]
_PASS_ANYTHING_ON = ("identity", "sequential")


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


class Analysis:
    """What is known of each node's value, and each guard's verdict, in one scenario."""

    def __init__(self, module: GraphModule, scenario: Scenario) -> None:
        self.scenario = scenario
        self.values: dict[Node, object] = {}
        self.verdicts: dict[Node, Verdict] = {}
        self.problems: dict[Node, str] = {}  # of the operations whose arguments cannot fit
        self.equalities: dict[Node, tuple[Condition, ...]] = {}  # that an operation needs
        self.reliance: dict[Node, ProofReliance] = {}
        self.infallible: set[Node] = set()  # cannot raise, or only where an earlier node has
        self.symbols = Symbols(scenario.ones)
        self.checker = SpecChecker(self.symbols, scenario.proving, scenario.run_lengths)
        self.guards: dict[Node, GuardNode] = views_in(module.graph)
        self._memory = Memory(module, scenario.proving)
        self.calls: dict[Node, TorchCall | None] = self._memory.calls
        self._effects: dict[Node, Effect] = self._memory.effects
        self._guard_checker = GuardChecker(self.checker, self._memory, input_nodes(module.graph))
        self._metadata: set[Node] = metadata_nodes(module.graph)
        self._model = ModelValues(module, self._memory, self._metadata)
        self._identities: dict[object, object] = {}
        self._derivations: dict[Node, object] = {}
        self._autocasts: set[Node] = set()
        self._regions = 0  # how often a context manager has changed what operations do
        self._spec_names: BoundSizes = {}
        needed = self._needed()
        for node in module.graph.nodes:
            self.reliance[node] = ProofReliance(reads=self._reads(node))
            value = self._visit(node) if node in needed else UNKNOWN
            self._follow_effects(node)
            self.values[node] = value = TensorFacts() if value is UNKNOWN else value
            self._memory.store(node, value)
            if self._reshapes_its_first_operand(node) and isinstance(value, TensorFacts):
                self._memory.store(node.all_input_nodes[0], dataclasses.replace(value, shares_dtypes=True))
        self.symbols.forget_numbers()

    def absorbs(self, node: Node, number: Node) -> bool:
        """Whether `node` does arithmetic on `number` and a floating tensor, whose dtype then stays."""
        operands = map(self.values.get, node.all_input_nodes)
        return (
            node.target in _ARITHMETIC
            and isinstance(self.values[number], SomeFloat)
            and any(isinstance(value, TensorFacts) and value.dtypes.options <= FLOATS for value in operands)
        )

    def _needed(self) -> set[Node]:
        """The nodes to visit. A proof has no use for what no guard looks at."""
        needed: set[Node] = set()
        for node in reversed(self.calls):
            if node in self.guards:
                is_needed = self.scenario.checks or self.guards[node].is_unconditional
            else:
                is_needed = self._effects[node] is Effect.RESHAPES or not needed.isdisjoint(node.users)
            if is_needed or not self.scenario.proving:
                needed.add(node)
        return needed

    def _reads(self, node: Node) -> frozenset[str]:
        own = {DTYPE, DEVICE} & set(node.args[1:2]) if node.target is getattr else set()
        if DTYPE in own or target_name(node) == "is_floating_point":
            own.add(CATEGORY)
        sources = [source for source in node.all_input_nodes if source in self._metadata]
        return frozenset(own).union(*(self.reliance[source].reads for source in sources))

    def _token(self, argument: object) -> object:
        """A key for an argument. Numbers that are equal now need not stay so, unless computed alike."""

        def key(part: object) -> object:
            if not isinstance(part, Node):
                return part
            value = self._memory.read(part)
            holds_tensors = any(isinstance(leaf, TensorFacts) for leaf in leaves(value))
            return value if holds_tensors else self._derivations.get(part, part)

        return token(mapped(argument, key))

    def _visit(self, node: Node) -> object:
        if node.op == "placeholder":
            return self._input(node)
        if node.op == "get_attr":
            self.infallible.add(node)
            return self._model.attribute(node, self.reliance[node])
        if (found := read_by(node)) is not None:
            self.infallible.add(node)
            return self._model.setting(node, found[1], self.reliance[node])
        if node in self.guards:
            value, verdict = self._guard_checker.visit(self.guards[node], self._token)
            verdict.reads |= self.reliance[node].reads
            self.verdicts[node] = verdict
            return value
        args, kwargs = self._memory.read((node.args, node.kwargs))
        if node.op == "output":
            return args[0]
        if (read := name_read(node)) is not None:
            size = args[0].size(read.name) if isinstance(args[0], MatchResult) else None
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
        may_raise = node.target in _PARTIAL and not all(type(a) in (int, float) for a in args[-1:])
        if value is not UNKNOWN and not isinstance(value, TensorFacts) and not may_raise:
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
        """Whether another node that does the same to the same values surely gives the same."""
        if self._effects[node] is not Effect.NONE or node.target in (operator.is_, operator.is_not):
            return False
        call = self.calls[node]
        is_simple = call is not None and (call.space == "operator" or call.name in ("all", "any"))
        return is_simple or node.target is getattr or node in self._metadata

    def _input(self, node: Node) -> object:
        if node.type is float and not self.scenario.proving:
            return SomeFloat()
        facts = TensorFacts()
        facts.dtypes.source = node
        if node in self.scenario.specs:
            verdict = Verdict()
            guarded = GuardedValue(facts, verdict, Origin(str(node.target)), node, None, None, True)
            self._spec_names = self.checker.check(guarded, self.scenario.specs[node], self._spec_names)
            if verdict.problems:
                self.problems[node] = verdict.problems[0][1]
        return facts

    def _python(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The value of a read of metadata or of a container's member, or of arithmetic on sizes."""
        first, is_attribute = args[0] if args else None, node.target is getattr and len(args) == 2
        if node.op == "call_module":
            return UNKNOWN
        if not isinstance(first, TensorFacts):
            return UNKNOWN if kwargs else scalars.computed(node.target, args)
        name = str(args[1]) if is_attribute else target_name(node)
        is_read = node.target is len or self.calls[node] is not None
        if is_read and is_attribute == is_tensor_attribute(name):
            value = scalars.metadata(name, first, () if is_attribute else args[1:], kwargs)
            if value is not UNKNOWN and (name in ("shape", "ndim") or self._are_tensors(node, [first])):
                return value
        is_lookup = is_attribute or (node.target is operator.getitem and type(args[1]) in (int, str))
        if is_lookup and first.kind < KnownType.ARRAY:
            member = first.member("getattr" if is_attribute else "getitem", args[1])
            member.dtypes.source = member.dtypes.source or node
            return member
        return UNKNOWN

    def _are_tensors(self, node: Node, operands: Sequence[TensorFacts]) -> bool:
        """Whether the operands are torch's. A guard admits any library's arrays, so a proof narrows it."""
        if any(met.library not in (None, "torch") for facts in operands for met in facts.met):
            return False
        guards = [facts.guarded_by for facts in operands if facts.kind is not KnownType.TENSOR]
        self.reliance[node].clauses = tuple(guard for guard in guards if guard is not None)
        return not self.scenario.proving or None not in guards

    def _operation(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if (callee := self.calls[node]) is None:
            return TensorFacts()
        call = KnownCall(node, callee, args, kwargs)
        if self._follows_torchs_rules(call) and (value := self._run_fake(call)) is not None:
            return value
        return TensorFacts(KnownType.TENSOR if call.gives_a_tensor() else KnownType.ANYTHING)

    def _follows_torchs_rules(self, call: KnownCall) -> bool:
        if not call.can_run_fake() or (self.scenario.proving and call.reads_dtype_as_shape()):
            return False
        if call.callee.space not in ("operator", "Tensor") and call.callee.name not in _PASS_ANYTHING_ON:
            return True  # it would reject another library's array
        joins_containers = call.callee.space == "operator" and isinstance(call.args[0], (tuple, list))
        return bool(call.operands) and not joins_containers and self._are_tensors(call.node, call.operands)

    def _run_fake(self, call: KnownCall) -> object:
        """The result of the call; None if fake tensors cannot tell."""
        node, layer, proving = call.node, call.callee.layer, self.scenario.proving
        path = str(node.target)
        weights = {} if layer is None else dict([*layer.named_parameters(path), *layer.named_buffers(path)])
        if any(type(weight) not in (Tensor, nn.Parameter) for weight in weights.values()):
            return None
        outcome = Operation(call, self.symbols).apply(proving, bool(self._autocasts), list(weights.values()))
        if outcome.problem is not None:
            self.problems[node] = outcome.problem
        reliance = self.reliance[node]
        reliance.on_precision, reliance.devices = True, tuple(weights)
        reliance.dtypes = tuple(weights) if outcome.follows_weights else ()
        # No proof rests on a fake kernel's rejecting what the real one might accept.
        if not proving:
            self.equalities[node] = tuple(self.symbols.solver.simplified(each) for each in outcome.equalities)
            for equality in outcome.equalities:
                self.symbols.solver.learn(equality)
        return outcome.value

    def _reshapes_its_first_operand(self, node: Node) -> bool:
        call = self.calls[node]
        return self._effects[node] is Effect.RESHAPES and call is not None and call.name.endswith("_")

    def _follow_effects(self, node: Node) -> None:
        effect, call, operands = self._effects[node], self.calls[node], node.all_input_nodes
        name = str(getattr(node.target, "__name__", ""))
        sets_precision = "autocast" in name and not name.startswith(("is_", "get_"))
        if sets_precision or node.target is torch.set_default_dtype:
            self._autocasts.add(node)
        elif node.target == "__exit__":
            self._autocasts.discard(operands[0])
        self._regions += node.target in ("__enter__", "__exit__") or isinstance(node.target, type)
        if effect is Effect.RESHAPES or (effect is Effect.UNKNOWN and self.scenario.proving):
            self._memory.change(operands, SHAPES, outside_too=effect is Effect.UNKNOWN)
        elif call and call.space in ("Tensor", "operator") and self._may_change_members(node, call):
            self._memory.change(operands[:1], MEMBERS, outside_too=False)
        if effect is Effect.WRITES and self.scenario.proving:
            self._memory.change(operands, ELEMENTS, outside_too=node.op == "call_module")

    def _may_change_members(self, node: Node, call: TorchCall) -> bool:
        """Whether the receiver may be a container that the call changes, as a batch's `to` may."""
        receiver = self._memory.read(call.args[0])
        is_tensor = isinstance(receiver, TensorFacts) and receiver.kind >= KnownType.ARRAY
        is_method = node.op == "call_method" and not self._is_repeatable(node) and self.scenario.proving
        return not is_tensor and (is_method or self._effects[node] is Effect.WRITES)
