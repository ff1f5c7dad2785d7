"""Turns recorded steps into a graph, and the model's hierarchy into the module that runs it."""

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fx_passes._torch_private import BUFFERS, MEMBER_TABLES, UNSAVED_BUFFERS
from fx_passes._traced_module import TracedModule, blank
from fx_passes._tracer.capture import Record
from fx_passes._tracer.findings import refusal
from fx_passes._tracer.sites import Site
from fx_passes._tracer.subject import Flags, Subject, has_extra_state
from fx_passes._tracer.tape import Step, substituted


def graph_of(steps: list[Step]) -> Graph:
    graph = Graph()
    nodes: dict[Step, Node] = {}
    stack_trace = functools.cache(_stack_trace)
    for step in steps:
        if step.op in ("get_attr", "call_module") and re.search(r'["\\\n]', step.target):
            raise refusal(step.site, f"FX cannot write the name {step.target!r} into code", "Rename it.")
        name = step.target.lstrip("*") if step.op == "placeholder" else None
        args, kwargs = substituted(step.args, nodes), substituted(step.kwargs, nodes)
        node = nodes[step] = graph.create_node(step.op, step.target, args, kwargs, name)
        if step.site.file:
            node.meta["stack_trace"] = stack_trace(step.site)
        if step.modules:
            node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in step.modules}
    return graph


def _stack_trace(site: Site) -> str:
    return f'  File "{site.file}", line {site.line}, in {site.function}\n    {site.source}\n'


def module_for(
    subject: Subject, signature: inspect.Signature, records: list[Record], flags: Flags
) -> TracedModule:
    """It has the model's names, and shares its leaves and tensors. Other modules become plain holders."""
    traced = blank(subject.name, signature)
    for table in MEMBER_TABLES:
        for name in vars(subject.root)[table]:
            if hasattr(traced, name):
                raise refusal(
                    subject.site, f"a GraphModule has its own {name!r}", "Trace a module that wraps this one."
                )
    if has_extra_state(subject.root):
        raise refusal(subject.site, "a GraphModule has no extra state", "Trace a module that wraps this one.")
    holders: dict[int, nn.Module] = {}

    def mirror(module: nn.Module, holder: nn.Module) -> nn.Module:
        holders[id(module)] = holder
        holder.training = flags[id(module)]
        vars(holder)[UNSAVED_BUFFERS].update(vars(module)[UNSAVED_BUFFERS])
        for table in MEMBER_TABLES[:2]:
            for name, tensor in vars(module)[table].items():
                *path, last = name.split(".")  # TensorDictParams has dots in its names
                vars(functools.reduce(_child, path, holder))[table][last] = tensor
        for name, child in vars(module)[MEMBER_TABLES[2]].items():
            if child is not None and not subject.is_leaf(child):
                child = holders.get(id(child)) or mirror(child, nn.Module())
            vars(holder)[MEMBER_TABLES[2]][name] = child
        return holder

    mirror(subject.root, traced)
    for record in records:
        for target in record.stores:
            path, _, name = target.rpartition(".")
            if name not in vars(holder := traced.get_submodule(path))[BUFFERS]:
                holder.register_buffer(name, getattr(subject.modules[path], name, None), persistent=False)
    for target in {step.target for record in records for step in record.steps if step.op == "get_attr"}:
        path, _, name = target.rpartition(".")
        if not hasattr(holder := traced.get_submodule(path), name):
            constants: dict[str, Any] = subject.constants.values
            vars(holder)[name] = (
                constants[name] if target in constants else operator.attrgetter(target)(subject.root)
            )
    return traced


def _child(holder: nn.Module, name: str) -> Any:
    return vars(holder)[MEMBER_TABLES[2]].setdefault(name, nn.Module())


@contextlib.contextmanager
def buffers_restored(traced: TracedModule) -> Iterator[None]:
    """Undoes a graph's assignments to its own buffers."""
    tables = [
        vars(module)[BUFFERS] for module in traced.modules() if module is traced or type(module) is nn.Module
    ]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)
