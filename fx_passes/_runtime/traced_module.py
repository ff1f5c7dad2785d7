"""The GraphModule that `trace` returns. Saved modules name `restore`, so that is a stored format."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.fx import Graph
from torch.fx.graph import PythonCode

from fx_passes._live.module import Duplicate, FollowingModule, with_own_containers
from fx_passes._live.places import Place
from fx_passes._live.reunion import Reunion
from fx_passes._live.sharing import FXS_OWN, TABLES
from fx_passes._live.state import State
from fx_passes._live.state_nodes import supposing
from fx_passes._runtime.control_flow import own_blocks
from fx_passes._runtime.entry_point import Runner
from fx_passes._runtime.graph_data import Fingerprint, from_data, to_data
from fx_passes._torch_private.graphs import GRAPH, generated_code
from fx_passes._torch_private.modules import MODULES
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
    fingerprint: Fingerprint | None = None
    runner: Runner | None = None
    generated: dict[str, object] = dataclasses.field(default_factory=dict)  # what FX keeps of its code


@dataclasses.dataclass
class Modes:
    """A module's graphs, and what its model does in `train()` and `eval()`. The field names are stored."""

    variants: list[Variant]
    exceptions: dict[bool, dict[str, bool]]  # the flags that the model's own `train` sets otherwise
    refusals: dict[bool, str]  # why a mode has no graph
    active: int = 0  # the graph that was last looked at
    # What else the model's own `train` sets, for a saved module, which lacks that method.
    settings: dict[bool, dict[Place, object]] = dataclasses.field(default_factory=dict)

    def active_last(self) -> list[Variant]:
        return sorted(self.variants, key=lambda variant: variant is self.variants[self.active])


class TracedModule(FollowingModule):
    """Keeps the model's signature, has a graph for each mode, and is saved as nodes, not as code."""

    _modes: Modes | None = None
    _signature: inspect.Signature | None = None

    @property
    def graph(self) -> Graph:
        """The graph of the mode that the model is in."""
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
        if self._tied_state is not None or graph.nodes:  # a blank module's code would never run
            self.recompile()

    @property
    def code(self) -> str:
        self.graph  # noqa: B018  # brings the code of the current mode
        texts = [super().code, *(block.code.replace("forward", name, 1) for name, block in own_blocks(self))]
        return "".join(f"\n\n{text.strip()}\n" for text in texts) if texts[1:] else texts[0]

    def recompile(self) -> PythonCode:
        """Also notices edits that the graph of the other mode lacks."""
        modes = self._modes
        if modes is None:
            return super().recompile()
        modes.variants[modes.active].graph = vars(self)[GRAPH]
        for variant in modes.variants if len(modes.variants) > 1 else ():
            if (now := Fingerprint(variant.graph)).differs_from(variant.fingerprint):
                variant.edits, variant.fingerprint = variant.edits + 1, now
        return self._compile_all(modes)

    def _compile_all(self, modes: Modes) -> PythonCode:
        codes = []
        for variant in modes.active_last():
            vars(self)[GRAPH], variant.graph.owning_module = variant.graph, self
            codes.append(super().recompile())
            variant.runner = Runner(type(self).forward, variant.graph, self._signature)
            variant.generated = generated_code(self)
        self._set_forward(modes)
        return codes[-1]

    def _set_forward(self, modes: Modes) -> None:
        runner, has_choice = modes.variants[modes.active].runner, len(modes.variants) > 1 or modes.refusals
        assert runner is not None
        type(self).forward = runner.entry_point(_choosing if has_choice else runner.run)

    def _show_variant(self, modes: Modes, index: int) -> None:
        modes.active = index
        vars(self).update({GRAPH: modes.variants[index].graph, **modes.variants[index].generated})

    def _fitting_variant(self, modes: Modes) -> int:
        """The index of the graph for the current flags. If none fits, the guards of any one will say so."""
        for index, variant in enumerate(modes.variants):
            if self._fits_variant(variant):
                return index
        return modes.active

    def _fits_variant(self, variant: Variant) -> bool:
        for path, flag in variant.flags.items():
            module: nn.Module = self
            for name in path.split(".") if path else ():
                module = getattr(module, MODULES).get(name)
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
        if modes.refusals and self.training in modes.refusals:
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

    def _own_attributes(self) -> dict[str, object]:
        return {name: value for name, value in super()._own_attributes().items() if name != "_modes"}

    def _graphs(self, portable: bool) -> dict[str, object]:
        """The graphs as plain data."""
        modes = self._modes or Modes([Variant({}, self.graph)], {}, {})
        variants = [(each.flags, to_data(each.graph, portable), each.edits) for each in modes.variants]
        return {**vars(modes), "variants": variants}

    def __reduce__(self) -> tuple[object, ...]:
        parts = (type(self).__name__, self._own_attributes(), self._graphs(portable=True))
        return restore, (*parts, Reunion.of(self._followed_state))

    def _copied_with(self, duplicate: Duplicate) -> "TracedModule":
        modes = self._graphs(portable=False)
        modes.update(duplicate({"settings": modes["settings"]}))
        return restore(type(self).__name__, duplicate(self._own_attributes()), modes)


