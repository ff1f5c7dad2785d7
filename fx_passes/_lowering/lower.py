"""The steps of `lower_guards`."""

import warnings
from typing import Any, Literal, NamedTuple, cast

from torch.fx import GraphModule, Node

from fx_passes._graph.blocks import controls_in
from fx_passes._graph.guards import guards_in, require_graph_module
from fx_passes._lowering import standalone, state
from fx_passes._lowering.checks.containers import read_entries
from fx_passes._lowering.checks.guards import replace_guards
from fx_passes._lowering.containers import make_stores_of_changes, refuse_draws
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.flow.inlining import Inliner
from fx_passes._lowering.following import LoweredFollower, lowerable_copy
from fx_passes._lowering.inputs import dynamic_shapes
from fx_passes._lowering.targets import target_named
from fx_passes._lowering.targets.base import Target
from fx_passes._runtime.traced_module import TracedModule
from tensorlike import SpecError
from tensorlike._internal import Site


def lower_guards(
    traced: GraphModule, target: Literal["fx", "script", "export", "onnx"] = "fx"
) -> GraphModule:
    """Rewrites a traced module's guards as torch's own assertions, so that it runs without this library.

    `target` says how it will be saved: "fx" for `torch.save` and `to_folder`, "script" for
    `torch.jit.script`, "export" for `torch.export.export`, "onnx" for `torch.onnx.export`. A guard that
    plain operations cannot express raises `SpecError` with its line. `meta["lower_guards"]` lists what was
    lowered. For ONNX, `meta["dynamic_shapes"]` names the dynamic sizes as the Specs do.

    >>> traced = torch.fx.symbolic_trace(lambda x: tl.assert_shape(x, "batch 4") * 2)
    >>> fx_passes.lower_guards(traced)(torch.ones(2, 3))
    Traceback (most recent call last):
    AssertionError: ...: expected [batch, 4]
      guard at ...
    """
    kind = target_named(target)
    standalone.require_plain_signature(require_graph_module(traced))
    try:
        module, lost_errors = _lowered_or_pinned(traced, kind)
    except NotLowerableError as cause:
        flat = '\n  With paths="flat", `trace` unrolls the loops.' if _first_loop(traced) else ""
        raise SpecError(_refusal(cause) + flat) from None
    if target == "onnx":
        module.meta["dynamic_shapes"] = dynamic_shapes(traced)
    if lost_errors:
        warnings.warn(
            "torch's assertions cannot raise another class, so error= only shows in the message of: "
            + ", ".join(lost_errors),
            stacklevel=2,
        )
    return module


class _Lowered(NamedTuple):
    module: LoweredFollower
    lost_errors: list[str]


def _lowered_or_pinned(traced: GraphModule, kind: type[Target]) -> _Lowered:
    """With its loops as loops if the target can have them, and else unrolled as the example ran them."""
    try:
        return _lowered(traced, kind, pins_loops=False)
    except NotLowerableError as cause:
        if (loop := _first_loop(traced)) is None:
            raise
        reason = f"{cause}{_where(cause.node)}"
    pinned, site = _lowered(traced, kind, pins_loops=True), Site.of_node(loop) or Site()
    message = f"lowering for {kind.name!r} pins each loop to the rounds of the example: {reason}"
    warnings.warn_explicit(message, UserWarning, site.file, site.line)
    return pinned


def _first_loop(traced: GraphModule) -> Node | None:
    return next((control.node for control in controls_in(traced.graph) if control.is_loop), None)


def _lowered(traced: GraphModule, kind: type[Target], pins_loops: bool) -> _Lowered:
    module = lowerable_copy(traced, kind)
    inliner, first = kind.inliner(module, pins_loops), next(controls_in(traced.graph), None)
    if first is not None:
        module.graph = inliner.inlined()
    for name in [name for name, value in vars(module).items() if isinstance(value, TracedModule)]:
        del vars(module)[name]  # the blocks, those of the other mode too
    watches = state.watches_in(module.graph)
    watches += state.watch_number_types(module.graph) if kind.fixes_number_types else []
    vars(module)["_watches"] = module._watches + tuple(watches)
    if isinstance(traced, TracedModule):
        standalone.pin_flags(module, traced._flags_beyond_graph())
    state.drop_checks_of_own_tensors(module.graph)
    module.meta["lower_guards"] = [str(guard) for guard in guards_in(module.graph)]
    emit = kind(module.graph)  # pyre-ignore[45]: a subclass, and so not abstract
    _rewrite(module, emit, inliner)
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="call_module")):
        if isinstance(child := module.get_submodule(name), GraphModule):
            module._shadow_submodule(name, lowered := lower_guards(child, cast(Any, kind.name)))
            module.meta["lower_guards"] += lowered.meta["lower_guards"]
    emit.finish(module)
    module.graph.lint()
    module.recompile()
    if first is not None and (fault := kind.fault_in(module)) is not None:
        raise NotLowerableError(fault, first.node)
    return _Lowered(module, list(emit.lost_errors))


def _rewrite(module: LoweredFollower, target: Target, inliner: Inliner) -> None:
    graph = module.graph
    make_stores_of_changes(graph)
    if not target.draws_in_python:
        refuse_draws(graph)
    state.require_unread_stores(graph, inliner.branches_on_state)
    elsewhere = state.respell_state(module, len(module._elsewhere))
    vars(module)["_elsewhere"] = module._elsewhere + tuple(elsewhere)
    for node in graph.nodes:
        if (cause := target.refusal(node)) is not None:
            raise NotLowerableError(cause, node)
    read_entries(target)
    standalone.call_numpy_directly(graph)
    standalone.call_zip_directly(graph)
    standalone.require_plain_nodes(graph, inliner.own)
    target.prepare()
    target.respell(replace_guards(target))
    target.erase_unused()


def _where(node: Node | None) -> str:
    return f"\n{site.stack_trace.rstrip()}" if node and (site := Site.of_node(node)) else ""


def _refusal(cause: NotLowerableError) -> str:
    node = cause.node
    assert node is not None
    guard = next((guard for guard in guards_in(node.graph) if guard.node is node), None)
    if guard is None:
        return f"cannot lower the node {node.name!r}: {cause}{_where(node)}"
    assumptions = ", assumptions=True" if guard.assumed else ""
    return (
        f"cannot lower the {guard}\n  {cause}\n"
        f"  To deploy without it, call strip_guards(traced, kind={guard.kind!r}{assumptions}) first."
    )
