"""Cuts a graph's ties to this library other than its guards and the model's state, or refuses them."""

import functools
import importlib
import inspect
import itertools
import operator
from collections.abc import Collection
from inspect import Parameter

from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.guard_nodes import is_guard
from fx_passes._graph.guard_writing import add_require
from fx_passes._graph.nodes import first_after_inputs, name_read
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._runtime.control_flow import meets
from fx_passes._runtime.targets import columns, draw, keep, numpy_number
from fx_passes._torch_private.modules import BUFFERS
from tensorlike import SpecError
from tensorlike._internal import Origin


def require_plain_signature(traced: GraphModule) -> None:
    kinds = {parameter.kind for parameter in inspect.signature(traced.forward).parameters.values()}
    if {Parameter.VAR_POSITIONAL, Parameter.KEYWORD_ONLY} <= kinds:
        raise SpecError(
            "cannot lower a forward that has keyword-only parameters after *args: "
            "a plain GraphModule would fill them by position"
        )


def pin_flags(module: GraphModule, paths: list[str]) -> None:
    """A plain module's `train()` sets every flag alike, where the model's own did something else."""
    graph = module.graph
    with graph.inserting_before(first_after_inputs(graph)):
        for path in paths:
            name, flag = f"{path}.training".lstrip("."), module.get_submodule(path).training
            condition = graph.call_function(operator.eq, (graph.create_node("get_attr", name), flag))
            words = f"the graph holds only if {'' if flag else 'not '}{name}"
            add_require(graph, condition, words, (), Origin(), assumed=True)


def call_numpy_directly(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=numpy_number):
        name, args, kwargs = node.args
        node.target, node.args, node.kwargs = getattr(importlib.import_module("numpy"), name), args, kwargs


def call_zip_directly(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=columns):
        with graph.inserting_before(node):
            rows, strict = [*node.args, node.kwargs.get("strict", False)][:2]
            kind = graph.call_function(type, (graph.call_function(zip),))
            zipping = graph.call_function(functools.partial, (kind,), {"strict": strict})
            calls = graph.call_function(itertools.starmap, (zipping, [rows]))
            node.target, node.args, node.kwargs = tuple, (graph.call_function(next, (calls,)),), {}


def require_plain_nodes(graph: Graph, own: Collection[Node]) -> None:
    """`own` are the nodes that lowering has added."""
    for node in graph.nodes:
        package = str(getattr(node.target, "__module__", "")).partition(".")[0]
        if node.target is operator.setitem and _is_table_of_buffers(node.args[0]):
            problem = f"a saved graph would lose the assignment to {node.args[1]!r}"
            raise NotLowerableError(f"{problem}; use copy_ instead", node)
        is_ours = node.op == "call_function" and package in ("tensorlike", "fx_passes")
        if is_ours and not (
            is_guard(node) or name_read(node) or node.target in (keep, meets, draw) or node in own
        ):
            raise NotLowerableError(
                "it calls this library; if a pass added it, lower the module that the pass was given", node
            )


def _is_table_of_buffers(value: object) -> bool:
    return isinstance(value, Node) and value.op == "get_attr" and str(value.target).split(".")[-1] == BUFFERS