def _choosing(module: TracedModule, *values: object) -> object:
    runner = module._current_variant().runner
    assert runner is not None
    return runner.run(module, *values)


def blank(name: str, signature: inspect.Signature | None) -> TracedModule:
    """A module that has no model and no graph yet."""
    module = TracedModule(nn.Module(), Graph(), name if name.isidentifier() else "GraphModule")
    vars(module)["_signature"] = signature
    return module


def install(module: TracedModule, modes: Modes, is_compiled: bool = False) -> None:
    """Gives a module its graphs. If `is_compiled`, each has its code from a module of the same model."""
    vars(module)["_modes"] = modes
    for variant in modes.variants:
        variant.graph.owning_module = module
        variant.fingerprint = Fingerprint(variant.graph) if len(modes.variants) > 1 else None
    if is_compiled:
        module._show_variant(modes, modes.active)
        module._set_forward(modes)
    else:
        module._compile_all(modes)


def edited(module: TracedModule, edit: Callable[[FollowingModule], None]) -> TracedModule:
    """A copy that shares the state, after `edit` has seen it with each graph, the current one last."""
    module.graph  # noqa: B018  # makes the graph of the current mode the active one
    result, modes = blank(type(module).__name__, None), _modes_from(module._graphs(portable=False))
    result._adopt_attributes(with_own_containers(module._own_attributes()))
    for variant in modes.active_last():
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
    name: str,
    attributes: Mapping[str, object],
    modes: Mapping[str, object],
    kin: tuple[Reunion, set[str]] | None = None,
) -> TracedModule:
    """Loads a module. `kin` finds the others that were saved with the same model."""
    module, graphs = blank(name, None), _modes_from(modes)
    is_current = "_tied_state" in attributes
    module._adopt_attributes(attributes if is_current else _from_version_1(attributes, graphs))
    install(module, graphs)
    if kin is not None:
        kin[0].expect(module, kin[1])
    return module


def _modes_from(fields: Mapping[str, Any]) -> Modes:
    variants = [Variant(flags, from_data(nodes), edits) for flags, nodes, edits in fields["variants"]]
    return Modes(**{**fields, "variants": variants})


def _from_version_1(attributes: Mapping[str, object], modes: Modes) -> dict[str, object]:
    """In that format the traced module held its state itself, which becomes that of a skeleton."""
    fields = {*FXS_OWN - TABLES, "_signature"}
    own = {name: value for name, value in attributes.items() if name in fields}
    state = State(nn.Module())
    state.is_skeleton = True
    vars(state.model).update({name: value for name, value in attributes.items() if name not in own})
    state.note_uses((node.op, node.target) for variant in modes.variants for node in variant.graph.nodes)
    return {**own, "_tied_state": state}
