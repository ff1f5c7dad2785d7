"""What the analysis takes from the model: its tensors and numbers, and the facts that this rests on."""

import dataclasses
import math
import numbers
import operator
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fx_passes._analysis.memory import Memory
from fx_passes._analysis.sizes.facts import Dtypes, KnownType, SomeFloat, TensorFacts, leaves
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.effects import Effect
from fx_passes._graph.guard_nodes import MatchOptions, Require, view
from fx_passes._graph.nodes import target_name
from fx_passes._graph.wiring import Wiring
from fx_passes._live.facts import EQUALS, INSTANCE, NUMBER, SHAPE, Fact, fact_about, is_number
from fx_passes._live.nodes import store
from fx_passes._live.places import Place
from fx_passes._live.state import module_place
from fx_passes._live.state_nodes import reads_number, value_at, value_read_by
from fx_passes._runtime.targets import draw
from tensorlike._internal import Rules

_ARITHMETIC_MODULES: tuple[str, ...] = (operator.add.__module__, math.__name__, "builtins")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ELEMENTWISE: frozenset[str] = frozenset(
    {*_COMPARISONS, "add", "sub", "mul", "div", "truediv", "pow", "dropout", "full_like", "fill"}
)


@dataclasses.dataclass
class ProofReliance:
    """What the facts about one node rest on, besides those of its operands."""

    on_precision: bool = False  # no autocast, and the default dtype
    dtypes: tuple[str, ...] = ()  # of the module's tensors with these names
    devices: tuple[str, ...] = ()
    clauses: tuple[tuple[Node, int], ...] = ()  # that what these admit is a torch tensor
    facts: tuple[Fact, ...] = ()  # about the model's Python state
    facts_for_category: tuple[Fact, ...] = ()
    reads: frozenset[str] = frozenset()  # DTYPE, DEVICE and CATEGORY, if its value was computed from one


def attribute_at(module: nn.Module, path: str) -> object:
    return value_at(module_place(path), operator.attrgetter(path)(module))


class ModelValues:
    """Gives the value of a node that reads from the model, and notes what must stay true."""

    def __init__(self, memory: Memory, metadata: Collection[Node]) -> None:
        self._module: GraphModule = memory.module
        self._wiring: Wiring = memory.wiring
        self._proving: bool = memory.proving
        self._sizes: set[Node] = _used_as_sizes(memory.calls, metadata, memory.wiring)
        least = Effect.UNKNOWN if memory.proving else Effect.RESHAPES
        changed = [node.all_input_nodes for node, effect in memory.effects.items() if effect >= least]
        # The operands of what may reshape the module's tensors for the next call.
        exposed = set[Node]().union(*(own for own in changed if any(map(memory.is_outside, own))))
        self._exposed: set[Node] = exposed | memory.wiring.origins(exposed)

    def attribute(self, node: Node, reliance: ProofReliance) -> TensorFacts:
        """The facts about the parameter or buffer that a `get_attr` node reads."""
        path = str(node.target)
        tensor = attribute_at(self._wiring.owner(node, self._module), path)
        if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
            return TensorFacts()
        may_change = self._exposed and (node in self._exposed or type(tensor) is Tensor)
        may_change = may_change or self._wiring.varies(module_place(path))
        if may_change or tensor.layout is not torch.strided or tensor.is_nested:
            return TensorFacts()
        reliance.dtypes = reliance.devices = (path,)
        reliance.facts = (fact_about(module_place(path), SHAPE, tensor),)
        device = tensor.device.type if self._proving else None  # it may be moved before it is run
        return _facts_of(tensor, device)

    def setting(self, node: Node, place: Place, reliance: ProofReliance) -> object:
        """The value of a number, a tensor or an object that the graph reads from the model on each call."""
        value, varies = value_read_by(node), self._wiring.varies(place)
        if varies and (self._proving or not is_number(value)):
            return TensorFacts()
        if isinstance(value, Tensor):
            reliance.facts = (Fact(place, INSTANCE, Tensor),)
            return TensorFacts(KnownType.TENSOR) if self._proving or self._exposed else _facts_of(value, None)
        if not (is_number(value) and isinstance(value, numbers.Real)):
            return TensorFacts()
        is_whole = isinstance(value, numbers.Integral)
        if node in self._sizes and not varies:
            reliance.facts = (fact_about(place, EQUALS, value),)
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        kind = numbers.Integral if is_whole else float if isinstance(value, float) else type(value)
        reliance.facts = (fact_about(place, NUMBER, value),)
        reliance.facts_for_category = (Fact(place, INSTANCE, kind),)
        return SomeFloat(is_whole)


def _facts_of(tensor: Tensor, device: str | None) -> TensorFacts:
    dtypes = Dtypes(frozenset([tensor.dtype]))
    return TensorFacts(KnownType.TENSOR, tuple(tensor.shape), dtypes, device=device)


def _used_as_sizes(
    calls: Mapping[Node, TorchCall | None], metadata: Collection[Node], wiring: Wiring
) -> set[Node]:
    """The reads that may decide a shape. The others, such as a counter, can change under a proof."""
    shaping: set[Node] = set()

    def shapes(node: Node, user: Node) -> bool:
        if (control := wiring.controls.get(user)) is not None:
            inputs = (each for block in control.blocks for each in control.operand_inputs(block))
            return any(each in shaping and wiring.links[each] == (node,) for each in inputs)
        if user in metadata:
            is_arithmetic = getattr(user.target, "__module__", "") in _ARITHMETIC_MODULES
            meets_a_size = is_arithmetic and not all(_is_from_reads(n, wiring) for n in user.all_input_nodes)
            return user in shaping or (meets_a_size and target_name(user) in _COMPARISONS)
        guard, call = view(user), calls[user]
        if isinstance(guard, MatchOptions):  # no proof learns anything from a bound on values
            options = [value for name, value in guard.options.items() if name not in Rules._fields]
            return node in leaves(options)
        if user.op == "output" or user.target in (store, draw) or isinstance(guard, Require):
            return False
        return call is None or not (call.form or re.sub("^__r?|_+$", "", call.name) in _ELEMENTWISE)

    for node in reversed(list(calls)):
        if node in metadata and any(shapes(node, user) for user in node.users):
            shaping.add(node)
    return set(filter(reads_number, shaping))


def _is_from_reads(node: Node, wiring: Wiring) -> bool:
    is_operand = len(wiring.links.get(node, ())) == 1
    sources = wiring.sources(node) if is_operand else node.all_input_nodes
    return reads_number(node) or (bool(sources) and all(_is_from_reads(each, wiring) for each in sources))
