"""The tensors and submodules that a pass adds for its graph alone, laid over those of the model."""

import collections
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import FrameType
from typing import Any

from torch import nn

from fx_passes._torch_private.modules import APPLY, MEMBER_TABLES, MODULES
from fx_passes._torch_private.shared_module import SharesState, source_of

# The methods of `nn.Module` that change all of a module's state, and that a model may override.
STATE_METHODS: tuple[str, ...] = (
    *("train", "eval", "apply", APPLY, "requires_grad_", "zero_grad", "share_memory"),
    *("to", "to_empty", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "ipu", "xpu", "mtia"),
)
# The code that only passes an assignment on.
_RELAYS: tuple[str, ...] = (
    *(f"fx_passes.{part}." for part in ("_live", "_sandbox", "_tracer", "_doctor", "_torch_private")),
    "fx_passes._lowering.following",
    "torch.nn.modules.module",
)


class Overlay(collections.ChainMap[str, Any]):
    """A table of members in two maps: first what has been added for the graph, then the model's own table."""

    hidden: frozenset[str] = frozenset()  # from a walk, which would come back here through them

    def __setitem__(self, key: str, value: object) -> None:
        self.maps[key in self.maps[1]][key] = value

    def __delitem__(self, key: str) -> None:
        del self.maps[key in self.maps[1]][key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in super().__iter__() if key not in self.hidden)


class _LiveTable(MutableMapping[str, object]):
    """A table of whichever module a branch stands for at the time."""

    def __init__(self, branch: "Branch", name: str) -> None:
        self._table: Callable[[], dict[str, object]] = lambda: getattr(branch._source, name)

    def __getitem__(self, key: str) -> object:
        return self._table()[key]

    def __setitem__(self, key: str, value: object) -> None:
        self._table()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())


class Branch(nn.Module):
    """Stands for a submodule of the model under which the graph has layers of its own."""

    def __init__(self, siblings: Mapping[str, object], name: str) -> None:
        tables = {table: _LiveTable(self, table) for table in MEMBER_TABLES}
        vars(self).update(tables, _siblings=siblings, _name=name)
        vars(self)[MODULES] = Overlay({}, tables[MODULES])

    @property
    def _source(self) -> Any:
        return vars(self)["_siblings"][vars(self)["_name"]]

    def __getattr__(self, name: str) -> Any:
        children = vars(self)[MODULES]
        return children[name] if name in children else getattr(self._source, name)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, nn.Module) and asker().startswith("torch.fx."):
            vars(self)[MODULES].maps[0][name] = value
        else:
            drop_shadow(self, name)
            setattr(self._source, name, value)

    def __delattr__(self, name: str) -> None:
        if vars(self)[MODULES].maps[0].pop(name, None) is None:
            delattr(self._source, name)

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (_merged(self._source, added_under(self)),)


def _passed_to_source(name: str) -> Callable[..., object]:
    return lambda branch, *args, **kwargs: getattr(branch._source, name)(*args, **kwargs)


for _name in (*STATE_METHODS, "__call__", "forward", "__getitem__", "__iter__"):
    setattr(Branch, _name, _passed_to_source(_name))


def overlay_of(module: nn.Module, table: str) -> Overlay:
    """Makes a table an overlay. Only a module that needs one has one, since it slows lookups down."""
    if not isinstance(vars(module)[table], Overlay):
        vars(module)[table] = Overlay({}, vars(module)[table])
    overlay: Overlay = vars(module)[table]
    return overlay


def added_in(module: nn.Module, table: str) -> MutableMapping[str, Any]:
    members = vars(module)[table]
    return members.maps[0] if isinstance(members, Overlay) else {}


def added_under(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules of the graph alone, by qualified name."""
    found = {}
    for name, part in added_in(module, MODULES).items():
        inner = added_under(part) if isinstance(part, Branch) else {"": part}
        found.update({f"{name}.{path}".rstrip("."): each for path, each in inner.items()})
    return found


def tables_of_children(module: object) -> list[Mapping[str, object]]:
    """The dicts in which a module finds its submodules, which are faster to compare than an overlay."""
    if not isinstance(module, nn.Module):
        return []
    if isinstance(module, Branch):
        return [added_in(module, MODULES), *tables_of_children(module._source)]
    tables = [vars(module)[MODULES]]
    while isinstance(tables[-1], Overlay):
        tables += tables.pop().maps
    return tables


def drop_shadow(module: nn.Module, name: str) -> None:
    """Has the graph use the model's own submodule of this name again."""
    added = added_in(module, MODULES)
    if name in added and not isinstance(added[name], Branch) and name in vars(module)[MODULES].maps[1]:
        del added[name]


def table_for_graph(root: nn.Module, path: list[str]) -> MutableMapping[str, nn.Module]:
    """Where to put a child of the module at `path` so that the model does not get it."""
    own, shared = overlay_of(root, MODULES).maps
    for name in path:
        if own.get(name) is None:
            own[name] = nn.Module() if shared.get(name) is None else Branch(shared, name)
        children = vars(own[name])[MODULES]
        own, shared = children.maps if isinstance(own[name], Branch) else (children, {})
    return own


def _merged(module: nn.Module, added: Mapping[str, nn.Module]) -> nn.Module:
    """A shallow copy that also has these submodules, given by qualified name."""
    result = copy.copy(module)
    vars(result)[MODULES] = merged_table(vars(module)[MODULES], added)
    return result


def merged_table(children: Mapping[str, nn.Module], added: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    result = dict(children)
    for path, part in added.items():
        name, _, rest = path.partition(".")
        result[name] = _merged(result.get(name, nn.Module()), {rest: part}) if rest else part
    return result


def leading_back(model: nn.Module) -> frozenset[str]:
    """The children that are or hold a module with the model's state, as after `model.fast = trace(model)`."""

    def leads_back(child: nn.Module) -> bool:
        seen, pending = set(), [child]
        for module in pending:
            if module is not None and id(module) not in seen:
                if source_of(module) is model:
                    return True
                seen.add(id(module))
                pending += vars(module)[MODULES].values()
        return False

    return frozenset(name for name, child in vars(model)[MODULES].items() if leads_back(child))


class _Visits(threading.local):
    def __init__(self) -> None:
        self.models: set[int] = set()


_visits = _Visits()


def passed_to_model(name: str) -> Callable[..., object]:
    """A method that runs the model's own, and then that of what has been added for the graph."""

    def method(self: SharesState, *args: object, **kwargs: object) -> object:
        model, additions = self._followed_model, self._additions()
        if id(model) not in _visits.models:  # or else it holds this module, and is walking its children
            _visits.models.add(id(model))
            try:
                getattr(model, name)(*args, **kwargs)
            finally:
                _visits.models.remove(id(model))
        if any(vars(additions)[table] for table in MEMBER_TABLES):
            for part in additions.children() if name == "apply" else [additions]:  # which is no real module
                getattr(part, name)(*args, **kwargs)
        return None if name == "zero_grad" else self

    return functools.wraps(getattr(nn.Module, name))(method)


def asker() -> str:
    """The Python module whose code is changing a traced module. torch's tools do so just as users do."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_RELAYS):
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__"))
