"""Alias and liveness analysis: which values of a graph may share memory, and when it is last read."""

import enum

import torch
from torch import fx

from fx_passes._graph.blocks import Control, nodes_in
from fx_passes._graph.calls import TorchCall, torch_call
from fx_passes._graph.guard_nodes import HasType, Match, is_guard, view
from fx_passes._graph.nodes import name_read
from fx_passes._graph.operations import Result, traits_of
from fx_passes._graph.wiring import Wiring
from fx_passes._live.places import Place
from fx_passes._live.state_nodes import read_by, reads_number
from fx_passes._runtime.control_flow import holds, meets
from fx_passes._runtime.targets import keep


class _ValueKind(enum.Enum):
    PLAIN = "holds no tensor"
    TENSOR = "is no list or tuple"
    ANY = "may be anything"


class _Memory:
    """The storages that some values may use. Sets that may overlap are merged, as in union-find."""

    def __init__(self, last_read: int, foreign: bool) -> None:
        self.merged_into: _Memory | None = None
        self.last_read = last_read
        self.foreign = foreign  # visible outside the graph, or to code that we cannot read


class Aliases:
    """The aliases in a graph and its blocks. It needs no example, and errs towards "shared" and "alive".

    A branch or a loop reads its operands last, so none of them dies inside a block.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.wiring = Wiring(module.graph)
        self._order: dict[fx.Node, int] = self.wiring.order
        self.calls: dict[fx.Node, TorchCall | None] = {
            n: torch_call(n, self.wiring.owner(n, module)) for n in self._order
        }
        # The reads of the model's numbers. The graph leaves them so, but its user might not.
        self.numbers: dict[fx.Node, Place] = {
            node: found[1]
            for node in filter(reads_number, self.calls)
            if (found := read_by(node))
            and not (self.wiring.varies(found[1]) or self.wiring.has_another_model(node))
        }
        # The calls whose names say what they do with memory, unlike a custom operator or a layer of layers.
        self.operations: dict[fx.Node, TorchCall] = {
            node: call.as_function()
            for node, call in self.calls.items()
            if call and call.space != "other" and (call.layer is None or not list(call.layer.children()))
        }
        self._kinds: dict[fx.Node, _ValueKind] = {}
        self._memory: dict[fx.Node, _Memory] = {}
        self._tensors: set[fx.Node] = self._used_as_tensors()
        for node in self.calls:
            self._visit(node)

    def may_alias(self, a: fx.Node, b: fx.Node) -> bool:
        """Whether the two values may share memory. All that comes from outside the graph may."""
        if _ValueKind.PLAIN in (self._kinds[a], self._kinds[b]):
            return False
        first, second = self._find(a), self._find(b)
        return first is second or (first.foreign and second.foreign)

    def dies_at(self, value: fx.Node, node: fx.Node) -> bool:
        """Whether `value`'s memory is the graph's own, stays private to it, and is last read by `node`."""
        if self._kinds[value] is _ValueKind.PLAIN:
            return False
        memory = self._find(value)
        return not memory.foreign and memory.last_read == self._order[node]

    def _visit(self, node: fx.Node) -> None:
        given = self.wiring.links.get(node)
        sources = node.all_input_nodes if given is None else nodes_in(given)
        # What a loop's body hands to the next round comes later, and is merged at the loop.
        operands = [
            value for value in sources if self._kinds.get(value, _ValueKind.PLAIN) is not _ValueKind.PLAIN
        ]
        for value in operands:
            self._find(value).last_read = self._order[node]
        kind, shared = self._effect_of_flow(node, operands) or self._effect(node, operands)
        is_tensor = kind is _ValueKind.ANY and (node in self._tensors or node.type is torch.Tensor)
        self._kinds[node] = _ValueKind.TENSOR if is_tensor else kind
        self._memory[node] = _Memory(self._order[node], foreign=shared is None)
        self._merge(node, operands if shared is None else shared)
        if (control := self.wiring.controls.get(node)) is not None:
            self._close(control)

    def _merge(self, node: fx.Node, values: list[fx.Node]) -> None:
        memory = self._find(node)
        for value in values:
            other = self._find(value)
            if other is not memory:
                other.merged_into = memory
                memory.foreign |= other.foreign
                memory.last_read = max(memory.last_read, other.last_read)

    def _close(self, control: Control) -> None:
        """Ties each carried value to the next round's, and the results to a node that takes them all."""
        for node in control.blocks[0].inputs[1 : 1 + len(control.carried)]:
            self._merge(node, nodes_in(self.wiring.links[node]))
        if len(control.picks) < len(control.node.users):
            self._kinds[control.node], self._find(control.node).foreign = _ValueKind.ANY, True
            self._merge(control.node, nodes_in([control.carried, *(b.results for b in control.blocks)]))

    def _effect_of_flow(
        self, node: fx.Node, operands: list[fx.Node]
    ) -> tuple[_ValueKind, list[fx.Node] | None] | None:
        """As `_effect`, for the nodes that hand values into blocks, out of them and into lists."""
        wiring, is_in_block = self.wiring, node.graph in self.wiring.parents
        if (given := wiring.links.get(node)) is not None:
            if node.op == "placeholder" and len(given) > 1:  # what a later round brings is not known yet
                return _ValueKind.ANY, None
            are_tensors = all(isinstance(v, fx.Node) and self._kinds[v] is _ValueKind.TENSOR for v in given)
            is_plain = not operands and not any(isinstance(value, (list, dict, tuple)) for value in given)
            return (
                _ValueKind.TENSOR if are_tensors else _ValueKind.PLAIN if is_plain else _ValueKind.ANY,
                operands,
            )
        if node in wiring.lists or node in wiring.appends:
            return _ValueKind.ANY, operands
        is_edge = node in wiring.controls or (is_in_block and node.op in ("placeholder", "output"))
        return (_ValueKind.PLAIN, []) if is_edge or node.target in (holds, meets) else None

    def _effect(self, node: fx.Node, operands: list[fx.Node]) -> tuple[_ValueKind, list[fx.Node] | None]:
        """What `node` returns, and the operands that it may share memory with; None if anyone may hold it."""
        call = self.operations.get(node)
        if is_guard(node) or name_read(node) or node.target in (len, keep) or node in self.numbers:
            return _ValueKind.PLAIN, []
        if call is None:  # inputs, attributes and the output too
            return _ValueKind.ANY, None
        name, traits = call.name, call.traits
        if call.space == "operator" and not operands:
            return _ValueKind.PLAIN, []
        if call.space == "Tensor" and traits.result is Result.NO_TENSOR:
            return _ValueKind.PLAIN, []
        first = operands[:1] if call.args and operands and call.args[0] is operands[0] else None
        on_tensor = first is not None and self._kinds[first[0]] is _ValueKind.TENSOR
        if call.writes:
            return _ValueKind.TENSOR, operands
        if _joins_containers(call) and not self._gives_tensor(node, call):
            return _ValueKind.ANY, operands
        if traits.allocates:
            # `buffer.add(x)` and a TensorDict's `clone(False)` are spelt like a tensor's methods.
            unsure = first is not None and not on_tensor and self._find(first[0]).foreign
            shallow = name == "clone" and (len(call.args) > 1 or "recurse" in call.kwargs)
            kind = _ValueKind.TENSOR if traits.result is Result.NEW_TENSOR else _ValueKind.ANY
            return kind, None if call.space == "Tensor" and (unsure or shallow) else []
        updated = name.removeprefix("i") if call.space == "operator" else name.removesuffix("_")
        keeps_tensor = name == "getitem" or traits_of(updated).allocates
        if first and (traits.result is Result.VIEW or (on_tensor and keeps_tensor)):
            return _ValueKind.TENSOR, first
        if operands and (traits.is_operator or traits.result is Result.ARGUMENT):
            return _ValueKind.ANY, operands
        return _ValueKind.ANY, None

    def _gives_tensor(self, node: fx.Node, call: TorchCall) -> bool:
        kinds = [self._kinds[value] for value in call.args if isinstance(value, fx.Node)]
        return node in self._tensors or _ValueKind.TENSOR in kinds

    def _used_as_tensors(self) -> set[fx.Node]:
        """The values that a guard or an operation would reject if they were containers or other objects."""
        found: set[fx.Node] = set()
        for node in reversed(self.calls):
            guard, call, values = view(node), self.operations.get(node), list[object]()
            if isinstance(guard, Match):
                values += [clause.value for clause in guard.clauses if isinstance(clause.pattern, str)]
            elif isinstance(guard, HasType) and guard.wants_tensor and not guard.admits_none:
                values += guard.values
            elif call is not None and call.space != "Tensor" and call.form is not None:
                values += call.args if node in found or not _joins_containers(call) else ()
            found.update(value for value in values if isinstance(value, fx.Node))
        return found

    def _find(self, node: fx.Node) -> _Memory:
        root = memory = self._memory[node]
        while root.merged_into is not None:
            root = root.merged_into
        while (parent := memory.merged_into) is not None:
            memory.merged_into, memory = root, parent
        return root


def _joins_containers(call: TorchCall) -> bool:
    """Whether this could be `list + list`, `list * 2` or `dict | dict`, which keep the same tensors."""
    numbers = (int, float) if call.name == "add" else (float,)
    return (
        call.space == "operator"
        and call.name in ("add", "mul", "or_")
        and not any(isinstance(value, numbers) for value in call.args)
    )
