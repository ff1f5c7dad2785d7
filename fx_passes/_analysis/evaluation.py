"""Works out the value of a call that is no guard, branch or loop."""

import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from fx_passes._analysis import scalars
from fx_passes._analysis.fake.operations import KnownCall, Operation
from fx_passes._analysis.memory import Memory
from fx_passes._analysis.model_values import ProofReliance
from fx_passes._analysis.rows import Sequences
from fx_passes._analysis.rules.outcome import by_rule
from fx_passes._analysis.scalars import UNKNOWN
from fx_passes._analysis.sizes.facts import KnownType, Rows, TensorFacts
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.visits import Visit
from fx_passes._graph.nodes import is_tensor_attribute, target_name
from fx_passes._runtime.targets import draw

_PARTIAL: list[object] = [operator.floordiv, operator.truediv, operator.mod, operator.pow]
_PARTIAL += [math.log, math.sqrt]
_PASS_ANYTHING_ON = ("identity", "sequential")


class Evaluator:
    """It notes on a visit what a call needs, and in `reliance` what its value rests on."""

    def __init__(self, symbols: Symbols, memory: Memory, reliance: Mapping[Node, ProofReliance]) -> None:
        self._symbols = symbols
        self._memory = memory
        self._proving: bool = memory.proving
        self._reliance = reliance
        self._sequences = Sequences(symbols)
        self.autocasts: set[Node] = set()

    def follow_precision(self, node: Node) -> None:
        name = str(getattr(node.target, "__name__", ""))
        sets_precision = "autocast" in name and not name.startswith(("is_", "get_"))
        if sets_precision or node.target is torch.set_default_dtype:
            self.autocasts.add(node)
        elif node.target == "__exit__":
            self.autocasts.discard(node.all_input_nodes[0])

    def of_sequence(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The value of a node that makes, extends or reads a sequence of varying length; else None."""
        wiring, call, first = self._memory.wiring, self._memory.calls[node], args[0] if args else None
        if node in wiring.lists and isinstance(first, (list, tuple)):
            return self._sequences.listed(first)
        if node in wiring.appends and isinstance(first, Rows):
            self._memory.store(node.all_input_nodes[0], self._sequences.appended(first, args[1]))
            return UNKNOWN
        if call is None or not isinstance(first, TensorFacts):
            return self._sequences.read(node.target, args, kwargs)
        rows = self._sequences.cut(call, args, kwargs)
        if rows is None or (first.shape is None and first.kind < KnownType.ARRAY):
            return None
        self._reliance[node].on_precision = True
        return rows if self._are_tensors(node, [first]) else None

    def in_python(self, visit: Visit, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The value of a read of metadata or of a container's member, or of arithmetic on sizes.

        It raises as Python would.
        """
        node = visit.node
        value = self._python(node, args, kwargs)
        may_raise = node.target in _PARTIAL and not all(type(a) in (int, float) for a in args[-1:])
        visit.is_infallible = value is not UNKNOWN and not isinstance(value, TensorFacts) and not may_raise
        return scalars.drawn(args) if node.target is draw and not kwargs else value

    def _python(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        first, is_attribute = args[0] if args else None, node.target is getattr and len(args) == 2
        if node.op == "call_module":
            return UNKNOWN
        if not isinstance(first, TensorFacts):
            return UNKNOWN if kwargs else scalars.computed(node.target, args)
        name = str(args[1]) if is_attribute else target_name(node)
        is_read = node.target is len or self._memory.calls[node] is not None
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
        self._reliance[node].clauses += tuple(guard for guard in guards if guard is not None)
        return not self._proving or None not in guards

    def in_torch(self, visit: Visit, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if (callee := self._memory.calls[visit.node]) is None or callee.name in ("is_", "is_not"):
            return TensorFacts()
        call = KnownCall(visit.node, callee, args, kwargs)
        if self._follows_torchs_rules(call) and (value := self._run_fake(visit, call)) is not None:
            return value
        return TensorFacts(KnownType.TENSOR if call.gives_a_tensor() else KnownType.ANYTHING)

    def _follows_torchs_rules(self, call: KnownCall) -> bool:
        if not call.can_run_fake() or (self._proving and call.reads_dtype_as_shape()):
            return False
        if call.callee.space not in ("operator", "Tensor") and call.callee.name not in _PASS_ANYTHING_ON:
            return True  # it would reject another library's array
        joins_containers = call.callee.space == "operator" and isinstance(call.args[0], (tuple, list))
        return bool(call.operands) and not joins_containers and self._are_tensors(call.node, call.operands)

    def _run_fake(self, visit: Visit, call: KnownCall) -> object:
        """The result of the call; None if fake tensors cannot tell."""
        layer, path, solver = call.callee.layer, str(call.node.target), self._symbols.solver
        weights = {} if layer is None else dict([*layer.named_parameters(path), *layer.named_buffers(path)])
        if any(type(weight) not in (Tensor, nn.Parameter) for weight in weights.values()):
            return None
        outcome = by_rule(call, self._symbols, bool(self.autocasts))
        if outcome is None:
            operation = Operation(call, self._symbols)
            outcome = operation.apply(self._proving, bool(self.autocasts), list(weights.values()))
        visit.problem = outcome.problem
        reliance = self._reliance[call.node]
        reliance.on_precision, reliance.devices = True, tuple(weights)
        reliance.dtypes = tuple(weights) if outcome.follows_weights else reliance.dtypes
        # No proof rests on a fake kernel's rejecting what the real one might accept.
        if not self._proving:
            visit.equalities = tuple(solver.simplified(each) for each in outcome.equalities)
            for equality in outcome.equalities:
                solver.learn(equality)
        return outcome.value
