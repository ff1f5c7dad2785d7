"""Rewrites a function's source so that the tracer sees where its loops and statements begin and end.

    for step in zip(a, b):         for step in frame.iterate(0, frame.lazy(zip, a, b)):
        ...                            ...
                                   frame.leave(0)
    if test:                       frame.enter(1)
        ...                        if test: ...
                                   frame.leave(1)

`frame` also has the cells of the function's variables. The calls do nothing unless a run asks for them.
"""

import ast
import copy
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fx_passes._tracer.rewriting.comprehensions import FRAME, Comprehensions, lazy
from fx_passes._tracer.rewriting.jumps import SingleExits, Turns, has_jump_in_finally, jumps_in
from fx_passes._tracer.rewriting.liveness import (
    Liveness,
    Names,
    Once,
    assigned_in,
    blocks_of,
    named_in,
    own_nodes,
)
from fx_passes._tracer.rewriting.syntax import assignment, at_start, defining, load, method_call, placed
from tensorlike._internal import Site

Kind = Literal["for", "while", "statement", "block", "function"]

OPENER = "<tensorlike opener>"  # no program has such a constant
_SEE_VARIABLES: Names = Names({"locals", "eval", "exec"})
_DECLARATIONS = (ast.Global, ast.Nonlocal)
_NO_JOIN = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Raise, ast.Assert)


class Construct(NamedTuple):
    """A loop, or a statement or a block after which paths may join."""

    kind: Kind
    site: Site
    column: int
    last_line: int
    assigned: Names  # of the function's own variables
    named: Names
    live_inside: Names  # for a loop, at the start of a round
    live_after: Names
    turns: Turns
    yields: bool

    @property
    def key(self) -> tuple[str, int, int, str]:
        return self.site.file, self.site.line, self.column, self.kind

    @property
    def is_loop(self) -> bool:
        return self.kind in ("for", "while")


class Instrumenter:
    """Rewrites one definition in place, with those inside it, and adds their constructs to the list."""

    def __init__(self, file: str, function: ast.FunctionDef, constructs: list[Construct]) -> None:
        self._site = Site(file, function.lineno, function.name)
        self._constructs = constructs
        nodes = [each for statement in function.body for each in own_nodes(statement)]
        if has_jump_in_finally(function) or _SEE_VARIABLES & named_in(function):
            return
        declared = [each for each in nodes if isinstance(each, _DECLARATIONS)]
        first = function.body[0]
        self._exits = SingleExits(function)
        self._liveness = Liveness(function)
        self._locals: Names = assigned_in(*function.body) - {name for each in declared for name in each.names}
        variables = [load(name) for name in sorted(named_in(*function.body) - _private(function))]
        cells = ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Tuple([*variables], ast.Load()))
        opening = at_start(assignment(FRAME, method_call(ast.Constant(OPENER), "open", cells)), first)
        function.body = [*declared, opening, *self._block(function.body)]

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in statements for each in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> Iterator[ast.stmt]:
        if isinstance(node, ast.FunctionDef):
            Instrumenter(self._site.file, node, self._constructs)
        if isinstance(node, (*_NO_JOIN, *_DECLARATIONS)):
            yield ast.copy_location(ast.Pass(), node) if isinstance(node, _DECLARATIONS) else node
            return
        join = self._add(self._kind_of(node), node) if _can_join(node) else None
        loop = None
        if node in self._exits.turns:
            loop = self._add("for" if isinstance(node, ast.For) else "while", node)
        for block in blocks_of(node):
            block[:] = self._block(block)
        comprehensions = Comprehensions()
        if isinstance(node, ast.For):
            node.iter = comprehensions.through(node.iter)
        elif isinstance(node, (ast.If, ast.While)):
            node.test = comprehensions.through(node.test)
        elif not blocks_of(node):
            comprehensions.visit(node)
        yield from self._block([*comprehensions.functions])
        if join is not None:
            yield _told("enter", join, node)
        if loop is not None and isinstance(node, (ast.For, ast.While)):
            yield from (_watched(node, loop), _told("leave", loop, node))
        else:
            yield node
        if join is not None:
            yield _told("leave", join, node)

    def _kind_of(self, node: ast.stmt) -> Kind:
        if node is self._exits.whole:
            return "function"
        return "block" if isinstance(node, Once) else "statement"

    def _add(self, kind: Kind, node: ast.stmt) -> int:
        construct = Construct(
            kind,
            self._site._replace(line=node.lineno),
            node.col_offset,
            node.end_lineno or node.lineno,
            assigned_in(node) & self._locals,
            named_in(node),
            self._liveness.inside.get(node, Names()),
            self._liveness.after[node],
            self._exits.turns.get(node, Turns(set(), set())),
            _yields(node),
        )
        self._constructs.append(construct)
        return len(self._constructs) - 1


