"""The GraphModule that `trace` returns. Saved modules name `restore`, so that is a stored format."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fx_passes._live.module import FollowingModule, with_own_containers
from fx_passes._live.places import Place
from fx_passes._live.reunion import Reunion, marker_of
from fx_passes._live.state import State
from fx_passes._live.state_nodes import supposing
from fx_passes._runtime.entry_point import entry_point, runner
from fx_passes._runtime.graph_data import fingerprint, from_data, to_data
from fx_passes._torch_private import GENERATED, GRAPH, HOOK_TABLES, MEMBER_TABLES
from tensorlike import GuardError
from tensorlike._internal import stored_in

_EDITED = (
    "this module has one graph for train() and another for eval(), and only the other one has been edited. "
    "Make the edit in this mode too, or trace again"
)


@dataclasses.dataclass
class Variant:
    """A graph, and the `training` flags for which it holds."""

    flags: dict[str, bool]
    graph: Graph
    edits: int = 0  # how many an outsider has made, not counting the removal of dead code
    fingerprint: int | None = None
    run: Callable[..., object] | None = None
    generated: dict[str, object] = dataclasses.field(default_factory=dict)  # what FX keeps of its code


@dataclasses.dataclass
class Modes:
    variants: list[Variant]
    exceptions: dict[bool, dict[str, bool]]  # the flags that the model's own `train` sets otherwise
    refusals: dict[bool, str]  # why a mode has no graph
    active: int = 0  # the graph that was last looked at
    # What else the model's own `train` sets, for a saved module, which lacks that method.
    settings: dict[bool, dict[Place, object]] = dataclasses.field(default_factory=dict)


class TracedModule(FollowingModule):
    """Keeps the model's signature, has a graph for each mode, and is saved as nodes, not as code."""

    _modes: Modes | None = None
    _signature: inspect.Signature | None = None

    @property
    def graph(self) -> Graph:
        """That of the mode which the model is in."""
        modes = self._modes
        if modes is not None and len(modes.variants) > 1 and self._fitting_variant(modes) != modes.active:
            self._show_variant(modes, self._fitting_variant(modes))
        graph: Graph = self.__dict__[GRAPH]
        return graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        if self._modes is not None:
            self._show_variant(self._modes, self._fitting_variant(self._modes))
        vars(self)[GRAPH], graph.owning_module = graph, self
        self.recompile()

    @property
    def code(self) -> str:
        self.graph  # noqa: B018  # brings the code of the current mode
        return super().code

    def recompile(self) -> Any:
        """Also notices edits that the graph of the other mode lacks."""
        modes = self._modes
        if modes is None:
            return super().recompile()
        modes.variants[modes.active].graph = vars(self)[GRAPH]
        for variant in modes.variants if len(modes.variants) > 1 else ():
            if (now := fingerprint(variant.graph)) != variant.fingerprint:
                variant.edits, variant.fingerprint = variant.edits + 1, now
        return self._compile_all(modes)

    def _compile_all(self, modes: Modes) -> Any:
        shown = modes.variants[modes.active]
        code = None
        for variant in sorted(modes.variants, key=lambda variant: variant is shown):
            vars(self)[GRAPH], variant.graph.owning_module = variant.graph, self
            code = FollowingModule.recompile(self)
            variant.run = runner(type(self).forward, variant.graph, self._signature)
            variant.generated = {name: vars(self).get(name) for name in GENERATED}
        self._enter_by(modes)
        return code

    def _enter_by(self, modes: Modes) -> None:
        run, has_choice = modes.variants[modes.active].run, len(modes.variants) > 1 or bool(modes.refusals)
        type(self).forward = entry_point(_choosing if has_choice else run, run)

    def _show_variant(self, modes: Modes, index: int) -> None:
        modes.active = index
        vars(self).update({GRAPH: modes.variants[index].graph, **modes.variants[index].generated})

    def _fitting_variant(self, modes: Modes) -> int:
        """If no graph fits the flags, the guards of any one will say so."""
        for index, variant in enumerate(modes.variants):
            if self._fits_variant(variant):
                return index
        return modes.active

    def _fits_variant(self, variant: Variant) -> bool:
        for path, flag in variant.flags.items():
            module: Any = self
            for name in path.split(".") if path else ():
                module = getattr(module, MEMBER_TABLES[2]).get(name)
                if module is None:
                    return False
            if module.training != flag:
                return False
        return True

    def _current_variant(self) -> Variant:
        """The graph to run now."""
        modes = self._modes
        assert modes is not None
        index = self._fitting_variant(modes)
        variant = modes.variants[index]
        if any([variant.edits < other.edits for other in modes.variants]):  # noqa: C419  # for dynamo
            raise GuardError(_EDITED)
        if self.training in modes.refusals:
            is_as_traced = index == 0 and variant.flags.get("", self.training) == self.training
            if not (is_as_traced and self._fits_variant(variant)):
                raise GuardError(modes.refusals[self.training])
        return variant

    def train(self, mode: bool = True) -> "TracedModule":
        super().train(mode)
        modes, state = self._modes, self._tied_state
        if modes is not None and state is not None and state.is_skeleton:
            for path, flag in modes.exceptions.get(mode, {}).items():
                self.get_submodule(path).training = flag
            for place, value in modes.settings.get(mode, {}).items():
                state.assign(place, value)
        return self

    def eval(self) -> "TracedModule":
        if self._followed_state.is_skeleton:
            return self.train(False)
        super().eval()
        return self

    def _flags_beyond_graph(self) -> list[str]:
        """The submodules whose `training` flag this class looks after, and not the graph."""
        if self._modes is None:
            return []
        paths = [path for flags in self._modes.exceptions.values() for path in flags]
        paths += [""] * bool(self._modes.refusals or any(self._modes.settings.values()))
        return list(dict.fromkeys(paths))

    def _own_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in super()._own_attributes().items() if name != "_modes"}

    def _graphs(self, portable: bool) -> dict[str, Any]:
        """The graphs as plain data."""
        modes = self._modes or Modes([Variant({}, self.graph)], {}, {})
        variants = [(each.flags, to_data(each.graph, portable), each.edits) for each in modes.variants]
        return {**vars(modes), "variants": variants}

    def __reduce__(self) -> tuple[Any, ...]:
        parts = (type(self).__name__, self._own_attributes(), self._graphs(portable=True))
        return restore, (*parts, (Reunion(), marker_of(self._followed_state)))

    def _copied_with(self, duplicate: Callable[[dict[str, Any]], dict[str, Any]]) -> "TracedModule":
        modes = self._graphs(portable=False)
        modes["settings"] = duplicate({"settings": modes["settings"]})["settings"]
        return restore(type(self).__name__, duplicate(self._own_attributes()), modes)


