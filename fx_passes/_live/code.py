"""Makes the code that FX generates for a following module quicker."""

import re
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fx_passes._torch_private import MEMBER_TABLES

_LOOKUP: re.Pattern[str] = re.compile(
    r'^    (\w+) = (?:getattr\()*self(?:\.\w+|, "[^"]*"\))+(?=[(;\n])', re.MULTILINE
)


def with_direct_lookups(run: Any, source: str, graph: Graph) -> Any:
    """`run` again, without `Module.__getattr__`, which costs a microsecond for each dot in a name."""
    nodes: dict[str, Node] = {
        node.name: node for node in graph.nodes if node.op in ("call_module", "get_attr")
    }

    def direct(lookup: re.Match[str]) -> str:
        node, owner = nodes.get(lookup[1]), graph.owning_module
        if node is None or owner is None:
            return lookup[0]
        text = "self"
        for name in str(node.target).split("."):
            is_child = isinstance(owner, nn.Module) and name in vars(owner)[MEMBER_TABLES[2]]
            if not is_child and not name.isidentifier():
                return lookup[0]
            text += f".{MEMBER_TABLES[2]}[{name!r}]" if is_child else f".{name}"
            owner = vars(owner)[MEMBER_TABLES[2]][name] if is_child else None
        return f"    {node.name} = {text}"

    if not nodes:
        return run
    made: dict[str, Any] = {}
    code = compile(_LOOKUP.sub(direct, source), run.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, run.__globals__, made)
    return made["forward"]
