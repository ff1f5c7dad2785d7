"""`lower_guards`: rewrites guards into plain torch operations, for a machine that lacks this library.

It imports the folders up to `_passes`.
"""

import warnings
from typing import Literal

from torch.fx import GraphModule, Node

from fx_passes._graph.guards import Guard, guards_in, require_graph_module
from fx_passes._lowering.containers import open_containers
from fx_passes._lowering.dialects import respell, type_inputs
from fx_passes._lowering.emitter import TARGETS, Emitter, NotLowerableError
from fx_passes._lowering.following import lowerable_copy
from fx_passes._lowering.guards import Lowering
from fx_passes._lowering.regions import assert_outside_regions, has_regions
from fx_passes._lowering.standalone import (
    call_numpy_directly,
    close_regions,
    drop_markers,
    make_reloadable,
    pin_flags,
    require_plain_nodes,
    require_plain_signature,
)
from fx_passes._lowering.state import (
    drop_checks_of_own_tensors,
    require_unread_stores,
    respell_state,
    take_out_watches,
    watch_number_types,
)
from fx_passes._runtime.traced_module import TracedModule
from tensorlike import SpecError
from tensorlike._internal import _nodes


def lower_guards(traced: GraphModule, target: Literal["fx", "script", "export"] = "fx") -> GraphModule:
    """A module that rejects the same inputs with torch's own assertions, so that it is saved without us.

    `target` says how it will be saved: "fx" for `torch.save` and `to_folder`, "script" for
    `torch.jit.script`, "export" for `torch.export.export`. A guard that plain operations cannot express
    raises `SpecError` with its line. `meta["lower_guards"]` lists what was lowered.
    """
    if target not in TARGETS:
        raise SpecError(f"target must be 'fx', 'script' or 'export', got {target!r}")
    require_plain_signature(require_graph_module(traced))
    module = lowerable_copy(traced, target)
    watches = module._watches + tuple(take_out_watches(module.graph))
    watches += () if target == "fx" else tuple(watch_number_types(module.graph))
    if isinstance(traced, TracedModule):
        pin_flags(module, traced._flags_beyond_graph())
    drop_checks_of_own_tensors(module.graph)
    guards = {guard.node: guard for guard in guards_in(module.graph)}
    report = [str(guard) for guard in guards.values()]
    emit = Emitter(module.graph, target)
    try:
        require_unread_stores(module.graph)
        elsewhere = module._elsewhere + tuple(respell_state(module, len(module._elsewhere)))
        vars(module).update(_watches=watches, _elsewhere=elsewhere)
        open_containers(emit)
        guards = {guard.node: guard for guard in guards_in(module.graph)}
        call_numpy_directly(module.graph, target)
        require_plain_nodes(module.graph)
        _replace(guards, emit)
    except NotLowerableError as cause:
        raise SpecError(_refusal(cause, guards)) from None
    drop_markers(module.graph, target)
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="call_module")):
        child = module.get_submodule(name)
        if isinstance(child, GraphModule):
            module._shadow_submodule(name, lowered := lower_guards(child, target))
            report += lowered.meta["lower_guards"]
    if target == "fx":
        make_reloadable(module, moves_state=False)
    elif target == "export":
        close_regions(module)
    if emit.lost_errors:
        warnings.warn(
            "torch's assertions cannot raise another class, so error= only shows in the message of: "
            + ", ".join(emit.lost_errors),
            stacklevel=2,
        )
    module.meta["lower_guards"] = report
    module.graph.lint()
    module.recompile()
    return module


def _replace(guards: dict[Node, Guard], emit: Emitter) -> None:
    graph = emit.graph
    if emit.target == "script":
        type_inputs(emit)
    lowering = Lowering(emit)
    replaced: list[Node] = []
    others: list[Node] = []
    for node in list(graph.nodes):
        if node in guards or node.target is _nodes.bound:
            replaced.append(node)
            with graph.inserting_before(node):
                try:
                    lowering.lower(node)
                except NotLowerableError as cause:
                    raise NotLowerableError(str(cause), node) from None
        else:
            others.append(node)
    for node in reversed(replaced):
        if node.users:
            raise NotLowerableError("its names are passed out of the graph", node)
        graph.erase_node(node)
    if emit.target != "fx":
        respell(emit, others)
    emit.erase_unused()
    if emit.target == "export" and has_regions(graph):
        assert_outside_regions(graph)


def _refusal(cause: NotLowerableError, guards: dict[Node, Guard]) -> str:
    node = cause.node
    assert node is not None
    if node not in guards:
        where = "".join(f"\n  {line.strip()}" for line in (node.stack_trace or "").splitlines()[-2:])
        return f"cannot lower the node {node.name!r}: {cause}{where}"
    guard = guards[node]
    assumptions = ", assumptions=True" if guard.assumed else ""
    return (
        f"cannot lower the {guard}\n  {cause}\n"
        f"  To deploy without it, call strip_guards(traced, kind={guard.kind!r}{assumptions}) first."
    )
