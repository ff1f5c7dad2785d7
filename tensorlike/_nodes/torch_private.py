"""What FX keeps to itself of how a graph becomes a module's `forward`."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch.fx import Graph, GraphModule

from tensorlike._nodes.regions import with_statements

# The starts of FX's lines for a node that finds a submodule or an attribute, and for any other call.
_LOOKUP: re.Pattern[str] = re.compile(
    r'(?m)^( +(\w+)(?: : [^=\n]+)? = )(?:getattr\()*self(?:\.\w+|, "[^"]*"\))+(?=[(;\n])'
)
_CALL: re.Pattern[str] = re.compile(r"(?m)^    (\w+) = (?=\w+\()")


class GeneratedForward:
    """The code that FX has just generated for a module."""

    def __init__(self, module: GraphModule) -> None:
        self._class: type[GraphModule] = type(module)
        self.text: str = vars(module)["_code"]

    def lookups(self) -> dict[str, str]:
        """The text of each lookup that `edit` finds, by the name of its node."""
        return {at[2]: at[0][len(at[1]) :] for at in _LOOKUP.finditer(self.text)}

    def calls(self) -> set[str]:
        """The names of the nodes that `edit` can give a prefix."""
        return set(_CALL.findall(self.text))

    def edit(self, lookups: Mapping[str, str], prefixes: Mapping[str, str], **names: object) -> None:
        """Compiles an edit of `forward`, which may use `names`. Each line keeps its number.

        Given by node name, a text in `lookups` replaces the `self.a.b` of a `get_attr` or `call_module`, and
        one in `prefixes` goes before the call of a function. FX's own hook, `on_generate_code`, would put the
        edits into `module.code` and into tracebacks too, and cannot add a global.
        """
        text = _LOOKUP.sub(lambda at: at[1] + lookups[at[2]] if at[2] in lookups else at[0], self.text)
        text = with_statements(_CALL.sub(lambda at: at[0] + prefixes.get(at[1], ""), text))
        forward = vars(self._class)["forward"]
        made: dict[str, Callable[..., object]] = {}
        forward.__globals__.update(names)
        exec(
            compile(text, forward.__code__.co_filename, "exec", dont_inherit=True), forward.__globals__, made
        )
        self._class.forward = made["forward"]


def graph_class(action: Callable[[GraphModule], None]) -> type[Graph]:
    """A class for a graph, or its copy, whose module is to get `action` whenever it has a new `forward`.

    FX has no hook for that. But it makes a class for each module, and tells a graph which module takes it.
    A module that has a `recompile` of its own is left alone.
    """

    def recompile(module: GraphModule) -> object:
        code = GraphModule.recompile(module)
        action(module)
        return code

    def adopt(graph: Graph, module: GraphModule | None) -> None:
        vars(graph)["_owning_module"] = module
        if isinstance(module, GraphModule) and type(module).recompile is GraphModule.recompile:
            cast(Any, type(module)).recompile = recompile

    class GuardedGraph(Graph):
        owning_module = property(vars(Graph)["owning_module"].fget, adopt)

        def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Graph:
            copy = super().__deepcopy__(memo)
            copy.__class__ = GuardedGraph
            return copy

        def __reduce__(self) -> tuple[object, ...]:
            return object.__new__, (Graph,), vars(self)

    return GuardedGraph