def _choosing(module: TracedModule, *values: Any) -> Any:
    run = module._current_variant().run
    assert run is not None
    return run(module, *values)


def blank(name: str, signature: inspect.Signature | None) -> TracedModule:
    module = TracedModule(nn.Module(), Graph(), name if name.isidentifier() else "GraphModule")
    vars(module)["_signature"] = signature
    return module


def install(module: TracedModule, modes: Modes, is_compiled: bool = False) -> None:
    """`is_compiled` says that each graph has its code already, from a module of the same model."""
    vars(module)["_modes"] = modes
    for variant in modes.variants:
        variant.graph.owning_module = module
        variant.fingerprint = fingerprint(variant.graph) if len(modes.variants) > 1 else None
    if is_compiled:
        module._show_variant(modes, modes.active)
        module._enter_by(modes)
    else:
        module._compile_all(modes)


def edited(module: TracedModule, edit: Callable[[FollowingModule], None]) -> TracedModule:
    """A copy that shares the state, after `edit` has seen it with each graph, the current one last."""
    shown = module.graph
    result = module._copied_with(with_own_containers)
    modes, vars(result)["_modes"] = result._modes, None
    assert modes is not None and module._modes is not None
    is_shown = [variant.graph is shown for variant in module._modes.variants]
    for _, variant in sorted(zip(is_shown, modes.variants, strict=True), key=lambda pair: pair[0]):
        result.meta, result.graph = dict(module.meta), variant.graph
        mode = variant.flags.get("", result.training)
        with supposing(modes.settings.get(mode, {}) if mode != result.training else {}):
            edit(result)
        result.graph.lint()
        variant.graph = result.graph
    install(result, modes)
    return result


@stored_in("fx_passes._traced_module")
def restore(
    name: str, attributes: dict[str, Any], modes: dict[str, Any], kin: tuple[Reunion, set[str]] | None = None
) -> TracedModule:
    module = blank(name, None)
    module._adopt_attributes(
        attributes if "_tied_state" in attributes else _from_version_1(attributes, modes)
    )
    variants = [Variant(flags, from_data(nodes), edits) for flags, nodes, edits in modes["variants"]]
    install(module, Modes(**{**modes, "variants": variants}))
    if kin is not None:
        kin[0].expect(module, kin[1])
    return module


def _from_version_1(attributes: dict[str, Any], modes: dict[str, Any]) -> dict[str, Any]:
    """There, the traced module held its state itself."""
    fxs = vars(GraphModule(nn.Module(), Graph())).keys() - {*MEMBER_TABLES, *HOOK_TABLES, "training"}
    own = {name: value for name, value in attributes.items() if name in fxs or name == "_signature"}
    state = State(nn.Module())
    state.is_skeleton = True
    vars(state.model).update({name: value for name, value in attributes.items() if name not in own})
    for _, nodes, _ in modes["variants"]:
        state.note_uses((op, target) for op, _, target, *_ in nodes)
    return {**own, "_tied_state": state}
