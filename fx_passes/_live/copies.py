"""Closures in a deep copy of a model. The copy shares the functions, whose cells lead to the original."""

import types
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from fx_passes._live.facts import AGREES, BETWEEN_PLACES, SAME, Fact
from fx_passes._live.places import ATTRIBUTE, OWNER, TARGET, Place, child
from fx_passes._live.state import State, module_place

_OPERATIONS: frozenset[str] = frozenset({"torch", "nn", "F", *dir(torch.Tensor), *dir(nn.functional)}) - {
    *dir(nn.Module)
}


def facts_for_copy(state: State, facts: Sequence[Fact]) -> Iterator[Fact]:
    """The facts that an object of the copy agrees with the original, which a closure or a global reads.

    The graph reads both at one place, since they were one object when it was traced.
    """
    if type(state.model) is nn.Module and OWNER not in state.roots:
        return  # a function's modules are copied for the graph, and the function is not called again
    yield from (fact for fact in facts if fact.test == AGREES)
    used = [*state.needed, *map(module_place, sorted(state.leaves))]
    used += [fact.place for fact in facts if fact.test not in BETWEEN_PLACES]
    for tie in facts:
        if tie.test != SAME or tie.place.is_models == tie.other.is_models:
            continue
        names = _names_read_through(state, tie.place)
        for place in dict.fromkeys(used):
            rest = place.steps[len(tie.other.steps) :]
            if not (rest and place.is_within(tie.other)):
                continue
            is_holder = isinstance(state.at(place), nn.Module) and place.path not in state.leaves
            is_read = names is None or rest[0][0] != ATTRIBUTE or rest[0][1] in names
            if is_read and (state.needed.get(place) or not is_holder):
                yield Fact(place, AGREES, tie.place._replace(steps=tie.place.steps + rest), tie.where)


def closures_for_copy(
    state: State, attributes: Mapping[str, object], memo: dict[int, object]
) -> dict[str, types.FunctionType]:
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
