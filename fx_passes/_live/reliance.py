"""What a graph takes from the model's state, and whether a change in mid-call spoils the result.

A graph does not show when `forward` read a value, only bounds: a number is read no earlier than its node,
and anything else no later than its last use. A change is followed or let pass only where these decide.
"""

import collections
import math
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn, TypeAlias

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from fx_passes._live.facts import Fact, is_number
from fx_passes._live.nodes import EXTEND, REFILL, store
from fx_passes._live.places import ATTRIBUTE, ITEM, MODEL, TARGET, Place, is_plain
from fx_passes._live.state import State, Tie, module_place
from fx_passes._live.state_nodes import attribute_taken_by, lowered_read_by, read_by, watch_of
from fx_passes._live.watch import Reader, Watch
from tensorlike import GuardError

Values: TypeAlias = Mapping[str, dict[str, object]]  # what `current_values` gave, by the name of its node
_Snapshot: TypeAlias = tuple[dict[str, object], list[list[Fact] | None]]
_NUMBER, _NUMBERS_HOLDER, _STORED, _OTHER = "number", "holder of a number", "stored", "other"


class LayerCall(NamedTuple):
    """A graph's call of a layer."""

    name: str  # of the node
    path: str
    label: str
    region: str | None  # in a lowered graph, the node that runs the region in which the layer is called
    was_watched: bool  # whether the tracer saw hooks or other code of the user's in it, and so read again
    has_users_code: bool  # besides hooks. The tracer reads the attributes of such a layer each time


class _Use(NamedTuple):
    """One node's use of a place, with positions in the graph."""

    kind: str
    taken: int
    last: float
    source: tuple[str, str] | None = None  # where in `Values` it finds the value


class _Rule(NamedTuple):
    """What one call of a layer may change, by the keys of the reader."""

    spent: frozenset[str]  # no later node uses these, but one may use a size or a dtype that was read
    free: dict[str, tuple[tuple[str, str], ...]]  # the graph reads these afterwards, from such sources
    unsettled: frozenset[str]  # the labels of the facts that the tracer has seen change


