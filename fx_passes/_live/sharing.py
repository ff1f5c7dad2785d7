"""`SharingModule`: a GraphModule without state of its own, which reads and changes that of a model."""

import copy
import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule
from torch.nn.utils import parametrize

from fx_passes._live import members
from fx_passes._live.members import added_in, added_under, asker, drop_shadow, overlay_of, table_for_graph
from fx_passes._live.places import MISSING, MODEL, OWNER
from fx_passes._live.state import State, first_name, lost_property
from fx_passes._torch_private import modules as private
from fx_passes._torch_private.modules import BUFFERS, MEMBER_TABLES, MODULES, PARAMETERS, UNSAVED_BUFFERS
from fx_passes._torch_private.shared_module import SharesState, source_of

# What every module keeps in tables, but for the options of its hooks, which are plain values.
TABLES: frozenset[str] = frozenset({*MEMBER_TABLES, *private.HOOK_TABLES})
CALL_TABLES: frozenset[str] = frozenset(name for name in TABLES if name.startswith(("_forward", "_backward")))
FXS_OWN: frozenset[str] = frozenset(vars(GraphModule(nn.Module(), Graph()))) - {"training"}
# Pruning and parametrizations, which remake a module's tensors. torch's other tools work on the graph.
_REMAKERS = "torch.nn.utils."


