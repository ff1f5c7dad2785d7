"""What `lower_guards` asks of a target."""

import abc
from collections.abc import Callable

from torch.fx import GraphModule, Node
from torch.fx.graph import PythonCode

from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.flow.inlining import Inliner


class Target(Emitter, abc.ABC):
    """One way of saving a module: the emitter for one graph, and the steps below, in the order they run."""

    name: str = ""  # as `lower_guards` takes it
    # Whether the code is right only while each number that it reads from the model keeps its type.
    fixes_number_types: bool = False
    draws_in_python: bool = False  # whether the saved module can call `random` and `numpy.random`
    inliner: type[Inliner] = Inliner  # which writes the blocks of branches and loops into the one graph

    def refusal(self, node: Node) -> str | None:
        """Why this target cannot have a node of the given graph, if so."""
        return None

    def prepare(self) -> None:
        """Edits the graph while it still has its guards."""

    def respell(self, nodes: list[Node]) -> None:
        """Rewrites what this target would compute wrongly or not at all. `nodes` are the model's own."""

    @abc.abstractmethod
    def finish(self, module: GraphModule) -> None:
        """Makes the last edits to the lowered module: those for regions, and for `keep` nodes."""

    @staticmethod
    def fault_in(module: GraphModule) -> str | None:
        """Why this target's compiler rejects a lowered module, if that can be known in advance."""
        return None

    @staticmethod
    def bars_onnx(module: GraphModule) -> bool:
        """Whether a lowered module has guards that `torch.onnx.export` would drop."""
        return bool(module.meta.get("lower_guards"))

    @staticmethod
    def recompile(module: GraphModule, generate: Callable[[], PythonCode]) -> PythonCode:
        """Gives a module its `forward`, by way of `generate`, which is FX's `recompile`."""
        return generate()

    @classmethod
    @abc.abstractmethod
    def saved(cls, module: GraphModule) -> GraphModule:
        """The form in which it is saved. `module` is a copy that has no tie to the model."""
