"""What FX keeps to itself: the fields of a GraphModule, the text of its code, and the tracer's tables."""

import re
from collections.abc import Callable, Mapping

import torch

# Where a GraphModule keeps its graph, whose public setter generates the code again, and that code.
GRAPH = "_graph"
_GENERATED = ("_code", "_lineno_map", "_prologue_start")
# The starts of FX's lines for a node that finds a submodule or an attribute, and for any other call.
_LOOKUP: re.Pattern[str] = re.compile(
    r'(?m)^( +(\w+)(?: : [^=\n]+)? = )(?:getattr\()*self(?:\.\w+|, "[^"]*"\))+(?=[(;\n])'
)
_CALL: re.Pattern[str] = re.compile(r"(?m)^    (\w+) = (?=\w+\()")


def generated_code(module: torch.fx.GraphModule) -> dict[str, object]:
    """The attributes that `recompile` has set for the current graph, so that they can be put back."""
    return {name: vars(module).get(name) for name in _GENERATED}


def editable_lookups(module: torch.fx.GraphModule) -> set[str]:
    """The names of the nodes whose lookups `edit_forward` finds in the code."""
    return {at[2] for at in _LOOKUP.finditer(vars(module)["_code"])}


def edit_forward(
    module: torch.fx.GraphModule, lookups: Mapping[str, str], prefixes: Mapping[str, str], **names: object
) -> None:
    """Compiles an edit of the generated `forward`, which may use `names`. Each line keeps its number.

    Given by node name, a text in `lookups` replaces the `self.a.b` of a `get_attr` or `call_module`, and one
    in `prefixes` goes before the call of a function. FX's own hook, `on_generate_code`, would put the edits
    into `module.code` and into tracebacks too, and cannot add a global.
    """
    text, forward = vars(module)["_code"], vars(type(module))["forward"]
    text = _LOOKUP.sub(lambda at: at[1] + lookups[at[2]] if at[2] in lookups else at[0], text)
    text = _CALL.sub(lambda at: at[0] + prefixes.get(at[1], ""), text)
    made: dict[str, Callable[..., object]] = {}
    forward.__globals__.update(names)
    exec(compile(text, forward.__code__.co_filename, "exec", dont_inherit=True), forward.__globals__, made)
    type(module).forward = made["forward"]


def drop_call_wrapper(module: torch.fx.GraphModule) -> None:
    """`recompile` wraps `__call__` to print the code of a failure, which costs as much as all our checks."""
    del type(module).__call__  # FX makes a class for each GraphModule


def spare_from_elimination(module: torch.nn.Module) -> None:
    """Makes dead-code elimination keep the calls of `module`. `has_side_effect` takes only functions."""
    vars(module)["_is_impure"] = True


def forget_tracer(module: torch.fx.GraphModule) -> None:
    """Keeps a saved module from naming the class that traced it, which loading would import."""
    module.graph._tracer_cls = module._tracer_cls = None


def qualified_name(target: Callable[..., object]) -> str:
    """The name under which generated code calls a node's target."""
    return torch.fx.node._get_qualified_name(target)


def stock_wrapped_functions() -> list[object]:
    """The functions that `torch.fx.wrap` has been called on. torch lists them nowhere."""
    places = torch.fx._symbolic_trace._wrapped_fns_to_patch
    return [namespace.get(name) for (_, name), namespace in places.items()]


def definition_site(graph: torch.fx.Graph) -> tuple[str, int, str]:
    """Where the traced function starts, which the stock tracer notes only for its generated code."""
    fields = graph._co_fields
    return fields.get("co_filename", ""), fields.get("co_firstlineno", 0), fields.get("co_name", "")