class _SharesProperties(type):
    """Passes a parametrization, which is a property of a module's class, on to the class of the model."""

    _model_of_class: Any = None  # a weak reference. FX makes a class for each GraphModule

    def __setattr__(cls, name: str, value: object) -> None:
        if isinstance(value, property) and asker() == parametrize.__name__:
            setattr(type(cls._model_of_class()), name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if name not in vars(cls) and asker() == parametrize.__name__:
            delattr(type(cls._model_of_class()), name)
        else:
            super().__delattr__(name)


class SharingModule(SharesState, metaclass=_SharesProperties):
    """Its tables of tensors, submodules and hooks are the model's, and its other attributes are forwarded."""

    _tied_state: State | None = None  # until it follows a model, as while FX builds it
    _has_models_hooks_in_graph: bool = False

    def _follow_state(self, state: State) -> None:
        vars(self)["_tied_state"] = state
        vars(self).pop("training", None)  # which the dynamo of torch 2.9 would read in place of the property
        type(self)._model_of_class = weakref.ref(source_of(state.model))
        for name in TABLES if self._shares_hooks else TABLES - CALL_TABLES:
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

    # Attributes

    def __getattr__(self, name: str) -> Any:
        for table in MEMBER_TABLES:
            if name in self.__dict__.get(table, ()):
                return self.__dict__[table][name]
        if self._tied_state is not None and not name.startswith("__") and name not in FXS_OWN:
            value = getattr(self._owner_of_attribute(name), name, MISSING)
            if value is not MISSING:
                return value
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _owner_of_attribute(self, name: str) -> object:
        roots = self._followed_state.roots
        return roots[OWNER] if OWNER in roots and not hasattr(roots[MODEL], name) else roots[MODEL]

    @classmethod
    def _has_own(cls, name: str) -> bool:
        """Whether an attribute of the model would be hidden by one of a GraphModule."""
        return name in FXS_OWN or hasattr(cls, name) or name in ("_modes", "_signature")

    def _is_models(self, name: str, if_new: bool = False) -> bool:
        """Whether the model has this attribute, has asked for it, or is to get it.

        A user's new one is the model's `if_new`. One that a tool for graphs adds never is.
        """
        state = self._tied_state
        if state is None or name in vars(self) or self._has_own(name):
            return False
        if hasattr(self._owner_of_attribute(name), name) or name in map(first_name, state.needed):
            return True
        if any(name in added_in(self, table) for table in MEMBER_TABLES):
            return False
        tool = asker()
        return tool.startswith(_REMAKERS) or (if_new and not tool.startswith(("torch.", "fx_passes.")))

    def __setattr__(self, name: str, value: Any) -> None:
        state, is_module = self._tied_state, isinstance(value, nn.Module)
        if state is None:
            super().__setattr__(name, value)
        elif state.is_skeleton and name in state.lost_properties and not self._has_own(name):
            raise lost_property(name)
        elif name == "__class__" and asker() == parametrize.__name__:
            model = source_of(self)
            if issubclass(value, type(self)):  # a first parametrization, or else the removal of the last
                private.give_parametrized_class(model)
            else:
                model.__class__ = type(model).__bases__[0]
        elif name == private.FULL_BACKWARD:
            self._set_kind_of_backward_hooks(value)
        elif is_module and asker().startswith("torch.fx."):  # as in `fuse`, whose graph lacks the next layer
            self._shadow_submodule(name, value)
        # A new layer in an `nn.Sequential` would change what the model does.
        elif self._is_models(name, if_new=not is_module and not name.startswith("_")):
            drop_shadow(self, name)
            setattr(self._owner_of_attribute(name), name, value)
            if name in state.links:
                state.assign(state.links[name], value)
        else:
            if is_module:
                overlay_of(self, MODULES)
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._owner_of_attribute(name), name) if self._is_models(name) else super().__delattr__(name)

    # What is added for the graph

    def _register(self, method: str, table: str, name: str, *args: object) -> None:
        if self._is_models(name):
            drop_shadow(self, name)
            getattr(self._followed_state.model, method)(name, *args)
            return
        if self._tied_state is not None:
            overlay_of(self, table)
        getattr(nn.Module, method)(self, name, *args)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._register("register_parameter", PARAMETERS, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("register_buffer", BUFFERS, name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._register("add_module", MODULES, name, module)

    def _shadow_submodule(self, target: str, module: nn.Module) -> None:
        """Has the graph use this submodule, while the model keeps its own or none."""
        *path, name = target.split(".")
        table_for_graph(self, path)[name] = module

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        """A submodule under a new name is for the graph alone; any other replaces the model's."""
        path = target.split(".")
        parts: list[object] = [self]
        for name in path:
            if parts[-1] is not None and not isinstance(parts[-1], nn.Module):
                return False
            parts.append(None if parts[-1] is None else getattr(parts[-1], name, None))
        if not (isinstance(m, nn.Module) and all(path) and isinstance(parts[-1], (nn.Module, type(None)))):
            return super().add_submodule(target, m)  # which words the error
        if parts[-1] is None or target in added_under(self):
            self._shadow_submodule(target, m)
        else:
            setattr(parts[-2], path[-1], m)
        return True

    def delete_submodule(self, target: str) -> bool:
        """Deletes only what was added for the graph, since the model may need its own."""
        if not any(f"{target}.".startswith(f"{path}.") for path in added_under(self)):
            return False
        *path, name = target.split(".")
        return table_for_graph(self, path).pop(name, None) is not None

    def _additions(self) -> nn.Module:
        holder = nn.Module()
        vars(holder).update({table: added_in(self, table) for table in (PARAMETERS, BUFFERS)})
        vars(holder)[MODULES] = members.merged_table({}, added_under(self))
        vars(holder)[UNSAVED_BUFFERS] = vars(self)[UNSAVED_BUFFERS]
        return holder

    # Walks over the submodules

    def _is_held_by_model(self) -> bool:
        """Whether the model holds this module, which then stops listing the submodules that lead back."""
        names = frozenset() if self._tied_state is None else members.leading_back(source_of(self))
        if names or getattr(vars(self)[MODULES], "hidden", None):
            overlay_of(self, MODULES).hidden = names
        return bool(names)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        self._is_held_by_model()
        if asker() == "torch.fx.experimental.optimization":  # which replaces layers in the parents it gets
            for node in self.graph.find_nodes(op="call_module"):
                table_for_graph(self, str(node.target).split(".")[:-1])
        modules: Iterator[tuple[str, nn.Module]] = super().named_modules(*args, **kwargs)
        return modules

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._is_held_by_model()
        return super().named_children()

    def __repr__(self) -> str:
        self._is_held_by_model()
        return super().__repr__()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_held_by_model():
            return super().state_dict(*args, **kwargs)
        result = self._followed_state.model.state_dict(*args, **kwargs)
        added = self._additions().state_dict(*args, **kwargs)
        if added is not result:
            result.update(added)
            for path, entry in getattr(added, "_metadata", {}).items():
                getattr(result, "_metadata", {}).setdefault(path, entry)
        return result

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_held_by_model():
            return super().load_state_dict(state_dict, *args, **kwargs)
        model, additions = self._followed_state.model, self._additions()
        added = additions.state_dict().keys()
        if not added:
            return model.load_state_dict(state_dict, *args, **kwargs)
        ours, theirs = copy.copy(state_dict), copy.copy(state_dict)
        for key in state_dict.keys() - added:
            del ours[key]
        for key in ours.keys() - model.state_dict().keys():
            del theirs[key]
        own = additions.load_state_dict(ours, *args, **kwargs)
        result = model.load_state_dict(theirs, *args, **kwargs)
        getattr(result, "missing_keys", []).extend(own.missing_keys)
        return result


def _registering(name: str) -> Callable[..., object]:
    """A method that gives a hook to the model even if the graph cannot run it. The next call then says so."""

    def method(self: SharingModule, *args: object, **kwargs: object) -> object:
        if self._has_models_hooks_in_graph:
            return getattr(self._followed_model, name)(*args, **kwargs)
        return getattr(nn.Module, name)(self, *args, **kwargs)

    return functools.wraps(getattr(nn.Module, name))(method)


for _name in filter(re.compile(r"register_.*(for|back)ward.*_hook").fullmatch, vars(nn.Module)):
    setattr(SharingModule, _name, _registering(_name))
for _name in filter(vars(nn.Module).__contains__, members.STATE_METHODS):
    setattr(SharingModule, _name, members.passed_to_model(_name))
