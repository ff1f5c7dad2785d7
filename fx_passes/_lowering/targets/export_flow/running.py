"""Runs a branch or a loop of a module that is lowered for export.

Python decides whatever export knows. The rest goes to `operating`. What that cannot express is pinned, with
an assertion and a warning.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, Tensor
from torch.compiler import is_dynamo_compiling

from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.targets.export_flow import torch_private as operators
from fx_passes._lowering.targets.export_flow.operating import Block, Operation, Outcome
from fx_passes._lowering.targets.export_flow.plan import Plan, Values
from fx_passes._lowering.targets.export_flow.tensors import FLOW, assert_tensor
from tensorlike import SpecError
from tensorlike._internal import Site, is_dynamic, stored_in

_DRAWS = "it draws random numbers, which torch would draw again for the gradients (try torch.no_grad())"


@stored_in(FLOW)
def exported_branch(
    condition: Any, blocks: Values, operands: Values, indices: Values, plan: Values
) -> Values:
    return Control(blocks, operands, indices, Plan(*plan)).branch(condition)


@stored_in(FLOW)
def exported_loop(
    count: Any, state: Values, blocks: Values, operands: Values, indices: Values, plan: Values
) -> Values:
    return Control(blocks, operands, indices, Plan(*plan)).loop(count, state)


class _Side:
    """A function in the place of a block."""

    def __init__(self, function: Callable[..., Values]) -> None:
        self._function = function

    def forward(self, *inputs: Any) -> Values:
        return self._function(*inputs)


class Control:
    """One run of a branch or a loop. `indices` are those of the loops around it."""

    has_gradients = True

    def __init__(self, blocks: Sequence[Block], operands: Values, indices: Values, plan: Plan) -> None:
        self._blocks = blocks
        self._operands = operands
        self._indices = indices
        self._plan = plan
        self._operation = Operation(blocks, operands, plan, self.has_gradients)
        self._has_warned = False
        self._word = "loop" if len(blocks) == 1 else "branch"

    def require(self, verdict: Tensor, message: str) -> None:
        assert_tensor(verdict, message)

    def branch(self, condition: Any) -> Values:
        if _is_open(condition):
            found = self._tried(functools.partial(self._operation.either, condition))
            if not isinstance(found, str):
                return self._finished(found)
            condition = self._pinned(condition, found)
        return self._blocks[0 if condition else 1].forward(*self._operands)

    def loop(self, count: Any, state: Values) -> Values:
        """`state` begins with whether to go on."""
        added: Values = ()
        index, problem = 0, None
        while state[0] is not False:
            goes_on = state[0] if count is None else index < count
            goes_on = goes_on if count is None or state[0] is True else state[0] & goes_on
            is_open = _is_open(state[0]) or (count is not None and _is_open(index < count, count))
            if is_open and problem is None:
                # A first round in Python gives `last = 0.0` its lasting type, and shows dynamo the items.
                may_peel = index == 0 and self._plan.obstacle is None and self._has_round(goes_on)
                is_blind = index == 0 and is_dynamo_compiling()
                must_peel = is_blind and (self._plan.lists or (may_peel and not _are_tensors(state[1:])))
                rounds = functools.partial(self._operation.rounds, count, state, index, added)
                no_round = self._plan.obstacle or "it fills a list, and may have no round"
                found = no_round if must_peel else self._tried(rounds, state)
                if not isinstance(found, str):
                    return self._finished(found, added)
                if may_peel and (results := self._if_entered(goes_on, count, state)) is not None:
                    return results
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

    def _if_entered(self, goes_on: Any, count: Any, state: Values) -> Values | None:
        """The loop as one side of a branch, so that it may have no round. None if that cannot be."""
        plan: Plan = self._plan
        unused: tuple[int, ...] = plan.unused
        is_needed = all([self._operands[position] for position in plan.lists])  # or eager fails without one
        wanted = [each for position, each in enumerate(state) if position not in unused]
        if is_dynamo_compiling() or not (unused and is_needed and _are_tensors(wanted)):
            return None

        def entered(*given: Any) -> Values:
            control = type(self)(self._blocks, given[:-2], self._indices, plan)
            following, added = control._round_in_python(given[-1], 0)
            return only_used(control._strictly(given[-2], following, added))

        def only_used(values: Values) -> Values:
            return tuple([None if position in unused else each for position, each in enumerate(values)])

        sides = [_Side(entered), _Side(lambda *given: only_used(given[-1]))]
        operation = Operation(sides, (*self._operands, count, state), plan, self.has_gradients)
        found = self._tried(functools.partial(operation.either, goes_on), state)
        return None if isinstance(found, str) else self._finished(found)

    def _strictly(self, count: Any, state: Values, added: Values) -> Values:
        """The rounds after the first, or an error."""
        return self._finished(self._operation.rounds(count, state, 1, added), added)

    def _has_round(self, goes_on: Any) -> bool:
        """Whether the example enters this loop, and so a program may demand that."""
        truth = _truth_by_sizes(goes_on)
        return bool(self._on_route() and self._plan.route[self._indices]) if truth is None else truth

    def _on_route(self) -> bool:
        return all(type(each) is int for each in self._indices) and self._indices in self._plan.route

    def _round_in_python(self, state: Values, index: int) -> tuple[Values, Values]:
        """Also gives what it added to each list, at the start and at the end."""
        if self._plan.obstacle is not None:
            return self._blocks[0].forward(*self._operands, state, index), ()
        state, added = self._operation.gathering(self._blocks[0], self._operands, state, index)
        self._extend(added)
        return state, added

    # Pinning

    def _tried(self, attempt: Callable[[], Outcome], state: Values = ()) -> Outcome | str:
        """What torch's operator gives, or why it cannot do this. Under dynamo nothing can be tried."""
        floats = (
            operators.floats_in((self._operands, state)) if self._plan.draws and self.has_gradients else []
        )
        if torch.is_grad_enabled() and any(each.requires_grad for each in floats):
            return _DRAWS
        if self._plan.stores and not is_fake_run():
            return "it adds to a list of the model's"
        if self._plan.obstacle is not None or is_dynamo_compiling():
            return self._plan.obstacle or attempt()
        try:
            with operators.on_trial():
                outcome = attempt()
        except Exception as error:  # noqa: BLE001  # whatever torch finds wrong with it
            return str(error).strip().partition("\n")[0][:300].rstrip(".:")
        return outcome if operators.is_on_trial() else attempt()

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

    # The changes to the operands

    def _finished(self, outcome: Outcome, taken: Values = ()) -> Values:
        """Makes the changes that the operator has made to its copies. `taken` are entries that it has too."""
        for old, new in zip(self._operation.written(self._operands), outcome.written, strict=True):
            old.copy_(new)
        for at, position in enumerate(self._plan.lists if taken else ()):
            items = self._operands[position]
            items[:] = items[len(taken[2 * at]) : len(items) - len(taken[2 * at + 1])]
        self._extend(outcome.added)
        return outcome.results

    def _extend(self, added: Values) -> None:
        for at, position in enumerate(self._plan.lists):
            items = self._operands[position]
            items[:] = [*added[2 * at], *items, *added[2 * at + 1]]


def _are_tensors(values: Sequence[object]) -> bool:
    return all([isinstance(each, Tensor) for each in values])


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
