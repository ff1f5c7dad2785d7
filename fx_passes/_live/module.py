"""A GraphModule that has no state of its own: it runs its graph on that of another module."""

import collections
import copy
import itertools
import pathlib
import re
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fx_passes._live.code import with_direct_lookups
from fx_passes._live.places import MISSING, MODEL, OWNER
from fx_passes._live.state import State, first_name
from fx_passes._live.watch import Watch
from fx_passes._torch_private import (
    GRAPH,
    HOOK_TABLES,
    MEMBER_TABLES,
    SharesState,
)

# What every module keeps in tables, but for the options of its hooks, which are plain values.
_TABLES: frozenset[str] = frozenset({*MEMBER_TABLES, *HOOK_TABLES})
_FXS_OWN: frozenset[str] = frozenset(vars(GraphModule(nn.Module(), Graph()))) - {"training"}


class _Overlay(collections.ChainMap[str, Any]):
    """A table of the model, and what has been added for the graph alone."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[key in self.maps[1]][key] = value

    def __delitem__(self, key: str) -> None:
        del self.maps[key in self.maps[1]][key]


class FollowingModule(SharesState):
    """Its tables of tensors, submodules and hooks are the model's, and its other attributes are forwarded."""

    _tied_state: State | None = None
    _shares_hooks: bool = True  # false if the model's hooks are in the graph, or do not apply to it

    def _follow_state(self, state: State) -> None:
        vars(self)["_tied_state"] = state
        for name in _TABLES:
            if self._shares_hooks or not name.startswith(("_forward", "_backward")):
                vars(self)[name] = vars(state.model)[name]

    @property
    def _followed_model(self) -> nn.Module | None:
        return None if self._tied_state is None else self._tied_state.model

    @property
    def _followed_state(self) -> State:
        assert self._tied_state is not None
        return self._tied_state

    @property
    def training(self) -> bool:
        state = self._tied_state
        return bool(self.__dict__["training"]) if state is None else state.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if self._tied_state is None:
            vars(self)["training"] = mode
        else:
            self._tied_state.model.training = mode

    def train(self, mode: bool = True) -> "FollowingModule":
        for module in self._own_modules():
            module.train(mode)
        return self

    def eval(self) -> "FollowingModule":
        for module in self._own_modules():
            module.eval()
        return self

    def _own_modules(self) -> list[nn.Module]:
        """The model, and the submodules that it lacks."""
        assert self._tied_state is not None
        return [self._tied_state.model, *self._added_members(MEMBER_TABLES[2]).values()]

    def _added_members(self, table: str) -> dict[str, Any]:
        members = vars(self)[table]
        return dict(members.maps[0]) if isinstance(members, _Overlay) else {}

    # Attributes

    def __getattr__(self, name: str) -> Any:
        for table in MEMBER_TABLES:
            if name in self.__dict__.get(table, ()):
                return self.__dict__[table][name]
        if self._tied_state is not None and not name.startswith("__") and name not in _FXS_OWN:
            value = getattr(self._owner_of_attribute(name), name, MISSING)
            if value is not MISSING:
                return value
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _owner_of_attribute(self, name: str) -> Any:
        assert self._tied_state is not None
        roots = self._tied_state.roots
        return roots[OWNER] if OWNER in roots and not hasattr(roots[MODEL], name) else roots[MODEL]

    @classmethod
    def _has_own(cls, name: str) -> bool:
        """Whether an attribute of the model would be hidden by one of a GraphModule."""
        return name in _FXS_OWN or hasattr(cls, name) or name in ("_modes", "_signature")

    def _is_models(self, name: str) -> bool:
        """Whether the model has this attribute, or its code has asked for it."""
        state = self._tied_state
        if state is None or name in vars(self) or self._has_own(name):
            return False
        return hasattr(self._owner_of_attribute(name), name) or any(
            first_name(place) == name for place in state.needed
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_models(name):
            super().__setattr__(name, value)
            return
        state = self._followed_state
        setattr(self._owner_of_attribute(name), name, value)
        if name in state.links:
            state.assign(state.links[name], value)

    def __delattr__(self, name: str) -> None:
        delattr(self._owner_of_attribute(name), name) if self._is_models(name) else super().__delattr__(name)

    def _before_adding(self, table: str, name: str) -> None:
        """A new member is for the graph. In an `nn.Sequential`, it would change what the model does."""
        members = vars(self)[table]
        if self._tied_state is not None and not self._is_models(name) and not isinstance(members, _Overlay):
            vars(self)[table] = _Overlay({}, members)

    def _shadow_submodule(self, name: str, module: nn.Module) -> None:
        """Has the graph use this one, while the model keeps its own."""
        table = MEMBER_TABLES[2]
        shared = vars(self._followed_state.model)[table]
        vars(self)[table] = _Overlay({**self._added_members(table), name: module}, shared)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._before_adding(MEMBER_TABLES[2], name)
        super().add_module(name, module)

    def delete_submodule(self, target: str) -> bool:
        """Those of the model stay, since the model may need them."""
        return target.partition(".")[0] in self._added_members(MEMBER_TABLES[2]) and super().delete_submodule(
            target
        )

    def _hold_constant(self, stem: str, value: object) -> str:
        """Makes `value` an attribute that the model does not get, and gives its name."""
        name = next(name for n in itertools.count() if not hasattr(self, name := f"_{stem}{n}"))
        vars(self)[name] = value
        return name

    # Code

    def recompile(self) -> Any:
        code = super().recompile()
        own_class: Any = type(self)  # FX makes one for each GraphModule
        own_class.forward = with_direct_lookups(own_class.forward, self.__dict__["_code"], vars(self)[GRAPH])
        del own_class.__call__  # FX's wrapper costs as much as the checks, and only adds a print to errors
        return code

    # Copies

    def _own_attributes(self) -> dict[str, Any]:
        """All but the graph and what is shared with the model."""
        shared = vars(self._followed_model or nn.Module())
        return {
            name: self._added_members(name) if name in MEMBER_TABLES else value
            for name, value in vars(self).items()
            if name != GRAPH and not (name in _TABLES and value is shared.get(name))
        }

    def _adopt_attributes(self, attributes: dict[str, Any]) -> None:
        """The reverse of `own_attributes`."""
        vars(self).update({name: value for name, value in attributes.items() if name not in MEMBER_TABLES})
        self._follow_state(attributes["_tied_state"])
        for table in attributes.keys() & set(MEMBER_TABLES):
            vars(self)[table] = _Overlay(attributes[table], vars(self)[table])

    def _copied_with(self, duplicate: Callable[[dict[str, Any]], dict[str, Any]]) -> "FollowingModule":
        result = type(self)(nn.Module(), Graph(), type(self).__name__)
        result._adopt_attributes(duplicate(self._own_attributes()))
        result.graph = copy.deepcopy(self.graph)
        return result

    def __copy__(self) -> "FollowingModule":
        return self._copied_with(with_own_containers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FollowingModule":
        result = memo[id(self)] = self._copied_with(lambda attributes: copy.deepcopy(attributes, memo))
        return result

    def _as_plain_module(self) -> GraphModule:
        """A stock GraphModule with the current values, which shares only tensors and leaves."""
        state, graph = self._followed_state, copy.deepcopy(self.graph)
        result = self._with_state_of(
            state.model if isinstance(state.model, GraphModule) else state.skeleton().model, graph
        )
        result.graph = graph
        return result

    def _with_state_of(self, model: nn.Module, graph: Graph) -> GraphModule:
        result = GraphModule(nn.Module(), Graph(), type(self).__name__)
        used = {node.target for node in graph.find_nodes(op="get_attr")}
        own = {
            name: value for name, value in self._own_attributes().items() if name in used or name in _FXS_OWN
        }
        attributes = {**vars(model), **{name: vars(self)[name] for name in HOOK_TABLES}, **own}
        for table in MEMBER_TABLES:
            attributes[table] = {**vars(model)[table], **self._added_members(table)}
        vars(result).update(with_own_containers(attributes), training=self.training)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        plain = self._as_plain_module()
        has_watch = any(isinstance(value, Watch) for value in vars(plain).values())
        return (reloaded, (plain,)) if has_watch else plain.__reduce__()

    def __prepare_scriptable__(self) -> GraphModule:
        return self._as_plain_module()

    def to_folder(self, folder: Any, module_name: str = "FxModule") -> None:
        """torch's code would build the root and some layers anew, in training mode."""
        plain = self._as_plain_module()
        plain.to_folder(folder, module_name)
        flags = {path: module.training for path, module in plain.named_modules()}
        lines = f"        for path, flag in {flags!a}.items():\n"
        lines += "            self.get_submodule(path).training = flag\n"
        file = pathlib.Path(folder) / "module.py"
        file.write_text(
            re.sub(
                r"(?m)^ +self\.load_state_dict\(.*\n", lambda line: line[0] + lines, file.read_text(), count=1
            )
        )


def with_own_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(v) if isinstance(v, (dict, list, set)) else v for name, v in attributes.items()}


def follower_of(module: GraphModule) -> FollowingModule:
    """A module with a copy of the graph, and the very same state."""
    if isinstance(module, FollowingModule):
        return copy.copy(module)
    state = State(module)
    state.note_uses((node.op, node.target) for node in module.graph.nodes)
    result = FollowingModule(nn.Module(), Graph(), type(module).__name__)
    fxs = {name: value for name, value in vars(module).items() if name in _FXS_OWN - _TABLES - {GRAPH}}
    result._adopt_attributes({**with_own_containers(fxs), "_tied_state": state})
    result.graph = copy.deepcopy(module.graph)
    return result


def reloaded(plain: GraphModule) -> FollowingModule:
    """FX has given the loaded module new holders, which its watches must look at. Saved modules name this."""
    result = follower_of(plain)
    for name, value in vars(plain).items():
        if isinstance(value, Watch) and result._tied_state is not None:
            vars(result)[name] = value.on(result._tied_state)
    return result
