"""What the targets have in common that hand the module to one of torch's compilers."""

import abc
import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.nodes import replace_uses
from fx_passes._lowering.exporters import BARS_ONNX
from fx_passes._lowering.flow.markers import between
from fx_passes._lowering.proxy import Condition, Operand, Proxy, as_argument
from fx_passes._lowering.targets.base import Target
from fx_passes._lowering.targets.number_types import NumberTypes
from fx_passes._lowering.targets.saved import assembled
from fx_passes._runtime.targets import keep
from fx_passes._torch_private.distributions import DIRICHLET, SAMPLE_DIRICHLET
from tensorlike._internal import Origin, stored_in

# The path under which a pickle names the functions that nodes call. A compiler takes them into its program.
SCRIPTABLE = "fx_passes._lowering.scriptable"


class CompilerTarget(Target):
    """A compiler knows only part of Python, and computes with numbers in its own way."""

    fixes_number_types = True
    # The regions that it would drop without a word, or cannot compile.
    lost_regions: tuple[object, ...] = (torch.inference_mode,)

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.types: NumberTypes = NumberTypes()

    def refusal(self, node: Node) -> str | None:
        if node.target not in self.lost_regions:
            return super().refusal(node)
        remedy = f"move it around the call of the model, or use another target than {self.name!r}"
        return f"the {getattr(node.target, '__name__', '')} region would be lost; {remedy}"

    def respell(self, nodes: list[Node]) -> None:
        self._replace([node for node in nodes if node.op in ("call_function", "call_method")], self._respelt)
        self.types.read(self.graph)
        self._replace(list(self.graph.nodes), self._respelt_arithmetic)

    def _replace(self, nodes: list[Node], replacement_of: Callable[[Node], Operand]) -> None:
        for node in nodes:
            with self.graph.inserting_before(node):
                before, result = node.prev, as_argument(replacement_of(node))
            for new in between(before, node):
                new.stack_trace = node.stack_trace or ""
            if result is not None:
                self.types.inherit(result, node)
                replace_uses(node, result)
                self.graph.erase_node(node)

    @abc.abstractmethod
    def truth(self, value: Operand) -> Proxy: ...

    def _respelt(self, node: Node) -> Operand:
        """What is to take the place of one of the model's calls, if anything."""
        if node.target == "apply" and value_of(kind := node.all_input_nodes[0]) is DIRICHLET:
            self.disown(kind)
            return self.call(SAMPLE_DIRICHLET, node.args[1])  # whose backward raises
        if node.target not in (bool, operator.not_):
            return None
        value = self.truth(self.operand(node.args[0]))
        return value if node.target is bool else self.negated(value)

    @abc.abstractmethod
    def _respelt_arithmetic(self, node: Node) -> Operand:
        """The same for any node, so that Python's numbers behave as they do in Python."""

    def finish(self, module: GraphModule) -> None:
        for node in self.graph.find_nodes(op="call_function", target=keep):
            self.graph.erase_node(node)  # a compiler sees side effects for itself

    @classmethod
    def saved(cls, module: GraphModule) -> GraphModule:
        attributes = {**vars(module), BARS_ONNX: cls.bars_onnx(module)}
        return assembled(type(module).__name__, attributes, module.graph)

    def counted(self, condition: Proxy) -> Proxy:
        return self.call(int, condition)

    def is_autocasting(self, state: Sequence[Proxy]) -> Condition:
        """Only Python can ask torch, so a compiled program looks at a product on the module's device."""
        device = state[0].device if state else "cpu"
        empty = self.call(torch.empty, [0, 0], dtype=torch.float32, device=device)
        product = empty.mm(empty)
        self.pin(product, dtype=True)
        return product.dtype != torch.float32

    def broadcast(self, first: Proxy, second: Proxy) -> tuple[Proxy, Proxy]:
        both = self.call(broadcast, first, second)
        return both[0], both[1]

    def message(self, origin: Origin, problem: str, assumed: bool) -> str:
        """C++ ends a message at a NUL, and takes only UTF-8."""
        text = super().message(origin, problem, assumed)
        return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def value_of(node: Node) -> object:
    """The attribute that a node reads, if it does."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module) if node.op == "get_attr" else None


@stored_in(SCRIPTABLE)
def broadcast(first: list[int], second: list[int]) -> tuple[bool, list[int]]:
    fits = True
    merged: list[int] = []
    for axis in range(-max(len(first), len(second)), 0):
        left = first[axis] if -axis <= len(first) else 1
        right = second[axis] if -axis <= len(second) else 1
        fits = fits & ((left == right) | (left == 1) | (right == 1))
        merged.append(right if left == 1 else left)
    return fits, merged
