"""What is being traced: the callable, the modules that it owns, and which of them are leaves."""

import functools
import inspect
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import torch
from torch import nn

from fx_passes._live.facts import hooks_of
from fx_passes._live.places import ATOMS, MODEL, OWNER, Place
from fx_passes._live.state import State, Tie, module_place
from fx_passes._sandbox.code.usage import Usage
from fx_passes._sandbox.other_threads import OtherThreads
from fx_passes._sandbox.reuse import Results
from fx_passes._sandbox.state.objects import attributes_of, module_dict, modules_in
from fx_passes._sandbox.state.randomness import Generators, is_generator
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._torch_private.modules import (
    BUFFERS,
    CALL_HOOKS,
    MEMBER_TABLES,
    MODULES,
    PARAMETERS,
    has_backward_hooks,
    is_torchs_own,
)
from fx_passes._torch_private.shared_module import source_of
from tensorlike import SpecError
from tensorlike._internal import Site, contract_of

_FUNCTIONS: tuple[type[object], ...] = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_NO_TENSORS: frozenset[type[object]] = ATOMS | {dict, OrderedDict, set, tuple}
_SETTINGS_TABLES: tuple[str, ...] = (*MEMBER_TABLES, *CALL_HOOKS[:2])

Flags = dict[int, bool]  # `training`, by the id of a module


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModelInfo:
    """What is known of a model before any run, and what plain runs add to that."""

    def __init__(self, model: Callable[..., object], leaves: Iterable[object]) -> None:
        if isinstance(model, type) or not callable(model):
            raise SpecError(f"trace takes a module, a bound method or a function, got {model!r}")
        owner = getattr(model, "__self__", model)
        self.call = model
        self.root: nn.Module = owner if isinstance(owner, nn.Module) else _holder_of(model)
        function = model.forward if isinstance(model, nn.Module) else model
        self.name: str = getattr(type(model) if isinstance(model, nn.Module) else model, "__name__", "")
        contract = contract_of(function)
        code = getattr(inspect.unwrap(contract.function if contract else function), "__code__", None)
        self.site: Site = Site() if code is None else Site.of_code(code)
        self.function: Callable[..., object] = function
        named = {  # but for the graphs of it that the model holds
            path: module
            for path, module in self.root.named_modules()
            if not path or source_of(module) is not source_of(self.root)
        }
        self.modules: dict[str, nn.Module] = {path: source_of(module) for path, module in named.items()}
        self.paths: dict[int, str] = {
            id(module): path for modules in (named, self.modules) for path, module in modules.items()
        }
        self.user_leaves: set[int] = self._user_leaves(leaves)  # leaves that hold the user's own code
        self.leaves: set[int] = self.user_leaves | {
            id(module) for path, module in self.modules.items() if path and is_torchs_own(module)
        }
        for path, module in self.modules.items():
            for name, tensor in [*vars(module)[PARAMETERS].items(), *vars(module)[BUFFERS].items()]:
                if nn.parameter.is_lazy(tensor):
                    remedy = "call the lazy module once before tracing it"
                    raise SpecError(f"{joined(path, name)} is not initialised yet; {remedy}")
        self.constants = Constants(self.root)
        self.settings: dict[int, list[object]] = {
            id(each): settings_of(each)
            for each in [*named.values(), *self.modules.values()]
            if self.is_leaf(each)
        }
        self.state = State(self.root)
        self.state.leaves = {self.paths[leaf] for leaf in self.leaves}
        if owner is not self.root and not isinstance(owner, (*_FUNCTIONS, types.ModuleType, type)):
            self.state.roots[OWNER] = owner
        # Whether the traced module can run the model's hooks, since the graph holds none.
        self.shares_hooks: bool = model is self.root and not hooks_of(self.root)
        self.usage = Usage()
        self.threads = OtherThreads(self.usage)
        self.generators = Generators(is_fixed=True)  # every run draws as the next call would
        self.results: tuple[Snapshot | None, Results] = None, {}  # of the latest plain run, and its start
        self.sets_default_dtype = False
        self.seeds = False  # whether the model sets torch's random state
        self._generators: dict[str, object] = {}  # those that its code names as globals
        self._globals: dict[tuple[int, tuple[str, ...]], dict[str, object]] = {}  # by its id, and the names
        self._root_names: dict[int, str] = {}

    def _user_leaves(self, leaves: Iterable[object]) -> set[int]:
        if isinstance(leaves, (str, type, nn.Module)) or not isinstance(leaves, Iterable):
            leaves = (leaves,)
        below_root = [module for path, module in self.modules.items() if path]
        user_leaves = {
            id(module)
            for module in below_root
            # Backward hooks, extra state and TorchScript work only with the module itself.
            if (has_backward_hooks(module) and not is_torchs_own(module))
            or has_extra_state(module)
            or isinstance(module, torch.jit.ScriptModule)
        }
        for leaf in leaves:
            if isinstance(leaf, type) and issubclass(leaf, nn.Module):
                named = self.root.named_modules()
                found = [module for path, module in named if path and isinstance(module, leaf)]
            elif isinstance(leaf, (str, nn.Module)):
                named = self.root.named_modules(remove_duplicate=False)
                found = [module for path, module in named if path and (module is leaf or path == leaf)]
            else:
                problem = f"leaves= takes module classes, submodules and their qualified names, got {leaf!r}"
                raise SpecError(problem)
            if not found:
                shown = f"this {type(leaf).__name__}" if isinstance(leaf, nn.Module) else repr(leaf)
                raise SpecError(f"leaves= names {shown}, which is not among the submodules of {self.name}")
            user_leaves.update(map(id, found))
        return user_leaves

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

    def snapshot(self, earlier: Snapshot | None = None) -> Snapshot:
        """If nothing has changed since `earlier`, that one is given, with any globals found since."""
        snapshot = earlier if earlier is not None and earlier.is_current() else Snapshot((), self.is_leaf)
        snapshot.include([("self", self.root), (self.name, self.call), *self._generators.items()])
        self.threads.share(snapshot)
        for (_, names), namespace in self._globals.items():
            snapshot.include_globals(namespace, names)
        return snapshot

    def find_generators(self, frame: types.FrameType, state: Snapshot) -> None:
        """Adds to the state the global generators that a function may draw from, before it runs."""
        self.seeds |= "default_generator" in frame.f_code.co_names
        for name in frame.f_code.co_names:
            value = frame.f_globals.get(name)
            if is_generator(value):
                self._generators[name] = value
                state.include([(name, value)])

    def find_globals(self, frame: types.FrameType, state: Snapshot) -> None:
        """Adds to the state the globals that a function may change, before it runs."""
        self._globals[id(frame.f_globals), frame.f_code.co_names] = frame.f_globals
        state.include_globals(frame.f_globals, frame.f_code.co_names)

    def starting_points(self) -> list[tuple[Place, object]]:
        """The object that the model has in hand before it reads anything, with its place."""
        roots = self.state.roots
        if self.call is self.root or getattr(self.call, "__self__", None) is self.root:
            return [(Place(MODEL, (), "self"), self.root)]
        if OWNER in roots:
            return [(Place(OWNER, (), "self"), roots[OWNER])]
        return [(Place(self.root_name(self.call), (), self.name), self.call)]

    def root_name(self, root: object) -> str:
        """The name under which the traced module keeps an object that is not part of the model."""
        if id(root) not in self._root_names:
            self._root_names[id(root)] = f"outside {len(self._root_names)}"
            self.state.roots[self._root_names[id(root)]] = root
        return self._root_names[id(root)]

    def link(self, place: Place, value: object) -> None:
        """Notes where a function finds a module or parameter that the root holds for it."""
        if place.root != MODEL and len(place.steps) == 1 and self.starting_points()[0][1] is not self.root:
            for table in MEMBER_TABLES:
                for name in [name for name, member in vars(self.root)[table].items() if member is value]:
                    self.state.links.setdefault(name, place)

    def places_of_tensors(
        self, modules: Iterable[nn.Module] | None = None
    ) -> Iterator[tuple[Place, torch.Tensor]]:
        for module in self.modules.values() if modules is None else modules:
            place, own = None, module_dict(module)
            for table in (PARAMETERS, BUFFERS, "__dict__") if id(module) in self.paths else ():
                for name, value in own.get(table, own).items():
                    if type(value) not in _NO_TENSORS and issubclass(type(value), torch.Tensor):
                        place = place or module_place(self.paths[id(module)])
                        yield place.member(table, name) if "." in name else place.attribute(name), value

    def slots(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter, buffer and tensor attribute, under its qualified name."""
        for place, tensor in self.places_of_tensors():
            yield ".".join(name for name in place.names if name not in MEMBER_TABLES), tensor


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def settings_of(leaf: nn.Module) -> list[object]:
    """Everything that a leaf holds. If a model swaps any of it, calling the leaf by name would be wrong."""
    held: list[object] = []
    for module in modules_in(leaf) if module_dict(leaf)[MODULES] else (leaf,):
        attributes = module_dict(module)
        held += attributes.values()
        for table in filter(None, map(attributes.__getitem__, _SETTINGS_TABLES)):
            if type(table) in (dict, OrderedDict):  # TorchScript has its own
                held += table.values()
    return held


def _holder_of(function: Callable[..., object]) -> nn.Module:
    """A root for something that is no module, holding the modules and parameters that it names."""
    holder = nn.Module()
    for name, value in _names_in(function).items():
        if isinstance(value, (nn.Module, nn.Parameter)) and name.isidentifier():
            is_taken = hasattr(torch.fx.GraphModule, name) or name in ("self", "meta")
            setattr(holder, name + "_" * is_taken, value)
    holder.training = all(module.training for module in holder.children())
    return holder


def _names_in(function: Callable[..., object]) -> Mapping[str, object]:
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
        self._names: dict[Hashable, str] = {}
        self.values: dict[str, object] = {}

    def name_of(self, value: object, key: Hashable = None, word: str = "constant") -> str:
        """Runs that pass equal keys get the same name; by default only the same object does."""
        key = key or _key_of(value)
        if key not in self._names:
            word = type(value).__name__.lower() if isinstance(value, Tie) else word
            word = value.__name__ if isinstance(value, type) else word
            candidates = (f"_{word}{number}" for number in itertools.count(len(self.values)))
            self._names[key] = next(
                name for name in candidates if name not in self.values and not hasattr(self._root, name)
            )
            self.values[self._names[key]] = value
        return self._names[key]


def _key_of(value: object, depth: int = 4) -> Hashable:
    """A lambda or a bound method is a new object in each run, but the same constant."""
    if type(value) in (bool, int, float, str, range):
        return type(value), value
    if depth and isinstance(value, types.MethodType):
        return id(value.__self__), value.__func__
    if depth and isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
        parts = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        return value.__code__, tuple(_key_of(part, depth - 1) for part in parts)
    if depth and isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords, *value.keywords.values()]
        return tuple(_key_of(part, depth - 1) for part in parts)
    return id(value)
