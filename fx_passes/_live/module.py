"""`FollowingModule`: how a module that shares its model's state is compiled, copied and saved."""

import copy
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from torch import nn
from torch.fx import Graph, GraphModule
from torch.fx.graph import PythonCode

from fx_passes._live.code import quicken
from fx_passes._live.copies import closures_for_copy
from fx_passes._live.members import added_in, added_under, merged_table, overlay_of
from fx_passes._live.sharing import CALL_TABLES, FXS_OWN, TABLES, SharingModule
from fx_passes._live.state import State
from fx_passes._live.watch import Watch
from fx_passes._torch_private.graphs import GRAPH, drop_call_wrapper, recompile_uncompiled
from fx_passes._torch_private.modules import COMPILED_CALL, FULL_BACKWARD, HOOK_TABLES, MEMBER_TABLES, MODULES
from fx_passes._torch_private.shared_module import source_of
from tensorlike._internal import GeneratedForward

# Makes a shallow or a deep copy of a module's attributes.
Duplicate: TypeAlias = Callable[[dict[str, object]], Mapping[str, Any]]
_Follower = TypeVar("_Follower", bound="FollowingModule")


class FollowingModule(SharingModule):
    """What every pass returns. It runs on its model as that is now, and is saved with the current values."""

    def _hold_constant(self, stem: str, value: object) -> str:
        """Makes `value` an attribute that the model does not get, and gives its name."""
        name = next(name for n in itertools.count() if not hasattr(self, name := f"_{stem}{n}"))
        vars(self)[name] = value
        return name

    def recompile(self) -> PythonCode:
        code = recompile_uncompiled(self, super().recompile)
        blank = type(self).forward
        quicken(self, vars(self)[GRAPH])
        if type(self).forward is blank:
            GeneratedForward(self).edit({}, {})
        drop_call_wrapper(self)
        return code

    def _own_attributes(self) -> dict[str, object]:
        """All but the graph and the model's state. The hooks of a call count, as a skeleton has none."""
        shared = vars(self._followed_model or nn.Module())
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in (GRAPH, COMPILED_CALL)
            and not (name in TABLES and value is shared.get(name) and not (name in CALL_TABLES and value))
        }
        own.update({table: dict(added_in(self, table)) for table in own.keys() & set(MEMBER_TABLES[:2])})
        if MODULES in own:
            own[MODULES] = added_under(self)
        if self._shares_hooks:
            own[FULL_BACKWARD] = getattr(source_of(self), FULL_BACKWARD)
        return own

    def _adopt_attributes(self, attributes: Mapping[str, Any]) -> None:
        """The reverse of `_own_attributes`."""
        vars(self).update({name: value for name, value in attributes.items() if name not in MEMBER_TABLES})
        self._follow_state(attributes["_tied_state"])
        for table in attributes.keys() & set(MEMBER_TABLES[:2]):
            overlay_of(self, table).maps[0].update(attributes[table])
        for path, module in attributes.get(MODULES, {}).items():
            self._shadow_submodule(path, module)
        for name in attributes.keys() & CALL_TABLES:
            if vars(self)[name] is not attributes[name] and not vars(self)[name]:
                vars(self)[name].update(attributes[name])
        if self._followed_state.is_skeleton:  # whose model is never called
            vars(self)["_has_models_hooks_in_graph"] = False
        if attributes.get(FULL_BACKWARD) is not None:
            setattr(self, FULL_BACKWARD, attributes[FULL_BACKWARD])

    def _copied_with(self, duplicate: Duplicate) -> "FollowingModule":
        return _assembled(type(self), self, duplicate(self._own_attributes()))

    def __copy__(self) -> "FollowingModule":
        return self._copied_with(with_own_containers)

    def __deepcopy__(self, memo: dict[int, object]) -> "FollowingModule":
        result = memo[id(self)] = self._copied_with(lambda attributes: copy.deepcopy(attributes, memo))
        vars(result).update(closures_for_copy(self._followed_state, self._own_attributes(), memo))
        return result

    def _as_plain_module(self) -> GraphModule:
        """A stock GraphModule with the current values, which shares only tensors and leaves."""
        state, graph = self._followed_state, copy.deepcopy(self.graph)
        model = state.model if isinstance(state.model, GraphModule) else state.skeleton().model
        result = self._with_state_of(model, graph)
        result.graph = graph
        return result

    def _with_state_of(self, model: nn.Module, graph: Graph) -> GraphModule:
        """A stock GraphModule that holds the attributes of `model`, and those of ours that `graph` reads."""
        result = GraphModule(nn.Module(), Graph(), type(self).__name__)
        used = FXS_OWN | {node.target for node in graph.find_nodes(op="get_attr")}
        own = {name: value for name, value in self._own_attributes().items() if name in used}
        attributes = {**vars(model), **{name: vars(self)[name] for name in HOOK_TABLES}, **own}
        for table in MEMBER_TABLES[:2]:
            attributes[table] = {**vars(model)[table], **added_in(self, table)}
        attributes[MODULES] = merged_table(vars(model)[MODULES], added_under(self))
        attributes.pop(COMPILED_CALL, None)
        attributes.update({name: copy.copy(attributes[name]) for name in CALL_TABLES})
        vars(result).update(with_own_containers(attributes), training=self.training)
        return result

    def __reduce__(self) -> tuple[object, ...]:
        plain = self._as_plain_module()
        has_watch = any(isinstance(value, Watch) for value in vars(plain).values())
        return (reloaded, (plain,)) if has_watch else plain.__reduce__()

    def __prepare_scriptable__(self) -> GraphModule:
        return self._as_plain_module()

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Also writes the `training` flags: torch's code would leave some modules in training mode."""
        plain = self._as_plain_module()
        plain.to_folder(folder, module_name)
        flags = {path: module.training for path, module in plain.named_modules()}
        lines = f"        for path, flag in {flags!a}.items():\n"
        lines += "            self.get_submodule(path).training = flag\n"
        file = pathlib.Path(folder) / "module.py"
        loading = re.compile(r"(?m)^ +self\.load_state_dict\(.*\n")
        file.write_text(loading.sub(lambda line: line[0] + lines, file.read_text(), count=1))


