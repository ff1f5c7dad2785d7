"""Runs a branch or a loop of a module that is lowered for export.

Python decides whatever export knows. The rest goes to `cond` and `while_loop`, whose functions work on copies
and give back what they changed. What those cannot express is pinned, with an assertion and a warning.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import SymBool, Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule

from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.targets.export_flow import torch_private as operators
from fx_passes._lowering.targets.export_flow.tensors import FLOW, assert_tensor, packed, unpacked
from tensorlike import SpecError
from tensorlike._internal import Site, is_dynamic, stored_in

_Values = tuple[Any, ...]
# For the gradients of a loop that has had no round, torch runs one.
_NO_ROUND = "torch cannot take gradients through a captured loop that is this short"
_DRAWS = "it draws random numbers, which torch would draw again for the gradients (try torch.no_grad())"


class Plan(NamedTuple):
    """What lowering has found out about a branch or a loop. The order of the fields is a stored format."""

    site: tuple[Any, ...]
    obstacle: str | None  # why torch's operators cannot have it
    written: tuple[int, ...]  # the positions of the operands that it changes in place
    lists: tuple[int, ...]  # and of those to which it appends
    draws: bool
    breaks: bool
    route: dict[tuple[int, ...], int]  # the example's side or number of rounds, by the indices of outer loops


@stored_in(FLOW)
def exported_branch(
    condition: Any, blocks: _Values, operands: _Values, indices: _Values, plan: _Values
) -> _Values:
    return Control(blocks, operands, indices, Plan(*plan)).branch(condition)


@stored_in(FLOW)
def exported_loop(
    count: Any, state: _Values, blocks: _Values, operands: _Values, indices: _Values, plan: _Values
) -> _Values:
    return Control(blocks, operands, indices, Plan(*plan)).loop(count, state)


class Control:
    """One run of a branch or a loop. `indices` are those of the loops around it."""

    has_gradients = True

    def __init__(
        self, blocks: tuple[GraphModule, ...], operands: _Values, indices: _Values, plan: Plan
    ) -> None:
        self._blocks = blocks
        self._operands = operands
        self._indices = indices
        self._plan = plan
        self._has_warned = False
        self._word = "loop" if len(blocks) == 1 else "branch"

    def require(self, verdict: Tensor, message: str) -> None:
        assert_tensor(verdict, message)

    def branch(self, condition: Any) -> _Values:
        if _is_open(condition):
            if (problem := self._problem(lambda: self._either(condition))) is None:
                return self._finished(self._either(condition))
            condition = self._pinned(condition, problem)
        results: _Values = self._blocks[0 if condition else 1].forward(*self._operands)
        return results

    def loop(self, count: Any, state: _Values) -> _Values:
        """`state` begins with whether to go on."""
        index, added, problem = 0, (), None
        while state[0] is not False:
            goes_on = state[0] if count is None else state[0] & (index < count)
            is_open = _is_open(state[0]) or (count is not None and _is_open(index < count, count))
            if is_open and problem is None:
                # A first round in Python shows what is appended, and gives `last = 0.0` its lasting type.
                may_peel = index == 0 and self._plan.obstacle is None and self._has_round(goes_on)
                must_peel = index == 0 and (self._plan.lists or (may_peel and _may_change(state)))
                rounds = functools.partial(self._rounds, count, state, index, added)
                no_round = self._plan.obstacle or "it fills a list, and may have no round"
                found = no_round if must_peel else self._problem(rounds, state)
                if found is None:
                    return self._finished(rounds(), added)
                if may_peel:
                    has_round = torch.scalar_tensor(goes_on if count is None else count) > 0
                    self.require(has_round, self._message("has a round"))
                    goes_on = True
                else:
                    problem = found
            if is_open and problem is not None:
                goes_on = self._pinned(goes_on, problem, index)
            if not goes_on:
                break
            state, added = self._round_in_python(state, index)
            index += 1
        return state

    def _has_round(self, goes_on: Any) -> bool:
        """Whether the example enters this loop, and so a program may demand that."""
        truth = _truth_by_sizes(goes_on)
        return bool(self._on_route() and self._plan.route[self._indices]) if truth is None else truth

    def _on_route(self) -> bool:
        return all(type(each) is int for each in self._indices) and self._indices in self._plan.route

    def _round_in_python(self, state: _Values, index: int) -> tuple[_Values, _Values]:
        """Also gives what it added to each list, at the start and at the end."""
        if self._plan.obstacle is not None:
            return self._blocks[0].forward(*self._operands, state, index), ()
        state, added = self._gathering(self._blocks[0], self._operands, state, index)
        self._extend(added)
        return state, added

    # Pinning

    def _problem(self, attempt: Callable[[], object], state: _Values = ()) -> str | None:
        """Why torch's operator cannot do this. Under dynamo nothing can be tried."""
        floats = (
            operators.floats_in((self._operands, state)) if self._plan.draws and self.has_gradients else []
        )
        if torch.is_grad_enabled() and any(each.requires_grad for each in floats):
            return _DRAWS
        if self._plan.obstacle is not None or is_dynamo_compiling():
            return self._plan.obstacle
        try:
            with operators.on_trial():
                attempt()
        except Exception as error:  # noqa: BLE001  # whatever torch finds wrong with it
            return str(error).strip().partition("\n")[0][:300]
        return None

    def _routed(self, problem: str, condition: Any, index: int | None = None) -> bool:
        """What the condition is for the example: export's if it is on sizes, and else the tracer's."""
        if (truth := _truth_by_sizes(condition)) is not None:
            return truth
        route, indices = self._plan.route, self._indices
        if not self._on_route():
            raise SpecError(
                f"cannot export the {self._word} at {Site(*self._plan.site).location}: {problem}. "
                'Change that, or trace with paths="flat" to keep to the path of the example.'
            )
        return bool(route[indices]) if index is None else index < route[indices]

    def _pinned(self, condition: Any, problem: str, index: int | None = None) -> Any:
        if not is_fake_run():  # `torch.compile` can leave it to Python
            return condition
        expected = self._routed(problem, condition, index)
        if index is not None or not _is_constant(condition):
            self._warn(problem)
        words = "takes the example's side" if index is None else "has as many rounds as for the example"
        self.require(torch.scalar_tensor(condition, dtype=torch.bool) == expected, self._message(words))
        return expected

    def _message(self, words: str) -> str:
        where = Site(*self._plan.site).location
        return f"the exported program holds only if the {self._word} at {where} {words}"

    def _warn(self, problem: str) -> None:
        if not (self._has_warned or is_dynamo_compiling() or operators.is_on_trial()):
            self._has_warned = True
            file, line, _ = self._plan.site
            warnings.warn_explicit(
                f"export pins this {self._word} to the example: {problem}", UserWarning, file, line
            )

    # Through torch's operators

    def _gathering(self, block: GraphModule, operands: _Values, *own: object) -> tuple[_Values, _Values]:
        given = [[...] if position in self._plan.lists else each for position, each in enumerate(operands)]
        results = block.forward(*given, *own)
        lists = [given[position] for position in self._plan.lists]
        middles = [[item is ... for item in items].index(True) for items in lists]
        return results, tuple([(tuple(x[:at]), tuple(x[at + 1 :])) for x, at in zip(lists, middles)])  # noqa: B905

    def _on_copies(self, block: GraphModule, operands: _Values, written: _Values, *own: object) -> _Values:
        """The block's results, the tensors that it changed, and what it added to each list."""
        given = list(operands)
        for position, tensor in zip(self._plan.written, written, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError("it changes a container from outside it")
            given[position] = tensor.clone()
        results, added = self._gathering(block, tuple(given), *own)
        return results, tuple([given[position] for position in self._plan.written]), added

    def _written(self, operands: _Values) -> _Values:
        return tuple([operands[position] for position in self._plan.written])

    def _given(self) -> _Values:
        """The operands for an operator, which may keep them for the gradients."""
        given = [None if at in self._plan.lists else each for at, each in enumerate(self._operands)]
        return tuple([packed(each) if at in self._plan.written else each for at, each in enumerate(given)])

    def _either(self, condition: object) -> _Values:
        def side(block: GraphModule) -> operators.Function:
            # The operator needs at least one result.
            return lambda inner: packed((*self._on_copies(block, inner, self._written(inner)), True))

        sides = side(self._blocks[0]), side(self._blocks[1])
        results: _Values = unpacked(operators.cond(condition, *sides, self._given(), self.has_gradients))
        return results[:3]

    def _rounds(self, count: Any, state: _Values, first: int, added: _Values) -> _Values:
        """All rounds from `first`. `added` are the items of the one before, with which the rows begin."""
        ends = [items for pair in added for items in pair if items]
        rows = [torch.stack(items).expand([count - first + 1, len(items), *items[0].shape]) for items in ends]
        body: GraphModule = self._blocks[0]
        written = self._written(self._operands)

        def goes_on(inner: _Values, now: Any) -> Tensor:
            flag: Tensor = now[1]["tuple"][0]["bool"] != 0
            return flag if count is None else flag & (now[0] < inner[1])

        def step(inner: _Values, now: Any) -> Any:
            assert_tensor(goes_on(inner, now), _NO_ROUND)
            index = now[0].item()
            operators.assume(index >= first)  # a bound from above would also be assumed of an outer index
            carried = tuple([x.clone() if isinstance(x, Tensor) else x for x in unpacked(now[1])])
            results, changed, items = self._on_copies(body, inner[0], unpacked(now[2]), carried, index)
            place = (now[0] - (first - 1)).unsqueeze(0)
            new = [torch.stack(each).unsqueeze(0) for pair in items for each in pair if each]
            filled = [
                old.index_copy(0, place.to(old.device), row) for old, row in zip(now[3], new, strict=True)
            ]
            return [now[0] + 1, packed(results), packed(changed), filled]

        start = [torch.full([], first), packed(state), packed(written), [packed(each) for each in rows]]
        operands = (self._given(), count)
        last = operators.while_loop(goes_on, step, start, operands, self.has_gradients)
        done = last[0].item() - (first - 1) if self._plan.breaks else None
        filled = iter(last[3])
        lists = [
            [_as_items(next(filled), done, at) if items else () for at, items in enumerate(pair)]
            for pair in added
        ]
        return unpacked(last[1]), unpacked(last[2]), lists

    def _finished(self, outcome: tuple[_Values, ...], taken: _Values = ()) -> _Values:
        """Makes the changes that the operator has made to its copies. `taken` are items that it has too."""
        results, written, added = outcome
        for old, new in zip(self._written(self._operands), written, strict=True):
            old.copy_(new)
        for position, (before, after) in zip(self._plan.lists, taken):  # noqa: B905
            items = self._operands[position]
            items[:] = items[len(before) : len(items) - len(after)]
        self._extend(added)
        return results

    def _extend(self, added: _Values) -> None:
        for position, (before, after) in zip(self._plan.lists, added, strict=True):
            items = self._operands[position]
            items[:] = [*before, *items, *after]


def _as_items(rows: Tensor, count: int | None, is_at_end: int) -> _Values:
    """One entry for a list, which stands for the items of all rounds."""
    if count is not None:
        operators.assume(count >= 1, count <= rows.shape[0])
        rows = rows.narrow(0, 0, count)
    return (((rows if is_at_end else rows.flip(0)).flatten(0, 1),),)


def _may_change(state: _Values) -> bool:
    """Whether the first round may give a value another type, where that cannot be tried."""
    return is_dynamo_compiling() and not all(isinstance(each, Tensor) for each in state[1:])


def _is_open(condition: Any, count: object = None) -> bool:
    """Whether a condition is left to run time. For another size, `torch.compile` compiles again."""
    if not is_dynamo_compiling():
        return isinstance(condition, SymBool) and (count is None or is_dynamic(count))
    if is_fake_run():
        return not _is_constant(condition) if count is None else is_dynamic(count)
    return _truth_by_sizes(condition) is None


def _is_constant(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which loads sympy

    return has_static_value(condition)


def _truth_by_sizes(condition: Any) -> bool | None:
    """What it is for the sizes at hand, which the captured graph then demands; None if data decide it."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true  # which loads sympy

    return True if guard_or_false(condition) else None if guard_or_true(condition) else False
