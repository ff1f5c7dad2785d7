"""Turns each `return`, `continue` and loop's `else` into a `break`, so that every block has one way out.

    for layer in layers:            for layer in layers:
        if skipped():                   while True:  # a `Once`
            continue                        if skipped():
        x = layer(x)                            break
                                            x = layer(x)
                                            break

Paths can then join at the end of a round or of a function. A jump out of several blocks sets a flag, which
is tested after each of them.
"""

import ast
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fx_passes._tracer.rewriting.liveness import Once, blocks_of, own_nodes
from fx_passes._tracer.rewriting.syntax import assignment, at_start, load

RESULT, EXIT = "<result>", "<exit"  # no program has such names
_JUMPS = (ast.Return, ast.Break, ast.Continue)


class Turns(NamedTuple):
    """The lines of the tests by which a loop ends, and of those by which it skips the rest of a round."""

    ends: set[int]
    skips: set[int]


class _End:
    """Where a `break` leads."""

    def __init__(self, number: int, depth: int) -> None:
        self.flag: str = f"{EXIT} {number}>"
        self.depth = depth  # how many tests stand around its block
        self.lines: set[int] = set()  # of the tests that lead here, or further out
        self.beyond: dict[_End, None] = {}  # the outer ends that jumps reach by way of this one
        self.is_target = False


class _Targets(NamedTuple):
    returns: _End
    breaks: _End
    continues: _End


def jumps_in(node: ast.stmt) -> Iterator[ast.stmt]:
    """Each `break` and `continue` that leaves the statement."""
    if isinstance(node, (ast.Break, ast.Continue)):
        yield node
    for block in [node.orelse] if isinstance(node, (ast.For, ast.While)) else blocks_of(node):
        for inner in block:
            yield from jumps_in(inner)


def has_jump_in_finally(function: ast.FunctionDef) -> bool:
    """Such a jump cancels one that is under way, whose flag would stay set."""
    finals = (each for node in ast.walk(function) for each in getattr(node, "finalbody", ()))
    return any(isinstance(each, _JUMPS) for statement in finals for each in own_nodes(statement))


class SingleExits:
    """Rewrites a function's body in place. `turns` describes each of its loops."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.turns: dict[ast.stmt, Turns] = {}
        self._open: list[_End] = []
        self._tests: list[ast.expr] = []
        self._numbers: Iterator[int] = itertools.count()
        last = function.body[-1]
        with self._block() as end:
            ending = [] if isinstance(last, ast.Return) else [at_start(ast.Return(None), last)]
            body = self._statements([*function.body, *ending], _Targets(end, end, end))
        self.whole: Once = _once(body, function)
        function.body = [self.whole, at_start(ast.Return(load(RESULT)), last)]

    @contextlib.contextmanager
    def _block(self) -> Iterator[_End]:
        self._open.append(_End(next(self._numbers), len(self._tests)))
        yield self._open[-1]
        self._open.pop()

    def _statements(self, statements: list[ast.stmt], targets: _Targets) -> list[ast.stmt]:
        return [each for statement in statements for each in self._statement(statement, targets)]

    def _statement(self, node: ast.stmt, targets: _Targets) -> list[ast.stmt]:
        match node:
            case ast.Return(value):
                result = ast.copy_location(assignment(RESULT, value or ast.Constant(None)), node)
                return [ast.fix_missing_locations(result), *self._jump(targets.returns, node)]
            case ast.Break():
                return self._jump(targets.breaks, node)
            case ast.Continue():
                return self._jump(targets.continues, node)
            case ast.For() | ast.While() if node.orelse:
                orelse, node.orelse = node.orelse, []
                with self._block() as end:
                    body = self._loop(node, targets, end) + self._statements(orelse, targets)
                return self._with_flags(_once(body, node), end)
            case ast.For() | ast.While():
                return self._loop(node, targets, None)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [node]
        depth = len(self._tests)
        self._tests += [node.test] if isinstance(node, ast.If) else []
        for block in blocks_of(node):
            block[:] = self._statements(block, targets)
        del self._tests[depth:]
        return [node]

    def _loop(self, loop: ast.For | ast.While, targets: _Targets, past_else: _End | None) -> list[ast.stmt]:
        continues = any(type(jump) is ast.Continue for each in loop.body for jump in jumps_in(each))
        with self._block() as end:
            with self._block() if continues else contextlib.nullcontext(end) as next_round:
                body = self._statements(loop.body, _Targets(targets.returns, past_else or end, next_round))
            loop.body = self._with_flags(_once(body, loop.body[0]), next_round) if continues else body
        test = loop.test if isinstance(loop, ast.While) else None
        self.turns[loop] = Turns(end.lines | _lines_of(test), next_round.lines)
        is_endless = isinstance(test, ast.Constant) and bool(test.value) and not end.is_target
        return self._with_flags(loop, end, is_endless)

    def _jump(self, target: _End, where: ast.stmt) -> list[ast.stmt]:
        crossed, target.is_target = self._open[self._open.index(target) + 1 :], True
        for end in (target, *crossed):
            end.lines.update(*map(_lines_of, self._tests[end.depth :]))
        for end in crossed:
            end.beyond[target] = None
        flag = [assignment(target.flag, ast.Constant(True))] if crossed else []
        return [at_start(each, where) for each in (*flag, ast.Break())]

    def _with_flags(self, block: ast.stmt, end: _End, is_endless: bool = False) -> list[ast.stmt]:
        """The block, and what passes on the jumps that lead further out."""
        before = [assignment(each.flag, ast.Constant(False)) for each in end.beyond if each is self._open[-1]]
        after: list[ast.stmt] = [ast.If(load(each.flag), [ast.Break()], []) for each in end.beyond]
        if is_endless and after:  # no other way leads out of it
            after[:] = [ast.Break()]
        return [
            *(at_start(each, block) for each in before),
            block,
            *(at_start(each, block) for each in after),
        ]


def _once(body: list[ast.stmt], where: ast.stmt) -> Once:
    once = at_start(Once(ast.Constant(True), [*body, ast.Break()], []), where)
    once.end_lineno = max(each.end_lineno or 0 for each in (where, *body))
    once.end_col_offset = max(once.col_offset, where.end_col_offset or 0)
    return once


def _lines_of(test: ast.expr | None) -> set[int]:
    return set() if test is None else set(range(test.lineno, (test.end_lineno or 0) + 1))