class StateReliance(Tie):
    """Compares the state before and after the call of a layer."""

    def __init__(self, module: nn.Module, nodes: list[Node], view: State) -> None:
        self._module = module
        self._nodes = nodes
        self._view = view
        self._positions: dict[str, int] = {node.name: position for position, node in enumerate(nodes)}
        self._reader = Reader(view, {})
        self._uses: dict[str, list[_Use]] = {}
        self._watches: list[Watch] = []
        self._rules: dict[str, _Rule] = {}
        self._is_prepared = False

    def prepare(self) -> None:
        """Reads the graph, which only a module whose leaves have gained code pays for."""
        if self._is_prepared:
            return
        places: dict[str, Place] = {}
        uses: dict[str, list[_Use]] = collections.defaultdict(list)
        for place, use in self._read_uses():
            for count in range(1, len(place.steps) + 1):
                way = Place(place.root, place.steps[:count], f"the object that holds {place.label}")
                key, is_end = f"{way.root} {way.steps}", count == len(place.steps)
                places[key] = place if is_end else places.get(key, way)
                uses[key].append(use if is_end or use.kind != _NUMBER else use._replace(kind=_NUMBERS_HOLDER))
        # A lowered module runs its watches outside the graph.
        held = {name: each for name, each in vars(self._module).items() if isinstance(each, Watch)}
        watches = [watch_of(node) or held.get(str(node.target)) for node in self._nodes]
        self._watches = list(dict.fromkeys(filter(None, watches))) or list(held.values())
        self._reader, self._uses = Reader(self._view, places), dict(uses)
        for tie in (self._reader, *self._watches):
            vars(tie)["surely"] = tie.generated()
        self._is_prepared = True

    def _read_uses(self) -> Iterator[tuple[Place, _Use]]:
        places: dict[object, Place] = {}
        for position, node in enumerate(self._nodes):
            if (place := self._place_of(node)) is not None:
                places[node], value = place, self._view.at(place)
                is_call = node.op == "call_module" and place.path == node.target
                users = () if is_call else node.users
                last = max([position, *(self._positions.get(user.name, position) for user in users)])
                source = (str(node.args[0]), str(node.args[1])) if read_by(node) else None
                # The tracer does not repeat arithmetic or a decision, so a plain value is never spent.
                kind, is_lasting = (
                    _NUMBER if is_number(value) else _OTHER,
                    is_number(value) or is_plain(value),
                )
                if not isinstance(value, Tie):
                    yield place, _Use(kind, position, math.inf if is_lasting else last, source)
            elif node.op in ("call_function", "call_method"):
                args: list[object] = list(node.args)
                callee = args.pop(0) if node.target == "__call__" else node.target
                is_held = isinstance(callee, Node) and callee in places  # as a lowered graph holds `store`
                function = self._view.at(places[callee]) if is_held else callee
                if function is store and args[0] in places and args[1] not in (EXTEND, REFILL):
                    how = args[1] if args[1] in (ITEM, TARGET) else ATTRIBUTE
                    if is_plain(args[2]):
                        yield places[args[0]].step(str(how), args[2]), _Use(_STORED, position, math.inf)

    def _place_of(self, node: Node) -> Place | None:
        """What a node takes or calls, as a place of the view."""
        if (found := read_by(node)) is not None:
            state, place = found[0].state, found[1]
            self._view.roots[root := f"{id(state)} {place.root}"] = state.roots.get(place.root)
            return place._replace(root=root)
        path = attribute_taken_by(node) or (str(node.target) if node.op == "call_module" else None)
        if node.op != "get_attr" and (noted := lowered_read_by(node)) is not None:
            return noted
        return module_place(path) if path else None

    def rule_for(self, call: LayerCall) -> _Rule:
        if call.name not in self._rules:
            now = self._positions[call.name]
            if (
                call.region is not None
            ):  # which takes its values before it calls the layer, and may use them after
                now = self._positions[call.region]
            layer, done = module_place(call.path), now if call.region is None else now - 1
            spent: set[str] = set()
            free: dict[str, tuple[tuple[str, str], ...]] = {}
            for key, uses in self._uses.items():
                is_own = (
                    call.has_users_code and self._reader.places[key].steps[: len(layer.steps)] == layer.steps
                )
                reads = [use for use in uses if use.kind != _STORED]
                if call.was_watched and (is_own or not _is_held_over(uses, now)):
                    free[key] = ()
                elif reads and all(use.kind == _NUMBER and use.taken > now for use in reads):
                    free[key] = tuple(use.source for use in reads if use.source)
                elif all(use.last <= done for use in uses):
                    spent.add(key)
            unsettled = frozenset(self._unsettled() if call.was_watched else ())
            self._rules[call.name] = _Rule(frozenset(spent), free, unsettled)
        return self._rules[call.name]

    def _unsettled(self) -> Iterator[str]:
        """The labels of what the graph stores, or expects to differ from one case or watch to another."""
        expected: dict[str, set[str]] = {}
        for case in (case for watch in self._watches for case in watch.cases):
            here = collections.defaultdict(set)
            for fact in case:
                here[fact.place.label].add(str(fact))
            yield from (label for label, facts in here.items() if expected.setdefault(label, facts) != facts)
        for key, uses in self._uses.items():
            if any(use.kind == _STORED for use in uses):
                yield self._reader.places[key].label

    def snapshot(self) -> _Snapshot:
        """The values, and the facts of each watch that hold: None for all. The graph's stores break some."""
        held = [
            None
            if len(watch.cases) == 1 and watch.surely()
            else [fact for case in watch.cases for fact in case if watch.holds(fact)]
            for watch in self._watches
        ]
        return self._reader.surely() or self._reader.read(), held

    def settle(self, before: _Snapshot, call: LayerCall, values: Values) -> None:
        """Gives `values` the numbers that have changed, or raises if the graph cannot follow a change."""
        for watch, held in zip(self._watches, before[1]):  # noqa: B905  # for the dynamo of torch 2.9
            for fact in held if held is not None else () if watch.surely() else watch.cases[0]:
                if not watch.holds(fact) and fact.place.label not in self.rule_for(call).unsettled:
                    _refuse(fact.place.label, call)
        after = self._reader.surely() or self._reader.read()
        if not is_dynamo_compiling() and all(map(operator.is_, before[0].values(), after.values())):
            return
        for key, old in before[0].items():
            if not _is_same(old, after[key]):
                rule = self.rule_for(call)
                if key not in rule.free and not (key in rule.spent and _is_alike(old, after[key])):
                    _refuse(self._label(key), call)
                for source, entry in rule.free.get(key, ()):
                    if source in values:
                        values[source][entry] = after[key]

    def _label(self, key: str) -> str:
        """A lowered module reaches a global or the model by a private attribute, whose name is no help."""
        place = self._reader.places[key]
        if place.root == MODEL and place.path.startswith("_"):
            start = module_place(place.names[0])
            for reader in (each for each in vars(self._module).values() if isinstance(each, Reader)):
                for at in reader.places.values():
                    if reader.state.at(at) is self._view.at(start):
                        return place.label.replace(start.label, at.label)
        return place.label


def _is_held_over(uses: list[_Use], now: int) -> bool:
    """Whether the graph keeps a value across a layer after which the tracer read the numbers again."""
    held = [use for use in uses if use.kind in (_STORED, _OTHER) and use.taken < now < use.last]
    return bool(held) and all(use.taken < now for use in uses)


def _is_same(old: object, new: object) -> bool:
    if type(old) is not type(new):
        return False
    if is_number(old) or type(old) in (str, bool):
        return bool(old == new or (old != old and new != new))
    return old is new


def _is_alike(old: object, new: object) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape and old.dtype == new.dtype and old.device == new.device
    return not isinstance(old, Tensor)


def _refuse(label: str, call: LayerCall) -> NoReturn:
    raise GuardError(
        f"{label} changed during the call of {call.label}, and the graph cannot follow that\n"
        "  the layer has gained a hook or other code since the model was traced; trace it again"
    )
