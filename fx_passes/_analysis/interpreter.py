"""Walks a graph and its blocks, with what is known of each value in place of the value."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule, Node

from fx_passes._analysis.evaluation import Evaluator
from fx_passes._analysis.flow import Flow
from fx_passes._analysis.guards import GuardChecker, MatchResult
from fx_passes._analysis.knowledge import Tests
from fx_passes._analysis.memory import ELEMENTS, MEMBERS, SHAPES, Memory
from fx_passes._analysis.model_values import ModelValues, ProofReliance
from fx_passes._analysis.scalars import UNKNOWN
from fx_passes._analysis.shape_match import BoundSizes
from fx_passes._analysis.sizes.expressions import Size
from fx_passes._analysis.sizes.facts import (
    FLOATS,
    Items,
    KnownType,
    Rows,
    SomeFloat,
    TensorFacts,
    leaves,
    mapped,
    token,
)
from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.spec_check import CATEGORY, DEVICE, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._analysis.visits import Visit, merged_value, merged_verdict
from fx_passes._graph.blocks import Block, Control
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.effects import Effect
from fx_passes._graph.guard_nodes import GuardNode, Require, view
from fx_passes._graph.nodes import input_nodes, metadata_nodes, name_read, target_name
from fx_passes._graph.wiring import Wiring
from fx_passes._live.state_nodes import read_by
from tensorlike._internal import Origin, Pattern

_ARITHMETIC: list[object] = [operator.add, operator.sub, operator.mul, operator.truediv]


@dataclasses.dataclass(frozen=True)
class Scenario:
    """What an analysis is for, and what it may take for granted.

    While `proving`, its facts hold at every size. Otherwise they hold for sizes from 2 up, but for those in
    `ones`. Without `checks`, it leaves out the guards that the level switch can turn off. Of each branch in
    `choices` it follows only that side.
    """

    proving: bool = False
    checks: bool = True
    specs: Mapping[Node, Pattern] = dataclasses.field(default_factory=dict)
    run_lengths: Sequence[int] = ()
    ones: frozenset[Size] = frozenset()
    choices: Mapping[Node, bool] = dataclasses.field(default_factory=dict)


class Analysis:
    """What is known of each node's value, and each guard's verdict, in one scenario.

    `values` and `verdicts` hold on every path that leads to a node, and `visits` has each path's own.
    """

    def __init__(self, module: GraphModule, scenario: Scenario) -> None:
        self.scenario = scenario
        self.symbols = Symbols(scenario.ones, 0 if scenario.proving else 2)
        self.checker = SpecChecker(self.symbols, scenario.proving, scenario.run_lengths)
        self._memory = Memory(module, scenario.proving)
        self.wiring: Wiring = self._memory.wiring
        self.calls: dict[Node, TorchCall | None] = self._memory.calls
        self.guards: dict[Node, GuardNode] = {n: found for n in self.calls if (found := view(n)) is not None}
        self._latest: dict[Node, object] = {}
        self._effects: dict[Node, Effect] = self._memory.effects
        self._guard_checker = GuardChecker(self.checker, self._memory, input_nodes(module.graph))
        self._metadata: set[Node] = metadata_nodes(module.graph)
        self.reliance: dict[Node, ProofReliance] = {node: ProofReliance() for node in self.calls}
        for node, reliance in self.reliance.items():
            reliance.reads = self._reads(node)
        self._model = ModelValues(self._memory, self._metadata)
        self._evaluator = Evaluator(self.symbols, self._memory, self.reliance)
        self._tests = Tests(self.checker, scenario.proving)
        self._flow = Flow(self.symbols, self._memory, self._tests, scenario.choices, self._enter)
        self._derivations: dict[Node, object] = {}
        self._regions = 0  # how often a context manager has changed what operations do
        self._spec_names: BoundSizes = {}
        self._needed: set[Node] = self._needed_by_guards() if scenario.proving else set(self.calls)
        for node in module.graph.nodes:
            self._visit(node)
        self.visits: dict[Node, list[Visit]] = {node: [] for node in self.calls}
        for visit in self._flow.visits:
            self.visits[visit.node].append(visit)
        self.lossy: list[Node] = list(self._flow.lossy)  # the branches at which a choice would tell more
        self.verdicts: dict[Node, Verdict] = {
            node: merged_verdict(self.visits[node]) for node in self.guards if node in self._needed
        }
        # These cannot raise, or only where an earlier node has.
        self.infallible: set[Node] = {
            n for n, own in self.visits.items() if all(v.is_infallible for v in own)
        }
        self.symbols.forget_numbers()

    @functools.cached_property
    def values(self) -> dict[Node, object]:
        visits = self.visits.items()
        return {node: merged_value(own, self.symbols) if own else TensorFacts() for node, own in visits}

    def inferred(self, node: Node) -> Inferred:
        own = self.visits[node]
        with self.symbols.using(own[0].solver if len(own) == 1 else self.symbols.solver):
            return self.symbols.inferred(None if node in self.guards else self.values[node])

    def absorbs(self, node: Node, number: Node) -> bool:
        """Whether `node` does arithmetic on `number` and a floating tensor, whose dtype then stays."""
        operands = map(self.values.get, node.all_input_nodes)
        return (
            node.target in _ARITHMETIC
            and isinstance(self.values[number], SomeFloat)
            and any(isinstance(value, TensorFacts) and value.dtypes.options <= FLOATS for value in operands)
        )

    def _needed_by_guards(self) -> set[Node]:
        """The nodes to visit for a proof, which has no use for what no guard looks at."""
        guards = [n for n, guard in self.guards.items() if self.scenario.checks or guard.is_unconditional]
        reshaping = [node for node, effect in self._effects.items() if effect is Effect.RESHAPES]
        needed = self.wiring.ancestors([*guards, *reshaping, *self.wiring.controls])
        return needed - (self.guards.keys() - guards)

    def _reads(self, node: Node) -> frozenset[str]:
        own = {DTYPE, DEVICE} & set(node.args[1:2]) if node.target is getattr else set()
        if DTYPE in own or target_name(node) == "is_floating_point":
            own.add(CATEGORY)
        sources = [source for source in self.wiring.sources(node) if source in self._metadata]
        return frozenset(own).union(*(self.reliance[source].reads for source in sources))

    def _token(self, argument: object) -> object:
        """A key for an argument. Numbers that are equal now need not stay so, unless computed alike."""

        def key(part: object) -> object:
            if not isinstance(part, Node):
                return part
            value = self._memory.read(part)
            holds_tensors = any(isinstance(leaf, (TensorFacts, Rows)) for leaf in leaves(value))
            return value if holds_tensors else self._derivations[part]

        return token(mapped(argument, key))

    def _enter(self, block: Block, inputs: Sequence[object]) -> None:
        self._guard_checker.enter(block.graph)
        for node, value in zip(block.inputs, inputs, strict=True):
            self._memory.store(node, value)
        for node in block.graph.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        flow = self._flow
        known, self._derivations[node] = flow.known, object()
        operands = {source: self._latest[source] for source in node.all_input_nodes}
        visit = Visit(node, known.path, tuple(flow.chosen), known.solver, operands)
        if node in self.wiring.controls:
            value = self._through(self.wiring.controls[node])
        elif node in self.wiring.links or (node.op == "placeholder" and node.graph in self.wiring.parents):
            value = self._handed_on(visit)
        else:
            value = self._value(visit) if node in self._needed else UNKNOWN
            self._follow_effects(node)
        self._latest[node] = visit.value = value = TensorFacts() if value is UNKNOWN else value
        self._memory.store(node, value)
        if self._reshapes_its_first_operand(node) and isinstance(value, TensorFacts):
            self._memory.store(node.all_input_nodes[0], dataclasses.replace(value, shares_dtypes=True))
        flow.note(visit, is_assumption=node in self.guards and self.guards[node].assumed)

    def _through(self, control: Control) -> object:
        results = self._flow.through(control)
        for node, position in control.picks.items():
            self._memory.store(node, results[position])
        return Items(results)

    def _handed_on(self, visit: Visit) -> object:
        """The value of a block's input, or of a result of a branch or a loop, which is stored already."""
        visit.is_infallible, given = True, self.wiring.links.get(visit.node, ())
        if len(given) == 1 and isinstance(operand := given[0], Node):
            self._derivations[visit.node] = self._derivations[operand]
        return self._memory.read(visit.node)

    def _value(self, visit: Visit) -> object:
        node = visit.node
        if node.op == "placeholder":
            return self._input(visit)
        found = read_by(node)
        is_of_model = node.op in ("get_attr", "call_module") or found is not None
        if is_of_model and self.scenario.proving and self.wiring.has_another_model(node):
            return UNKNOWN
        if node.op == "get_attr" or found is not None:
            visit.is_infallible, reliance = True, self.reliance[node]
            return (
                self._model.setting(node, found[1], reliance)
                if found
                else self._model.attribute(node, reliance)
            )
        if node in self.guards:
            return self._guard(visit, self.guards[node])
        args, kwargs = self._memory.read((node.args, node.kwargs))
        if node.op == "output":
            return args[0]
        if (read := name_read(node)) is not None:
            size = args[0].size(read.name) if isinstance(args[0], MatchResult) else None
            visit.is_infallible = size is not None
            return UNKNOWN if size is None else size
        if not self.wiring.controls:
            return self._call(visit, args, kwargs)
        value = self._tests.value_of(node, args, self._flow.known, self.reliance[node])
        value = self._evaluator.of_sequence(node, args, kwargs) if value is None else value
        return self._call(visit, args, kwargs) if value is None else value

    def _guard(self, visit: Visit, guard: GuardNode) -> object:
        known = self._flow.known
        value, verdict = self._guard_checker.visit(guard, self._token, known.passed, self._truth)
        verdict.reads |= self.reliance[guard.node].reads
        visit.verdict = verdict
        if isinstance(guard, Require) and self.wiring.controls and verdict.is_open:
            self._tests.learn(self._tests.of(self._memory.read(guard.condition), known), known)
        return value

    def _truth(self, value: object) -> object:
        """The truth of a value if the path has settled it, and otherwise the value."""
        answer = self._tests.of(value, self._flow.known) if isinstance(value, TensorFacts) else value
        return answer if isinstance(answer, bool) else value

    def _call(self, visit: Visit, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        node, identities = visit.node, self._flow.known.identities
        try:
            value = self._evaluator.in_python(visit, args, kwargs)
        except (ArithmeticError, IndexError) as error:
            visit.problem = str(error)
            return UNKNOWN
        except (TypeError, ValueError):
            return UNKNOWN
        is_new = value is UNKNOWN
        value = self._evaluator.in_torch(visit, args, kwargs) if is_new else value
        if not self._is_repeatable(node):
            return value
        key = (node.target, self._token((node.args, node.kwargs)), self._regions)
        if not isinstance(value, TensorFacts):
            self._derivations[node] = identities.setdefault(key, object())
        else:
            visit.is_infallible |= key in identities
            identity = identities.setdefault(key, value.identity)
            value.identity = identity if is_new or node in self._metadata else value.identity
        return value

    def _is_repeatable(self, node: Node) -> bool:
        """Whether another node that does the same to the same values surely gives the same."""
        if self._effects[node] is not Effect.NONE or node.target in (operator.is_, operator.is_not):
            return False
        call = self.calls[node]
        is_simple = call is not None and (call.space == "operator" or call.name in ("all", "any"))
        return is_simple or node.target is getattr or node in self._metadata

    def _input(self, visit: Visit) -> object:
        node = visit.node
        if node.type is float and not self.scenario.proving:
            return SomeFloat()
        facts = TensorFacts()
        facts.dtypes.source = node
        if node in self.scenario.specs:
            verdict = Verdict()
            guarded = GuardedValue(facts, verdict, Origin(str(node.target)), node, None, None, True)
            self._spec_names = self.checker.check(guarded, self.scenario.specs[node], self._spec_names)
            if verdict.problems:
                visit.problem = verdict.problems[0][1]
        return facts

    def _reshapes_its_first_operand(self, node: Node) -> bool:
        call = self.calls[node]
        return self._effects[node] is Effect.RESHAPES and call is not None and call.name.endswith("_")

    def _follow_effects(self, node: Node) -> None:
        effect, call, operands = self._effects[node], self.calls[node], node.all_input_nodes
        autocasts = len(self._evaluator.autocasts)
        self._evaluator.follow_precision(node)
        if len(self._evaluator.autocasts) > autocasts:
            self._memory.change_precision(node)
        self._regions += node.target in ("__enter__", "__exit__") or isinstance(node.target, type)
        if effect is Effect.RESHAPES or (effect is Effect.UNKNOWN and self.scenario.proving):
            self._memory.change(operands, SHAPES, outside_too=effect is Effect.UNKNOWN)
        elif call and call.space in ("Tensor", "operator") and self._may_change_members(node, call):
            self._memory.change(operands[:1], MEMBERS, outside_too=False)
        # Short of a proof, only the test of a branch depends on elements.
        if effect is not Effect.NONE and (self.scenario.proving or self.wiring.controls):
            self._memory.change(operands, ELEMENTS, outside_too=node.op == "call_module")

    def _may_change_members(self, node: Node, call: TorchCall) -> bool:
        """Whether the receiver may be a container that the call changes, as a batch's `to` may."""
        receiver = self._memory.read(call.args[0])
        is_tensor = isinstance(receiver, TensorFacts) and receiver.kind >= KnownType.ARRAY
        is_method = node.op == "call_method" and not self._is_repeatable(node) and self.scenario.proving
        return not is_tensor and (is_method or self._effects[node] is Effect.WRITES)
