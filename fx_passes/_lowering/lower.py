"""The steps of `lower_guards`."""

import warnings
from typing import Literal

from torch.fx import GraphModule

from fx_passes._graph.guards import Guard, guards_in, require_graph_module
from fx_passes._lowering import standalone, state
from fx_passes._lowering.checks.containers import read_entries
from fx_passes._lowering.checks.guards import replace_guards
from fx_passes._lowering.emitter import NotLowerableError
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
    module = lowerable_copy(traced, kind)
    watches = state.watches_in(module.graph)
    watches += state.watch_number_types(module.graph) if kind.fixes_number_types else []
    vars(module)["_watches"] = module._watches + tuple(watches)
    if isinstance(traced, TracedModule):
        standalone.pin_flags(module, traced._flags_beyond_graph())
    state.drop_checks_of_own_tensors(module.graph)
    guards = guards_in(module.graph)
    emit = kind(module.graph)  # pyre-ignore[45]: a subclass, and so not abstract
    try:
        _rewrite(module, emit)
    except NotLowerableError as cause:
        raise SpecError(_refusal(cause, guards)) from None
    module.meta["lower_guards"] = [str(guard) for guard in guards]
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="call_module")):
        if isinstance(child := module.get_submodule(name), GraphModule):
            module._shadow_submodule(name, lowered := lower_guards(child, target))
            module.meta["lower_guards"] += lowered.meta["lower_guards"]
    emit.finish(module)
    if target == "onnx":
        module.meta["dynamic_shapes"] = dynamic_shapes(traced)
    if emit.lost_errors:
        warnings.warn(
            "torch's assertions cannot raise another class, so error= only shows in the message of: "
            + ", ".join(emit.lost_errors),
            stacklevel=2,
        )
    module.graph.lint()
    module.recompile()
    return module


def _rewrite(module: LoweredFollower, target: Target) -> None:
    graph = module.graph
    state.require_unread_stores(graph)
    elsewhere = state.respell_state(module, len(module._elsewhere))
    vars(module)["_elsewhere"] = module._elsewhere + tuple(elsewhere)
    for node in graph.nodes:
        if (cause := target.refusal(node)) is not None:
            raise NotLowerableError(cause, node)
    read_entries(target)
    standalone.call_numpy_directly(graph)
    standalone.require_plain_nodes(graph)
    target.prepare()
    target.respell(replace_guards(target))
    target.erase_unused()


def _refusal(cause: NotLowerableError, guards: list[Guard]) -> str:
    node = cause.node
    assert node is not None
    guard = next((guard for guard in guards if guard.node is node), None)
    if guard is None:
        where = f"\n{site.stack_trace.rstrip()}" if (site := Site.of_node(node)) else ""
        return f"cannot lower the node {node.name!r}: {cause}{where}"
    assumptions = ", assumptions=True" if guard.assumed else ""
    return (
        f"cannot lower the {guard}\n  {cause}\n"
        f"  To deploy without it, call strip_guards(traced, kind={guard.kind!r}{assumptions}) first."
    )
