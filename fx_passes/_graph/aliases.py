"""Alias and liveness analysis: which values of a graph may share memory, and when it is last read."""

import enum
import re
from typing import Any

import torch
from torch import fx

from fx_passes._graph.calls import TorchCall, call_of
from fx_passes._graph.guards import arguments_of, is_guard
from fx_passes._live.state_nodes import reads_number
from fx_passes._runtime.in_place import FORMS
from fx_passes._runtime.targets import keep
from tensorlike._internal import _nodes

# Operator schemas cannot supply this list: `dropout`, `einsum`, `type_as`, `dequantize` and `_unsafe_view`
# declare a new result and may return their input. So an operation allocates only if it is named here.
_ONE_NEW_TENSOR = """adaptive_avg_pool addmm amax amin arange argmax argmin avg_pool baddbmm batch_norm
bilinear bmm cat clone concat conv conv_transpose convolution cumsum embedding empty empty_like eq flip full
full_like gather ge glu group_norm gt index_select instance_norm interpolate layer_norm le linear log_softmax
logsumexp lt matmul mean mm ne new_empty new_full new_ones new_zeros normalize one_hot ones ones_like pad
prelu prod rand rand_like randn randn_like repeat rms_norm roll rsub scaled_dot_product_attention softmax
stack std sum tril triu upsample var zeros zeros_like"""
_NEW_TENSORS = "adaptive_max_pool gru gru_cell lstm lstm_cell max max_pool min sort topk"
_ONE_VIEW = """T bfloat16 contiguous detach double expand expand_as flatten float half long mT narrow permute
reshape reshape_as select squeeze t to transpose type_as unflatten unsqueeze view view_as"""
_METADATA = "device dim dtype is_contiguous is_floating_point item ndim numel shape size stride tolist"
# These return an argument or a view of one, and have no operator of the same name.
_PASS_THROUGH = "cpu cuda data getitem identity int setitem"


class _Kind(enum.Enum):
    PLAIN = "holds no tensor"
    TENSOR = "is no list or tuple"
    ANY = "may be anything"


_ALLOCATES: dict[str, _Kind] = {
    **dict.fromkeys(_NEW_TENSORS.split(), _Kind.ANY),
    **dict.fromkeys([*_ONE_NEW_TENSOR.split(), *(form.partition(".")[2] for form in FORMS)], _Kind.TENSOR),
}
_LAYERS: dict[str, str] = {name.replace("_", ""): name for name in _ALLOCATES}


def allocates(name: str, is_layer: bool) -> bool:
    """Whether the operation of this name, or the layer of this name in lower case, gives new memory."""
    return re.sub(r"[123]d$", "", name) in (_LAYERS if is_layer else _ALLOCATES)


class _Memory:
    """The storages that some values may use. Sets that may overlap are merged, as in union-find."""

    def __init__(self, last_read: int, foreign: bool) -> None:
        self.merged_into: _Memory | None = None
        self.last_read = last_read
        self.foreign = foreign  # visible outside the graph, or to code that we cannot read


