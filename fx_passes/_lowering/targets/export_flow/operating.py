"""Hands a branch or a loop to `cond` or `while_loop`, which work on copies and give back the changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fx_passes._lowering.targets.export_flow import buffers
from fx_passes._lowering.targets.export_flow import torch_private as operators
from fx_passes._lowering.targets.export_flow.buffers import Growth, Room
from fx_passes._lowering.targets.export_flow.plan import Plan, Values
from fx_passes._lowering.targets.export_flow.rows import Rows, as_rows
from fx_passes._lowering.targets.export_flow.tensors import assert_tensor, larger, packed, unpacked

# For the gradients of a loop that has had no round, torch runs one.
_NO_ROUND = "torch cannot take gradients through a captured loop that is this short"
# Export removes an operator whose results nothing uses, with the guards in it. So an assertion uses one.
_KEPT = "this always holds"


class Block(Protocol):
    def forward(self, *inputs: Any) -> Values: ...


class Outcome(NamedTuple):
    """What a block, or all of a branch or a loop, has done."""

    results: Values
    written: Values  # the new values of the operands that it changes in place
    added: Values  # for each list, the entries that go before its own, and then those that go after them


class Operation:
    """One branch or loop with its operands. Nothing here changes those."""

    def __init__(self, blocks: Sequence[Block], operands: Values, plan: Plan, has_gradients: bool) -> None:
        self._blocks = blocks
        self._operands = operands
        self._plan = plan
        self._has_gradients = has_gradients

    def written(self, operands: Values) -> Values:
        return tuple([operands[position] for position in self._plan.written])

    def gathering(self, block: Block, operands: Values, *own: object) -> tuple[Values, Values]:
        """Runs a block with lists of its own. Gives its results, and what it added to those."""
        given = [[...] if position in self._plan.lists else each for position, each in enumerate(operands)]
        results, added = block.forward(*given, *own), []
        for items in [given[position] for position in self._plan.lists]:
            middle = [item is ... for item in items].index(True)
            added += [tuple(items[:middle]), tuple(items[middle + 1 :])]
        return results, tuple(added)

    def _on_copies(self, block: Block, operands: Values, written: Values, *own: object) -> Outcome:
        given = list(operands)
        for position, tensor in zip(self._plan.written, written, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError("it changes a container from outside it")
            given[position] = tensor.clone()
        results, added = self.gathering(block, tuple(given), *own)
        return Outcome(results, self.written(tuple(given)), added)

    def _given(self) -> Values:
        """The operands for an operator, which may keep them for the gradients."""
        given = [None if at in self._plan.lists else each for at, each in enumerate(self._operands)]
        return tuple([packed(each) if at in self._plan.written else each for at, each in enumerate(given)])

    def _rows(self, added: Values) -> list[Tensor | None]:
        """One tensor for each end of each list."""
        return [
            as_rows(each, self._plan.axis_of(end // 2)) if each else None for end, each in enumerate(added)
        ]

    def _entries(self, rows: Sequence[Tensor | None], rooms: Sequence[Room | None]) -> Values:
        entries: list[Values] = []
        for end, (tensor, room) in enumerate(zip(rows, rooms, strict=True)):
            axis = self._plan.axis_of(end // 2)
            is_whole = axis is None or (room and room.is_exact and type(room.most) is int and room.most > 0)
            entries.append(() if tensor is None else (Rows(tensor, axis, not is_whole),))
        return tuple(entries)

    # Branches

    def either(self, condition: object) -> Outcome:
        rooms: list[Room | None] | None = (
            None
            if self._plan.axes is None or not self._plan.lists or is_dynamo_compiling()
            else self._rooms_of_sides()
        )

        def side(block: Block) -> operators.Function:
            def run(inner: Values) -> object:
                results, written, added = self._on_copies(block, inner[0], self.written(inner[0]))
                if rooms is not None:
                    pairs = zip(inner[1], self._rows(added), strict=True)
                    added = tuple([room.rows(0) if room and rows is None else rows for room, rows in pairs])
                return packed((results, written, added, True))  # the operator needs at least one result

            return run

        sides = side(self._blocks[0]), side(self._blocks[1])
        given = (self._given(), rooms)
        outcome = operators.cond(condition, *sides, given, self._has_gradients)
        assert_tensor(outcome["tuple"][-1]["bool"], _KEPT)
        results, written, added, _ = unpacked(outcome)
        return Outcome(results, written, added if rooms is None else self._entries(added, rooms))

    def _rooms_of_sides(self) -> list[Room | None]:
        """A side that adds nothing to a list must still give rows, and so learn their shape."""
        trial, own = operators.Trial(self._operands), self.written(self._operands)
        with operators.on_trial():
            sides = [self._rows(self._on_copies(block, self._operands, own).added) for block in self._blocks]
        samples = [first if first is not None else second for first, second in zip(*sides, strict=True)]
        return [None if rows is None else buffers.room_for(rows, trial) for rows in samples]

    # Loops

    def rounds(self, count: Any, state: Values, first: int, added: Values) -> Outcome:
        """All rounds from `first`. `added` are the entries of the one before, with which the rows begin."""
        taken = self._rows(added or ((),) * (2 * len(self._plan.lists)))
        rooms, growths = self._needs(count, state, first, taken)
        left = None if count is None else count - first if first else larger(count, 0)
        if growths and left is None:
            raise TypeError("a value grows for a number of rounds that has no bound")
        if any([rows is not None and room is None for rows, room in zip(taken, rooms, strict=True)]):
            raise TypeError("only its first round adds to a list")
        loop = _Loop(count, packed(state), first, left, growths)
        used = [0 if rows is None else rows.shape[0] for rows in taken]
        sizes = self._capacities(loop, rooms, used)
        stock = [None if room is None else room.rows(size) for room, size in zip(rooms, sizes, strict=True)]
        for end, rows in enumerate(taken):
            if rows is not None and (buffer := stock[end]) is not None:
                stock[end] = buffers.filled(buffer, torch.zeros([], dtype=torch.int64), _in_order(rows, end))
        index, last, written, counts, stock = self._run(loop, used, stock, self._has_gradients)
        assert_tensor(index >= first, _KEPT)
        if self._plan.breaks and growths:
            operators.assume((done := index.item() - first) >= 0)
            last = buffers.cut(last, growths, done)
        for end, room in enumerate(rooms):
            if room is not None and (buffer := stock[end]) is not None:
                is_full = left is None or room.most is None or (room.is_exact and not self._plan.breaks)
                stock[end] = _in_order(buffer if is_full else buffer.narrow(0, 0, _number(counts[end])), end)
        return Outcome(unpacked(last), unpacked(written), self._entries(stock, rooms))

    def _needs(
        self, count: Any, state: Values, first: int, taken: list[Tensor | None]
    ) -> tuple[list[Room | None], tuple[Growth, ...]]:
        """What any round adds to the lists and to the state. Under dynamo, only the one before can tell."""
        if is_dynamo_compiling():
            return [None if rows is None else buffers.room_for(rows, None) for rows in taken], ()
        trial = operators.Trial((self._operands, state, count))
        with operators.on_trial():
            operators.assume((index := torch.empty([], dtype=torch.int64).item()) >= first)
            before, own = packed(state), self.written(self._operands)
            outcome = self._on_copies(self._blocks[0], self._operands, own, unpacked(packed(state)), index)
            after, samples = packed(outcome.results), self._rows(outcome.added)
        rooms = [None if rows is None else buffers.room_for(rows, trial) for rows in samples]
        return rooms, buffers.growths_between(before, after, trial)

    def _capacities(self, loop: "_Loop", rooms: list[Room | None], used: list[Any]) -> list[Any]:
        """How many rows each buffer needs. If nothing bounds that, the loop runs once only to count them."""
        is_open = [room is not None and (loop.left is None or room.most is None) for room in rooms]
        if any(is_open) and self._plan.draws:
            raise TypeError("it draws random numbers, and adds to a list a number of rows that has no bound")
        counts = self._run(loop, used, [None] * len(rooms), False)[3] if any(is_open) else ()
        return [
            room and (_number(counts[end]) if is_open[end] else used[end] + room.most * loop.left)
            for end, room in enumerate(rooms)
        ]

    def _run(
        self, loop: "_Loop", used: list[Any], stock: Sequence[Tensor | None], has_gradients: bool
    ) -> Values:
        """Gives the next index, the state, the written operands, and the count and the buffer of each end."""
        first: int = loop.first
        kept: list[int] = [end for end, buffer in enumerate(stock) if buffer is not None]

        def goes_on(inner: Values, now: Any) -> Tensor:
            flag: Tensor = now[1]["tuple"][0]["bool"] != 0
            return flag if loop.count is None else flag & (now[0] < inner[1])

        def step(inner: Values, now: Any) -> Any:
            operands, _, left, growths = inner
            assert_tensor(goes_on(inner, now), _NO_ROUND)
            index = now[0].item()
            operators.assume(index >= first)  # a bound from above would also be assumed of an outer index
            state = unpacked(buffers.cut(now[1], growths, index - first))
            carried = tuple([x.clone() if isinstance(x, Tensor) else x for x in state])
            results, written, added = self._on_copies(
                self._blocks[0], operands, unpacked(now[2]), carried, index
            )
            rows = self._rows(added)
            counts = [now[3][end] + (0 if x is None else x.shape[0]) for end, x in enumerate(rows)]
            filled = [
                buffers.filled(now[4][at], now[3][end], _in_order(rows[end], end))
                for at, end in enumerate(kept)
            ]
            grown = buffers.padded(packed(results), growths, index + 1 - first, left)
            return [now[0] + 1, grown, packed(written), counts, filled]

        start = [
            torch.full([], first),
            buffers.padded(loop.state, loop.growths, 0, loop.left),
            packed(self.written(self._operands)),
            [torch.full([], each, dtype=torch.int64) for each in used],
            [stock[end] for end in kept],
        ]
        operands = (self._given(), loop.count, loop.left if loop.growths else None, loop.growths)
        *last, full = operators.while_loop(goes_on, step, start, operands, has_gradients)
        return (*last, [full[kept.index(end)] if end in kept else None for end in range(len(stock))])


class _Loop(NamedTuple):
    count: Any
    state: Any  # packed
    first: int
    left: Any  # how many rounds there are from `first`, at most
    growths: tuple[Growth, ...]


def _in_order(rows: Any, end: int) -> Tensor:
    """The buffer for the start of a list is filled backwards."""
    ordered: Tensor = rows if end % 2 else rows.flip(0)
    return ordered


def _number(count: Tensor) -> Any:
    operators.assume((number := count.item()) >= 0)
    return number
