"""What is being traced: the callable, the modules that it owns, and which of them are leaves."""

import functools
import inspect
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fx_passes._torch_private import MEMBER_TABLES, forward_hook_tables, has_backward_hooks
from fx_passes._tracer.randomness import is_generator
from fx_passes._tracer.sites import Site, definition_of
from fx_passes._tracer.state import Change, Snapshot, attributes_of
from tensorlike import SpecError
from tensorlike._checked import contract_of

_CONTAINERS: tuple[type[nn.Module], ...] = (
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
    nn.DataParallel,
)

Flags = dict[int, bool]  # `training`, by the id of a module


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Subject:
    def __init__(self, model: Callable[..., Any], leaves: Iterable[object]) -> None:
        if isinstance(model, type) or not callable(model):
            raise SpecError(f"trace takes a module, a bound method or a function, got {model!r}")
        owner = getattr(model, "__self__", model)
        self.call = model
        self.root: nn.Module = owner if isinstance(owner, nn.Module) else _holder_of(model)
        function = model.forward if isinstance(model, nn.Module) else model
        self.name: str = (
            type(model).__name__ if isinstance(model, nn.Module) else getattr(model, "__name__", "")
        )
        contract = contract_of(function)
        self.site: Site = definition_of(inspect.unwrap(contract.function if contract else function))
        self.function: Callable[..., Any] = function
        self.modules: dict[str, nn.Module] = dict(self.root.named_modules())
        self.paths: dict[int, str] = {id(module): path for path, module in self.modules.items()}
        self.chosen: set[int] = self._chosen(leaves)  # leaves that hold the user's own code
        self.leaves: set[int] = self.chosen | {
            id(module) for path, module in self.modules.items() if path and is_torchs_own(module)
        }
        for name, tensor in itertools.chain(self.root.named_parameters(), self.root.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise SpecError(f"{name} is not initialised yet; call the lazy module once before tracing it")
        self.constants = Constants(self.root)
        self.settings: dict[int, list[Any]] = {
            leaf: settings_of(self.modules[self.paths[leaf]]) for leaf in self.leaves
        }
        self.seeds = False  # whether the model sets torch's random state
        self.is_literal = False  # whether it must get real conditions, and see which results are one object
        self.watchers: set[int] = set()  # the hooks that keep what they see, which the graph must call
        self._generators: dict[str, Any] = {}  # those that its code names as globals

    def _chosen(self, leaves: Iterable[object]) -> set[int]:
        if isinstance(leaves, (str, type, nn.Module)) or not isinstance(leaves, Iterable):
            leaves = (leaves,)
        below_root = {path: module for path, module in self.modules.items() if path}
        chosen = {
            id(module)
            for module in below_root.values()
            # Backward hooks, extra state and TorchScript work only with the module itself.
            if (has_backward_hooks(module) and not is_torchs_own(module))
            or has_extra_state(module)
            or isinstance(module, torch.jit.ScriptModule)
        }
        for leaf in leaves:
            if isinstance(leaf, type) and issubclass(leaf, nn.Module):
                found = [module for module in below_root.values() if isinstance(module, leaf)]
            elif isinstance(leaf, (str, nn.Module)):
                named = self.root.named_modules(remove_duplicate=False)
                found = [module for path, module in named if path and (module is leaf or path == leaf)]
            else:
                raise SpecError(
                    f"leaves= takes module classes, submodules and their qualified names, got {leaf!r}"
                )
            if not found:
                shown = f"this {type(leaf).__name__}" if isinstance(leaf, nn.Module) else repr(leaf)
                raise SpecError(f"leaves= names {shown}, which is not among the submodules of {self.name}")
            chosen.update(map(id, found))
        return chosen

    def is_leaf(self, module: nn.Module) -> bool:
        return id(module) in self.leaves

    def overrides_train(self) -> bool:
        return any(
            ("train" in vars(module) or type(module).train is not nn.Module.train)
            and not self.is_leaf(module)
            for module in self.modules.values()
        )

    def flags(self) -> Flags:
        return {id(module): module.training for module in self.modules.values()}

    def snapshot(self) -> Snapshot:
        return Snapshot(
            [("self", self.root), (self.name, self.call), *self._generators.items()], self.is_leaf
        )

    def find_generators(self, frame: types.FrameType, state: Snapshot) -> None:
        """Adds to the state the global generators that a function may draw from, before it runs."""
        for name in frame.f_code.co_names:
            if is_generator(value := frame.f_globals.get(name)):
                self._generators[name] = value
                state.include([(name, value)])

    def find_watchers(self, changes: list[Change]) -> bool:
        """Says whether these changes show any that were not known."""
        keepers = {id(change.keeper) for change in changes if not isinstance(change.keeper, nn.Module | None)}
        is_new = not keepers <= self.watchers
        self.watchers |= keepers
        return is_new

    def slots(self, modules: Iterable[nn.Module] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter, buffer and tensor attribute, under its qualified name."""
        for module in self.modules.values() if modules is None else modules:
            attributes = vars(module)
            for table in (*(attributes[name] for name in MEMBER_TABLES[:2]), attributes):
                for name, value in table.items():
                    if isinstance(value, torch.Tensor) and id(module) in self.paths:
                        yield joined(self.paths[id(module)], name), value


def is_torchs_own(module: nn.Module) -> bool:
    return (
        type_before_parametrizations(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
        and type(module) is not nn.Module
        and not isinstance(module, _CONTAINERS)
        and "forward" not in vars(module)
    )


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def settings_of(leaf: nn.Module) -> list[Any]:
    """Everything that a leaf holds. If a model swaps any of it, calling the leaf by name would be wrong."""
    held: list[Any] = []
    pending = [leaf]
    while pending:
        module = pending.pop()
        attributes = vars(module)
        held += attributes.values()
        for table in (*map(attributes.__getitem__, MEMBER_TABLES), *forward_hook_tables(module)):
            if type(table) in (dict, OrderedDict) and table:  # TorchScript has its own
                held += table.values()
        if attributes[MEMBER_TABLES[2]]:
            pending += module.children()
    return held


def same_settings(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def _holder_of(function: Callable[..., Any]) -> nn.Module:
    """A root for something that is no module, holding the modules and parameters that it names."""
    holder = nn.Module()
    for name, value in _names_in(function).items():
        if isinstance(value, (nn.Module, nn.Parameter)) and name.isidentifier():
            setattr(
                holder, name + "_" * (hasattr(torch.fx.GraphModule, name) or name in ("self", "meta")), value
            )
    holder.training = all(module.training for module in holder.children())
    return holder


def _names_in(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        given = {f"argument_{index}": value for index, value in enumerate(function.args)}
        return {**_names_in(function.func), **given, **function.keywords}
    if isinstance(function, types.MethodType):
        owner = function.__self__
        return {"module": owner} if isinstance(owner, nn.Module) else attributes_of(owner)
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType):
        return attributes_of(function)
    names = inspect.getclosurevars(function)
    return {**names.globals, **names.nonlocals}


class Constants:
    """The objects that a graph uses and that are neither literals nor state. They become attributes."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._names: dict[Any, str] = {}
        self.values: dict[str, Any] = {}

    def name_of(self, value: Any, key: Any = None) -> str:
        """Runs that pass equal keys get the same name; by default only the same object does."""
        key = key or _key_of(value)
        if key not in self._names:
            word = getattr(value, "__name__", "") if isinstance(value, type) else "constant"
            candidates = (f"_{word}{number}" for number in itertools.count(len(self.values)))
            self._names[key] = next(name for name in candidates if not hasattr(self._root, name))
            self.values[self._names[key]] = value
        return self._names[key]


def _key_of(value: Any, depth: int = 4) -> Any:
    """A lambda or a bound method is a new object in each run, but the same constant."""
    if type(value) in (bool, int, float, str, range):
        return type(value), value
    if depth and isinstance(value, types.MethodType):
        return id(value.__self__), value.__func__
    if depth and isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
        parts = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        return value.__code__, *(_key_of(part, depth - 1) for part in parts)
    if depth and isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords, *value.keywords.values()]
        return tuple(_key_of(part, depth - 1) for part in parts)
    return id(value)
