"""Turns recorded steps into a graph, and the model into the module that runs it."""

import functools
import inspect
import keyword
import operator
import re
from typing import cast

from torch.fx import Graph, Node
from torch.fx.node import Target

from fx_passes._live.facts import Fact
from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.places import Place
from fx_passes._live.watch import Reader, Watch
from fx_passes._runtime.traced_module import TracedModule, blank
from fx_passes._sandbox.code.diagnostics import refusal
from fx_passes._sandbox.model import ModelInfo, has_extra_state
from fx_passes._torch_private.modules import MEMBER_TABLES
from fx_passes._tracer.recorded_run import Recording
from fx_passes._tracer.values.steps import READ, Role, Step, substituted
from tensorlike._internal import Origin

_ADVICE = "the model has changed since it was traced; trace it again"


def graph_of(info: ModelInfo, record: Recording) -> Graph:
    graph = Graph()
    nodes: dict[Step, Node] = {}
    stack_trace = functools.cache(operator.attrgetter("stack_trace"))
    steps, keys = _with_state(info, record)
    for step in steps:
        op, target, args, name = step.op, cast(Target, step.target), step.args, None
        if op in ("get_attr", "call_module"):
            _require_writable(step)
        elif op == "placeholder":
            name = str(target).lstrip("*")
        elif op == READ:
            op, target, args = "call_function", operator.getitem, keys[step]
            name = "_".join(re.findall("[A-Za-z0-9]+", keys[step][1].removeprefix("self"))) or "model"
        node = graph.create_node(op, target, substituted(args, nodes), substituted(step.kwargs, nodes), name)
        nodes[step] = node
        if step.site.file:
            node.meta["stack_trace"] = stack_trace(step.site)
        if step.modules:
            node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in step.modules}
    info.state.note_uses((step.op, step.target) for step in record.steps)
    return graph


def _require_writable(step: Step) -> None:
    name = str(step.target)
    if re.search(r'["\\\n]', name) or any(map(keyword.iskeyword, name.split("."))):
        raise refusal(step.site, f"FX cannot write the name {name!r} into code", "Rename it.")


def _with_state(info: ModelInfo, record: Recording) -> tuple[list[Step], dict[Step, tuple[Step | None, str]]]:
    """The steps, with those that check and read the model's state, and where each read finds its value."""
    inputs: list[Step] = [step for step in record.steps if step.op == "placeholder"]
    steps: list[Step] = list(inputs)
    keys, known = {}, record.recorder.known

    def call(target: object, tie: object, *rest: object, **keywords: object) -> Step:
        held = Step("get_attr", info.constants.name_of(tie), (), {}, Role.LOOKUP, info.site)
        arguments = (held, next(iter(inputs), None), *rest)
        steps.extend([held, Step("call_function", target, arguments, keywords, Role.GUARD, info.site)])
        return steps[-1]

    for cases, stretch in _stretches(record):
        if any(cases):
            origin = Origin.at(info.site, message=_ADVICE)[:6]
            call(unchanged, Watch(info.state, cases), "the graph holds only if {}", origin, assumed=True)
        reads = [step for step in stretch if step.op == READ]
        places = _by_name([step.place for step in reads])
        values = call(current_values, Reader(info.state, places)) if reads else None
        for place in places.values():
            info.state.need(place, place in known.whole)
        keys.update({step: (values, name) for step, name in zip(reads, places, strict=True)})
        steps += stretch
    for place in record.stores.keys() & {fact.place for facts in record.cases for fact in facts}:
        info.state.need(place, True)  # the next call reads what this one stores
    return steps, keys


def _stretches(record: Recording) -> list[tuple[list[list[Fact]], list[Step]]]:
    """The facts to check, and the steps that follow, up to each leaf or hook that may change the state."""
    after = record.recorder.known.after
    stretches: list[tuple[list[list[Fact]], list[Step]]] = [(record.cases, [])]
    for step in record.steps:
        if step.op != "placeholder":
            stretches[-1][1].append(step)
        if step in after:
            stretches.append(([list(after[step].values())], []))
    if len(stretches) > 1:  # for another input, such code may have set a flag
        stretches[-1][0][0].extend(record.lasting)
    return stretches


def _by_name(places: list[Place]) -> dict[str, Place]:
    named: dict[str, Place] = {}
    for place in places:
        name = place.label or "globals"
        while name in named:
            name += "'"
        named[name] = place
    return named


def module_for(info: ModelInfo, signature: inspect.Signature, graphs: list[Graph]) -> TracedModule:
    """It has the model's own tables of submodules and tensors, and holds the constants of these graphs."""
    traced = blank(info.name, signature)
    for table in MEMBER_TABLES:
        for name in vars(info.root)[table]:
            if TracedModule._has_own(name):
                raise refusal(
                    info.site, f"a GraphModule has its own {name!r}", "Trace a module that wraps this one."
                )
    if has_extra_state(info.root):
        raise refusal(info.site, "a GraphModule has no extra state", "Trace a module that wraps this one.")
    vars(traced)["_shares_hooks"] = info.shares_hooks
    vars(traced)["_has_models_hooks_in_graph"] = info.call is info.root and not info.shares_hooks
    traced._follow_state(info.state)
    constants = info.constants.values
    for target in {node.target for graph in graphs for node in graph.find_nodes(op="get_attr")}:
        if target in constants:
            vars(traced)[target] = constants[target]
    return traced
