"""The GraphModule that `trace` returns. Saved modules name `restore`, so that is a stored format."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fx_passes._entry_point import entry_point, with_direct_lookups
from fx_passes._graph_data import fingerprint, from_data, to_data
from fx_passes._torch_private import GRAPH, MEMBER_TABLES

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
    compiled: tuple[Callable[..., Any], dict[str, Any]] | None = None


@dataclasses.dataclass
class Modes:
    variants: list[Variant]
    exceptions: dict[bool, dict[str, bool]]  # the flags that the model's own `train` sets otherwise
    refusals: dict[bool, str]  # why a mode has no graph
    active: int = 0


class TracedModule(GraphModule):
    """Keeps the model's signature, follows `train()` and `eval()`, and is saved as nodes, not as code."""

    _modes: Modes | None = None
    _signature: inspect.Signature | None = None

    def recompile(self) -> Any:
        """Also notices edits that the graph of the other mode lacks."""
        code = super().recompile()
        modes = self._modes
        if modes is not None:
            modes.variants[modes.active].graph = self.graph
            for variant in modes.variants:
                variant.compiled = None
                now = fingerprint(variant.graph) if len(modes.variants) > 1 else None
                if now != variant.fingerprint:
                    variant.edits, variant.fingerprint = variant.edits + 1, now
            self._remember(modes.variants[modes.active])
            self._activate(modes)
        return code

    def _remember(self, variant: Variant) -> None:
        run = with_direct_lookups(type(self).forward, self.code, variant.graph)
        generated = {name: vars(self).get(name) for name in ("_code", "_lineno_map", "_prologue_start")}
        variant.compiled = entry_point(run, variant.graph, self._signature), generated

    def _activate(self, modes: Modes) -> None:
        variant = modes.variants[modes.active]
        vars(self)[GRAPH] = variant.graph
        if variant.compiled is None:
            super().recompile()
            self._remember(variant)
        assert variant.compiled is not None
        forward, generated = variant.compiled
        vars(self).update(generated)
        refusal = modes.refusals.get(self.training)
        if refusal is not None and self._fits(variant) and self._is_as_traced(modes):
            refusal = None
        if variant.edits < max(other.edits for other in modes.variants):
            refusal = _EDITED
        type(self).forward = (
            forward if refusal is None else entry_point(refusal, variant.graph, self._signature)
        )

    def _fits(self, variant: Variant) -> bool:
        return all(self.get_submodule(path).training == flag for path, flag in variant.flags.items())

    def _is_as_traced(self, modes: Modes) -> bool:
        return modes.active == 0 and modes.variants[0].flags.get("", self.training) == self.training

    def train(self, mode: bool = True) -> "TracedModule":
        super().train(mode)
        modes = self._modes
        if modes is not None:
            for path, flag in modes.exceptions.get(mode, {}).items():
                self.get_submodule(path).training = flag
            fitting = (index for index, variant in enumerate(modes.variants) if self._fits(variant))
            modes.active = next(fitting, modes.active)  # if none does, the graph's own guards say so
            self._activate(modes)
        return self

    def flags_beyond_graph(self) -> list[str]:
        """The submodules whose `training` flag this class looks after, and not the graph."""
        if self._modes is None:
            return []
        paths = [path for flags in self._modes.exceptions.values() for path in flags]
        return list(dict.fromkeys(([""] if self._modes.refusals else []) + paths))

    def _parts(self, portable: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The attributes, and the graphs as plain data."""
        modes = self._modes or Modes([Variant({}, self.graph)], {}, {})
        attributes = {name: value for name, value in vars(self).items() if name not in (GRAPH, "_modes")}
        variants = [
            (variant.flags, to_data(variant.graph, portable), variant.edits) for variant in modes.variants
        ]
        return attributes, {**vars(modes), "variants": variants}

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self).__name__, *self._parts(portable=True))

    def __copy__(self) -> "TracedModule":
        attributes, modes = self._parts(portable=False)
        return restore(type(self).__name__, _with_own_holders(attributes, {}), modes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedModule":
        attributes, modes = self._parts(portable=False)
        result = memo[id(self)] = blank(type(self).__name__, None)
        return _fill(result, copy.deepcopy(attributes, memo), modes)


def blank(name: str, signature: inspect.Signature | None) -> TracedModule:
    module = TracedModule(nn.Module(), Graph(), name if name.isidentifier() else "GraphModule")
    module._signature = signature
    return module


def install(module: TracedModule, modes: Modes) -> None:
    module._modes = modes
    for variant in modes.variants:
        variant.graph.owning_module = module
        variant.fingerprint = fingerprint(variant.graph) if len(modes.variants) > 1 else None
    module._activate(modes)


def edited(module: TracedModule, edit: Callable[[GraphModule], None]) -> TracedModule:
    """A copy that shares the state, after `edit` has seen it with each graph, the current one last."""
    result = copy.copy(module)
    modes, result._modes = result._modes, None
    assert modes is not None
    for variant in sorted(modes.variants, key=lambda variant: variant is modes.variants[modes.active]):
        flagged = {result.get_submodule(path): flag for path, flag in variant.flags.items()}
        before = {module: module.training for module in flagged}
        result.meta, result.graph = dict(module.meta), variant.graph
        try:
            _set_flags(flagged)
            edit(result)
        finally:
            _set_flags(before)
        result.graph.lint()
        variant.graph, variant.compiled = result.graph, None
    install(result, modes)
    return result


def _set_flags(flags: dict[nn.Module, bool]) -> None:
    for module, flag in flags.items():
        module.training = flag


def _with_own_holders(attributes: dict[str, Any], copies: dict[int, nn.Module]) -> dict[str, Any]:
    """The plain modules that stand for the model's hold flags, which two traced modules must not share."""
    attributes = {
        name: copy.copy(v) if isinstance(v, (dict, list, set)) else v for name, v in attributes.items()
    }
    children = attributes[MEMBER_TABLES[2]]
    for name, child in children.items():
        if type(child) is nn.Module:
            if id(child) not in copies:
                copies[id(child)] = nn.Module()
                vars(copies[id(child)]).update(_with_own_holders(vars(child), copies))
            children[name] = copies[id(child)]
    return attributes


def _fill(module: TracedModule, attributes: dict[str, Any], modes: dict[str, Any]) -> TracedModule:
    vars(module).update(attributes)
    variants = [Variant(flags, from_data(nodes), edits) for flags, nodes, edits in modes["variants"]]
    install(module, Modes(**{**modes, "variants": variants}))
    return module


def restore(name: str, attributes: dict[str, Any], modes: dict[str, Any]) -> TracedModule:
    return _fill(blank(name, None), attributes, modes)
