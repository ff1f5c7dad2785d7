"""A deep copy of a model shares its functions, so a closure or a global still leads to the original."""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fx_passes._live.facts import AGREES, BETWEEN_PLACES, SAME, Fact
from fx_passes._live.places import ATTRIBUTE, OWNER, TARGET, Place, child
from fx_passes._live.state import State, module_place

_OPERATIONS: frozenset[str] = frozenset({"torch", "nn", "F", *dir(torch.Tensor), *dir(nn.functional)}) - {
    *dir(nn.Module)
}


def facts_for_copy(state: State, facts: Sequence[Fact]) -> Iterator[Fact]:
    """The graph reads such an object at one place. That is right for as long as the two objects agree."""
    if type(state.model) is nn.Module and OWNER not in state.roots:
        return  # a function's modules are copied for the graph, and the function is not called again
    yield from (fact for fact in facts if fact.test == AGREES)
    for tie in (
        fact for fact in facts if fact.test == SAME and fact.place.is_models != fact.expected.is_models
    ):
        read, other = tie.expected, tie.place
        names, depth = _names_read_through(state, other), len(read.steps)
        used = [*state.needed, *map(module_place, sorted(state.leaves))]
        used += [fact.place for fact in facts if fact.test not in BETWEEN_PLACES]
        for place in dict.fromkeys(used):
            rest = place.steps[depth:]
            is_inside = place.root == read.root and place.steps[:depth] == read.steps and bool(rest)
            is_value = (
                state.needed.get(place)
                or not isinstance(state.at(place), nn.Module)
                or _is_leaf(state, place)
            )
            if is_inside and is_value and (names is None or rest[0][0] != ATTRIBUTE or rest[0][1] in names):
                yield Fact(place, AGREES, other._replace(steps=other.steps + rest), tie.where)


def closures_for_copy(state: State, attributes: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    """The functions that `forward` has made, such as gradient hooks, as the copy's `forward` would."""
    kept = {id(value) for module in state.model.modules() for value in vars(module).values()}
    remade = {}
    for name, value in attributes.items():
        if type(value) is types.FunctionType and value.__closure__ and id(value) not in kept:
            held = [(cell, id(child(cell, TARGET, None))) for cell in value.__closure__]
            cells = tuple(types.CellType(memo[key]) if key in memo else cell for cell, key in held)
            remade[name] = types.FunctionType(
                value.__code__, value.__globals__, None, value.__defaults__, cells
            )
            remade[name].__kwdefaults__ = value.__kwdefaults__
    return remade


def _is_leaf(state: State, place: Place) -> bool:
    return ".".join(str(key) for _, key in place.steps) in state.leaves


def _names_read_through(state: State, place: Place) -> set[str] | None:
    """The attributes that the modules' own functions take from a variable of their closure; None for any."""
    cell, holder = state.roots[place.root], state.at(place)
    values = [value for module in state.model.modules() for value in vars(module).values()]
    functions = [value for value in values if isinstance(value, types.FunctionType)]
    codes = [each.__code__ for each in functions if any(part is cell for part in each.__closure__ or ())]
    for code in codes:
        codes += [part for part in code.co_consts if isinstance(part, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    # A method, or a function that is handed the object, may read anything.
    is_closed = all(
        hasattr(holder, name) and not hasattr(type(holder), name) for name in names if name not in _OPERATIONS
    )
    return names if codes and is_closed else None
