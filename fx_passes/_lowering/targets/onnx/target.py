"""Lowering for `torch.onnx.export`, which runs `torch.export` and then removes torch's assertions."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fx_passes._graph.aliases import Aliases
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.nodes import metadata_nodes, operation_name
from fx_passes._lowering.flow import markers
from fx_passes._lowering.optional import require_onnx
from fx_passes._lowering.proxy import Condition, Proxy
from fx_passes._lowering.targets.export import ExportTarget
from fx_passes._lowering.targets.small_sizes import SIZE_READS
from fx_passes._torch_private.execution import ASSERT_SCALAR, ASSERT_TENSOR
from tensorlike._internal import Origin, Site

_IfTrue = TypeVar("_IfTrue")
_IfFalse = TypeVar("_IfFalse")
_IDENTITY_TESTS: tuple[object, ...] = (operator.is_, operator.is_not)


class OnnxTarget(ExportTarget):
    """Turns the assertions for export into steps of the data flow: see `operators`."""

    name = "onnx"
    has_gradients = False

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        require_onnx("onnxscript")
        from fx_passes._lowering.targets.onnx import flow, operators

        self._operators: ModuleType = operators
        self._handed_on: Callable[..., object] = flow.handed_on
        self.runners: tuple[Callable[..., object], Callable[..., object]] = (flow.onnx_branch, flow.onnx_loop)
        self._is_prepared = False
        self._models_own: set[Node] = set()
        self._unwritten: set[Node] = set()  # the values for which a copy can stand

    def prepare(self) -> None:
        super().prepare()
        self._refuse_empty_sequences()
        self._is_prepared, module = True, self.graph.owning_module
        assert module is not None
        aliases = Aliases(module)
        writers = [node for node, call in aliases.calls.items() if effect_of(node, call) is not Effect.NONE]
        written = {value for node in writers for value in node.all_input_nodes}
        self._unwritten = {
            node
            for node in self.graph.nodes
            if node not in written and not any(aliases.may_alias(node, value) for value in written)
        }

    def _refuse_empty_sequences(self) -> None:
        """onnxruntime would end the process."""
        for node in self.graph.find_nodes(op="call_module"):
            if isinstance(self.module.get_submodule(str(node.target)), nn.RNNBase) and node.all_input_nodes:
                origin = Origin.at(Site.of_node(node) or Site())
                message = self.message(origin, "onnxruntime cannot run this layer on an empty batch", True)
                with self.graph.inserting_before(node):
                    self.require(self.proxy(node.all_input_nodes[0]).numel() > 0, message)

    def respell(self, nodes: list[Node]) -> None:
        self._models_own = set(nodes)
        super().respell(nodes)

    def choose(
        self, condition: Condition, if_true: _IfTrue, if_false: _IfFalse
    ) -> Proxy | _IfTrue | _IfFalse:
        """Before `prepare`, the only choices are those that take containers apart."""
        if not (self._is_prepared and isinstance(condition, Proxy)) or if_true is if_false:
            return super().choose(condition, if_true, if_false)
        return self.call(self._operators.chosen, condition, if_true, if_false)

    def broadcast(self, first: Proxy, second: Proxy) -> tuple[Proxy, Proxy]:
        both = self.call(self._operators.broadcast, first, second)
        return both[0], both[1]

    def same_sizes(self, first: Proxy, second: Proxy) -> Proxy:
        return self.call(self._operators.same_sizes, first, second)

    def require_gradient(self, tensor: Proxy, requires_grad: bool, message: str, unless: Condition) -> None:
        """ONNX has no gradients, so every tensor is detached and none has to require them."""

    def message(self, origin: Origin, problem: str, assumed: bool) -> str:
        """It becomes the name of a node, so it has one line."""
        return "; ".join(line.strip() for line in super().message(origin, problem, assumed).splitlines())

    @staticmethod
    def bars_onnx(module: GraphModule) -> bool:
        return False

    def _finish_assertions(self, module: GraphModule) -> None:
        self._respell_for_onnxruntime()
        self._measure_at_run_time()
        self.erase_unused()
        super()._finish_assertions(module)
        self._thread_token(module)
        self.erase_unused()

    def _respell_for_onnxruntime(self) -> None:
        operators = self._operators
        spellings = {operator.and_: operators.both, operator.or_: operators.either}
        for node in self.graph.nodes:
            is_ours = node not in self._models_own
            if node.op == "call_function" and node.target in spellings:
                node.target = spellings[node.target]
            elif is_ours and node.target is torch.isin:
                node.target = operators.among
            elif is_ours and node.target == "all" and len(node.args) == 1 and not node.kwargs:
                node.op, node.target = "call_function", operators.everywhere

    def _measure_at_run_time(self) -> None:
        """Gives each condition on sizes a copy of its arithmetic, which starts from `measured`."""
        graph, metadata = self.graph, metadata_nodes(self.graph)
        copies: dict[Node, Node] = {}

        def copy_of(value: Node) -> Node:
            return copies.get(value, value)

        for node in [node for node in graph.nodes if node.op in ("call_function", "call_method")]:
            is_pure = node in metadata or not (node in self._models_own or node.target is ASSERT_TENSOR)
            with graph.inserting_before(node):
                if node.target in (ASSERT_SCALAR, markers.when):
                    node.args = map_arg(node.args, copy_of)
                elif node.target in markers.MARKERS:
                    continue
                elif (name := operation_name(node)) in SIZE_READS:
                    args = map_arg(node.args[:1] if node.target is getattr else node.args, copy_of)
                    copies[node] = self.call(self._operators.measured, name, *args, **node.kwargs).node
                elif is_pure and not copies.keys().isdisjoint(node.all_input_nodes):
                    copies[node] = graph.node_copy(node, copy_of)

    def _thread_token(self, module: GraphModule) -> None:
        """Each assertion takes the token of the one before, and later steps and the results wait for it."""
        graph = self.graph
        operators: ModuleType = self._operators
        inputs = {str(node.target): node for node in graph.find_nodes(op="placeholder")}
        metadata: set[Node] = metadata_nodes(graph)
        token: Node | None = None
        current: dict[Node, Node] = {}  # for each value that has waited for `token`, the node that gives it

        at_start: list[Node | None] = []  # the token with which each open branch or loop began

        def waited(value: Node) -> Node:
            if token is None or value not in self._unwritten or value in metadata or value.op == "get_attr":
                return value
            if value not in current:
                current[value] = self.call(operators.waiting, value, token).node
            return current[value]

        for node in list(graph.nodes):
            with graph.inserting_before(node):
                if node.target in (ASSERT_SCALAR, ASSERT_TENSOR):
                    node.target = operators.required
                    node.insert_arg(0, token)
                    token, current = node, {}
                elif node.target in markers.MARKERS or markers.is_read(node):
                    token, current = self._token_after(node, token, at_start), {}
                elif node.op == "output":
                    node.args = (self.call(operators.finished, node.args[0], token, inputs).node,)
                elif node not in metadata and node.target is not operators.measured and _computes(node):
                    node.args, node.kwargs = map_arg((node.args, node.kwargs), waited)
                    current[node] = node
            if node.op == "call_module" and isinstance(module.get_submodule(str(node.target)), GraphModule):
                token, current = self._joined_with_child(module, node, token), {}

    def _token_after(self, marker: Node, token: Node | None, at_start: list[Node | None]) -> Node | None:
        """A branch or a loop hands the token on as one more of its values."""
        if marker.target is markers.assign:
            marker.update_arg(1, (*markers.assigned(marker), self.call(self._handed_on, token).node))
        elif marker.target is markers.when:
            at_start.append(token)
        elif marker.target is markers.otherwise:
            return at_start.pop()
        elif marker.target in (markers.repeat, markers.end):
            assignment = marker.prev
            with self.graph.inserting_after(marker):
                return self.call(
                    operator.getitem, assignment.args[0], len(markers.assigned(assignment)) - 1
                ).node
        return token

    def _joined_with_child(self, module: GraphModule, call: Node, token: Node | None) -> Node:
        """Has a lowered submodule return its token too, since its result may be unused or hold no tensor."""
        child = module.get_submodule(str(call.target))
        assert isinstance(child, GraphModule)
        output = child.graph.output_node()
        if isinstance(last := output.args[0], Node):  # or an earlier call has seen to it
            output.args = (last.args[:2],)
            child.graph.erase_node(last)
            child.recompile()
        users = list(call.users)
        with self.graph.inserting_before(call.next):
            result = self.call(operator.getitem, call, 0).node
            both = self.call(self._operators.joined, token, self.call(operator.getitem, call, 1)).node
        for user in users:
            user.replace_input_with(call, result)
        self._unwritten |= {result} if call in self._unwritten else set()
        return both


def _computes(node: Node) -> bool:
    """Whether it may fail on a value, unlike a step that only takes a container apart or asks for a type."""
    is_entry = node.target is operator.getitem and isinstance(node.args[1], (str, int))
    is_builtin = getattr(node.target, "__module__", None) == "builtins"
    return node.op.startswith("call_") and not (is_entry or is_builtin or node.target in _IDENTITY_TESTS)
