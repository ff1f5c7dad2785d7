"""What FX keeps to itself: the fields of a GraphModule, the text of its code, and the tracer's tables."""

import dataclasses
from collections.abc import Callable

import torch
from torch.fx.graph import PythonCode

# Where a GraphModule keeps its graph, whose public setter generates the code again, and that code.
GRAPH = "_graph"
_GENERATED = ("_code", "_lineno_map", "_prologue_start")
_BLANK = "def forward(self): pass"


def generated_code(module: torch.fx.GraphModule) -> dict[str, object]:
    """The attributes that `recompile` has set for the current graph, so that they can be put back."""
    return {name: vars(module).get(name) for name in _GENERATED}


def recompile_uncompiled(module: torch.fx.GraphModule, recompile: Callable[[], PythonCode]) -> PythonCode:
    """Has FX's `recompile` write the code but compile a blank, for a caller that compiles an edit of it."""
    graph: torch.fx.Graph = vars(module)[GRAPH]
    written: list[PythonCode] = []
    write: Callable[..., PythonCode] = graph.python_code

    def blank(*args: object, **kwargs: object) -> PythonCode:
        written.append(write(*args, **kwargs))
        return written[0] if kwargs.get("record_func") else dataclasses.replace(written[0], src=_BLANK)

    vars(graph)["python_code"] = blank
    try:
        code = recompile()
    finally:
        del vars(graph)["python_code"]
    if code is not written[0]:  # or else FX has put marks for the profiler into it
        file = vars(type(module))["forward"].__code__.co_filename
        vars(module)["_code"] = torch.fx.graph_module._loader.eval_cache[file] = written[0].src
    return written[0]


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