def _can_join(node: ast.stmt) -> bool:
    """Whether it has one way out. A flag or a result is set only on the way out of a block, which joins."""
    match node:
        case ast.Return():
            return False
        case ast.Assign([ast.Name(name)]) if not name.isidentifier():
            return False
    return not any(jumps_in(node)) and not _yields(node)


def _yields(node: ast.stmt) -> bool:
    return any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in own_nodes(node))


def _private(function: ast.FunctionDef) -> Names:
    """Naming these would give the function a closure that it lacks: only inner frames bind or use them."""
    inner = [each for each in ast.walk(function) if each is not function]
    hidden = assigned_in(*(each.target for each in inner if isinstance(each, ast.comprehension)))
    hidden |= {each.arg for each in inner if isinstance(each, ast.arg)}
    hidden |= assigned_in(
        *(part for each in inner if isinstance(each, ast.FunctionDef) for part in each.body)
    )
    own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    return (hidden - own - assigned_in(*function.body)) | {"super", "__class__"}


def _told(method: str, number: int, where: ast.stmt) -> ast.stmt:
    return at_start(ast.Expr(method_call(load(FRAME), method, ast.Constant(number))), where)


def _watched(loop: ast.For | ast.While, number: int) -> ast.For:
    if isinstance(loop, ast.For):
        loop.iter = at_start(method_call(load(FRAME), "iterate", ast.Constant(number), lazy(loop.iter)), loop)
        return loop
    test = placed(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop.test)
    rounds = method_call(load(FRAME), "repeat", ast.Constant(number))
    return at_start(ast.For(ast.Name("<round>", ast.Store()), rounds, [test, *loop.body], []), loop)


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
    return first <= line <= (node.end_lineno or 0)


def definitions_at(top: ast.AST, line: int) -> list[ast.FunctionDef]:
    """From the outermost inwards."""
    return [node for node in ast.walk(top) if isinstance(node, ast.FunctionDef) and spans(node, line)]


def lambdas_at(top: ast.AST, line: int) -> list[ast.FunctionDef]:
    """Copies of them, as definitions."""
    found = [node for node in ast.walk(top) if isinstance(node, ast.Lambda) and spans(node, line)]
    return [defining(copy.deepcopy(node), "<lambda>") for node in found]


def constructs_around(site: Site) -> list[Construct]:
    """Those of the function that has this line. An outer one comes before those inside it."""
    return _constructs_around(site.syntax_tree(), site.file, site.line)


@functools.lru_cache(maxsize=256)
def _constructs_around(tree: ast.Module, file: str, line: int) -> list[Construct]:
    constructs: list[Construct] = []
    for top in [top for top in tree.body if spans(top, line)]:
        for function in [*copy.deepcopy(definitions_at(top, line)[-1:]), *lambdas_at(top, line)]:
            Instrumenter(file, function, constructs)
    return constructs


def is_check(site: Site) -> bool:
    """Whether the test on this line is written to raise on one side, which leaves nothing to join."""
    return _is_check(site.syntax_tree(), site.line)


@functools.lru_cache(maxsize=256)
def _is_check(tree: ast.Module, line: int) -> bool:
    for node in (each for function in definitions_at(tree, line)[-1:] for each in ast.walk(function)):
        match node:
            case ast.Assert() | ast.If(body=[*_, ast.Raise()]) if spans(node.test, line):
                return True
            case ast.Call(func=ast.Name(id="_assert") | ast.Attribute(attr="_assert")) if spans(node, line):
                return True
    return False