def with_own_containers(attributes: dict[str, object]) -> dict[str, object]:
    """A copy of a module's attributes, one level deep. The hooks are state, and stay shared."""
    return {
        name: copy.copy(value) if isinstance(value, (dict, list, set)) and name not in CALL_TABLES else value
        for name, value in attributes.items()
    }


def shallow_copy(module: GraphModule, kind: type[_Follower]) -> _Follower:
    """A module of class `kind` with the very same state, and a copy of the current graph and of `meta`."""
    if isinstance(module, FollowingModule):
        attributes = module._own_attributes()
    else:
        state = State(module)
        state.note_uses((node.op, node.target) for node in module.graph.nodes)
        fields = FXS_OWN - TABLES - {GRAPH}
        attributes = {name: value for name, value in vars(module).items() if name in fields}
        attributes["_tied_state"] = state
    return _assembled(kind, module, with_own_containers(attributes))


def _assembled(kind: type[_Follower], original: GraphModule, attributes: Mapping[str, object]) -> _Follower:
    result = kind(nn.Module(), Graph(), type(original).__name__)
    result._adopt_attributes(attributes)
    result.graph = copy.deepcopy(original.graph)
    return result


def follower_of(module: GraphModule) -> FollowingModule:
    """A shallow copy that keeps the class of a module which follows its model already."""
    return copy.copy(module) if isinstance(module, FollowingModule) else shallow_copy(module, FollowingModule)


def reloaded(plain: GraphModule) -> FollowingModule:
    """Points the watches of a loaded module at the new holders that FX has made. Saved modules name this."""
    result = follower_of(plain)
    for name, value in vars(plain).items():
        if isinstance(value, Watch):
            vars(result)[name] = Watch(result._followed_state, value.cases)
    result.recompile()  # whose shortcuts depend on the watches
    return result