class Aliases:
    """The analysis of one graph. It needs no example and no shape, and errs towards "shared" and "alive"."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.calls: dict[fx.Node, TorchCall | None] = {
            node: call_of(node, module) for node in module.graph.nodes
        }
        self._order: dict[fx.Node, int] = {node: index for index, node in enumerate(self.calls)}
        self._kinds: dict[fx.Node, _Kind] = {}
        self._memory: dict[fx.Node, _Memory] = {}
        self._tensors: set[fx.Node] = self._used_as_tensors()
        for node in self.calls:
            self._visit(node)

    def may_alias(self, a: fx.Node, b: fx.Node) -> bool:
        """Whether the two values may share memory. All that comes from outside the graph may."""
        if _Kind.PLAIN in (self._kinds[a], self._kinds[b]):
            return False
        first, second = self._find(a), self._find(b)
        return first is second or (first.foreign and second.foreign)

    def dies_at(self, value: fx.Node, node: fx.Node) -> bool:
        """Whether `value`'s memory is the graph's own, stays private to it, and is last read by `node`."""
        if self._kinds[value] is _Kind.PLAIN:
            return False
        memory = self._find(value)
        return not memory.foreign and memory.last_read == self._order[node]

    def _visit(self, node: fx.Node) -> None:
        operands = [value for value in node.all_input_nodes if self._kinds[value] is not _Kind.PLAIN]
        for value in operands:
            self._find(value).last_read = self._order[node]
        kind, shared = self._effect(node, operands)
        self._kinds[node] = (
            _Kind.TENSOR
            if kind is _Kind.ANY and (node in self._tensors or node.type is torch.Tensor)
            else kind
        )
        memory = self._memory[node] = _Memory(self._order[node], foreign=shared is None)
        for value in operands if shared is None else shared:
            other = self._find(value)
            if other is not memory:
                other.merged_into = memory
                memory.foreign |= other.foreign

    def _effect(self, node: fx.Node, operands: list[fx.Node]) -> tuple[_Kind, list[fx.Node] | None]:
        """What `node` returns, and the operands that it may share memory with; None if anyone may hold it."""
        call = self.calls[node]
        if is_guard(node) or node.target in (_nodes.bound, len, keep) or reads_number(node):
            return _Kind.PLAIN, []
        if call is None:  # inputs, attributes and the output too
            return _Kind.ANY, None
        name = re.sub(r"[123]d$", "", call.name)
        name = _LAYERS.get(name, name) if call.space == "nn" else name
        if call.space == "operator" and not operands:
            return _Kind.PLAIN, []
        if call.space == "Tensor" and name in _METADATA.split():
            return _Kind.PLAIN, []
        first = operands[:1] if call.args and operands and call.args[0] is operands[0] else None
        on_tensor = first is not None and self._kinds[first[0]] is _Kind.TENSOR
        if call.writes:
            return _Kind.TENSOR, operands
        if _joins_containers(call) and not self._gives_tensor(node, call):
            return _Kind.ANY, operands
        if name in _ALLOCATES:
            # `buffer.add(x)` and a TensorDict's `clone(False)` are spelt like a tensor's methods.
            unsure = first is not None and not on_tensor and self._find(first[0]).foreign
            shallow = name == "clone" and (len(call.args) > 1 or "recurse" in call.kwargs)
            return _ALLOCATES[name], None if call.space == "Tensor" and (unsure or shallow) else []
        updated = name.removeprefix("i") if call.space == "operator" else name.removesuffix("_")
        if first and (
            name in _ONE_VIEW.split() or (on_tensor and (name == "getitem" or updated in _ALLOCATES))
        ):
            return _Kind.TENSOR, first
        if operands and (hasattr(torch.ops.aten, name) or name in _PASS_THROUGH.split()):
            return _Kind.ANY, operands
        return _Kind.ANY, None

    def _gives_tensor(self, node: fx.Node, call: TorchCall) -> bool:
        kinds = [self._kinds[value] for value in call.args if isinstance(value, fx.Node)]
        return node in self._tensors or _Kind.TENSOR in kinds

    def _used_as_tensors(self) -> set[fx.Node]:
        """The values that a guard or an operation would reject if they were containers or other objects."""
        found: set[fx.Node] = set()
        for node, call in reversed(self.calls.items()):
            values: Any = ()
            if node.target is _nodes.match:
                arguments = arguments_of(node)
                pairs = zip(arguments["values"], arguments["clauses"], strict=True)
                values = [value for value, clause in pairs if isinstance(clause[0], str)]  # else a container
            elif node.target is _nodes.has_type and node.args[1] == "tensor":
                values = node.args[:1]
            elif call is not None and call.space != "Tensor" and f"{call.space}.{call.name}" in FORMS:
                values = call.args if node in found or not _joins_containers(call) else ()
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
    numbers: Any = (int, float) if call.name == "add" else float
    return (
        call.space == "operator"
        and call.name in ("add", "mul", "or_")
        and not any(isinstance(value, numbers) for value in call.args)
    )
