"""Turns recorded steps into a graph, and the model into the module that runs it."""

import functools
import inspect
import keyword
import operator
import re
from collections.abc import Collection, Sequence
from typing import cast

from torch.fx import Graph, Node
from torch.fx.node import Target

from fx_passes._live.facts import Fact
from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.places import Place
from fx_passes._live.watch import Reader, Watch
from fx_passes._runtime.control_flow import branch, holds, loop
from fx_passes._runtime.traced_module import Modes, TracedModule, Variant, blank, install
from fx_passes._sandbox.code.diagnostics import refusal
from fx_passes._sandbox.model import ModelInfo, has_extra_state
from fx_passes._torch_private.modules import MEMBER_TABLES
from fx_passes._tracer.paths.blocks import Block
from fx_passes._tracer.recorded_run import Recording
from fx_passes._tracer.values.steps import READ, WATCH, Role, Step, substituted, with_keeps
from tensorlike._internal import Origin

_UNWRITABLE: re.Pattern[str] = re.compile(r'["\\\n]')
_ADVICE = "the model has changed since it was traced; trace it again"


def graph_of(
    info: ModelInfo, steps: list[Step], whole: Collection[Place], names: Sequence[str] | None = None
) -> Graph:
    """`whole` has the places whose objects are passed on. A block is given the `names` of its operands."""
    graph = Graph()
    nodes: dict[Step, Node] = {}
    stack_trace = functools.cache(operator.attrgetter("stack_trace"))
    info.state.note_uses((step.op, step.target) for step in steps)
    steps, keys = _with_state(info, steps, whole)
    unnamed = iter(names or ())
    for step in steps:
        op, target, args, name = step.op, cast(Target, step.target), step.args, None
        if op in ("get_attr", "call_module"):
            _require_writable(step)
        elif op == "placeholder":
            name = str(target).lstrip("*") or next(unnamed)
        elif op == READ:
            op, target, args = "call_function", operator.getitem, keys[step]
            name = "_".join(re.findall("[A-Za-z0-9]+", keys[step][1].removeprefix("self"))) or "model"
        elif target is branch or target is loop:
            operands = [node.name for node in substituted(args[-1], nodes)]
            args = tuple(
                _block(info, graph, arg, whole, operands) if isinstance(arg, Block) else arg for arg in args
            )
        node = graph.create_node(op, target, name=name)  # which would search the arguments for sizes, slowly
        if args:
            node.args = substituted(args, nodes)
        if step.kwargs:
            node.kwargs = substituted(step.kwargs, nodes)
        if op == "placeholder" and names is not None:
            node.target = node.name
        nodes[step] = node
        if step.site.file:
            node.meta["stack_trace"] = stack_trace(step.site)
        if step.modules:
            node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in step.modules}
    return graph


def _block(info: ModelInfo, parent: Graph, block: Block, whole: Collection[Place], names: list[str]) -> Node:
    graph = graph_of(info, with_keeps(block.steps), whole, names)
    module = module_for(info, None, [graph])
    install(module, Modes([Variant({}, graph)], {}, {}))
    return parent.create_node("get_attr", info.constants.name_of(module, word=block.word))


def _require_writable(step: Step) -> None:
    name = str(step.target)
    if _UNWRITABLE.search(name) or any(map(keyword.iskeyword, name.split("."))):
        raise refusal(step.site, f"FX cannot write the name {name!r} into code", "Rename it.")


def with_watches(record: Recording, state: int = 0) -> list[Step]:
    """The steps, with a watch at the start and after each leaf or hook that may change the model's state."""
    info: ModelInfo = record.recorder.info
    after = record.recorder.known.after

    def watch(cases: list[list[Fact]], *args: object) -> Step:
        return Step(WATCH, None, args, {"cases": cases}, Role.OPERATION, info.site)

    steps = [step for step in record.steps if step.op == "placeholder"]
    steps.append(last := watch([list(case) for case in record.cases], state))
    for step in [step for step in record.steps if step.op != "placeholder"]:
        steps.append(step)
        if step in after:
            steps.append(last := watch([list(after[step].values())]))
    if not last.args:  # for another input, such code may have set a flag
        last.cases[0].extend(record.lasting)
    for place in record.stores:
        if any(fact.place == place for facts in record.cases for fact in facts):
            info.state.need(place, True)  # the next call reads what this one stores
    return steps


def _with_state(
    info: ModelInfo, given: list[Step], whole: Collection[Place]
) -> tuple[list[Step], dict[Step, tuple[Step | None, str]]]:
    """The steps, with those that check and read the model's state, and where each read finds its value."""
    inputs: list[Step] = [step for step in given if step.op == "placeholder"]
    steps: list[Step] = list(inputs)
    keys: dict[Step, tuple[Step | None, str]] = {}

    def held(tie: object) -> Step:
        steps.append(Step("get_attr", info.constants.name_of(tie), (), {}, Role.LOOKUP, info.site))
        return steps[-1]

    def call(target: object, tie: object, *rest: object, **keywords: object) -> Step:
        arguments = (held(tie), next(iter(inputs), None), *rest)
        steps.append(Step("call_function", target, arguments, keywords, Role.GUARD, info.site))
        return steps[-1]

    stretches: list[list[Step]] = [[]]
    for step in given[len(inputs) :]:
        stretches[-1].append(step)
        if step.op == WATCH or step.target is branch or step.target is loop:
            stretches.append([])
    for stretch in stretches:
        reads = [step for step in stretch if step.op == READ]
        places = _by_name([step.place for step in reads])
        values = call(current_values, Reader(info.state, places)) if reads else None
        for place in places.values():
            info.state.need(place, place in whole)
        keys.update({step: (values, name) for step, name in zip(reads, places, strict=True)})
        for step in stretch:
            cases = step.cases if step.op == WATCH else []
            if step.op != WATCH:
                steps.append(step)
            elif step.target is holds:
                step.op, step.args, step.kwargs = "call_function", (held(Watch(info.state, cases)),), {}
                steps.append(step)
            elif any(cases):
                origin = Origin.at(info.site, message=_ADVICE)[:6]
                call(unchanged, Watch(info.state, cases), "the graph holds only if {}", origin, assumed=True)
    return steps, keys


def _by_name(places: list[Place]) -> dict[str, Place]:
    named: dict[str, Place] = {}
    for place in places:
        name = place.label or "globals"
        while name in named:
            name += "'"
        named[name] = place
    return named


def module_for(info: ModelInfo, signature: inspect.Signature | None, graphs: list[Graph]) -> TracedModule:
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
