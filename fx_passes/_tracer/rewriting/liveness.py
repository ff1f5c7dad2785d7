"""Which variables of a function may still be read at each of its statements.

An error towards "dead" is safe: the tracer deletes a dead variable, so reading one raises.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence

Names = frozenset[str]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Once(ast.While):
    """A block that `break` can leave: a `while True` whose body ends with one."""


def named_in(*nodes: ast.AST) -> Names:
    return Names(each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The node and those below it that run in the same frame, whatever the version of Python."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for name, value in ast.iter_fields(node):
            is_private = isinstance(node, ast.comprehension) and name == "target"
            for part in () if is_private else value if isinstance(value, list) else [value]:
                if isinstance(part, ast.AST):
                    yield from own_nodes(part)


def assigned_in(*nodes: ast.AST) -> Names:
    names: set[str | None] = set()
    for each in (each for node in nodes for each in own_nodes(node)):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.add(each.id)
        elif isinstance(each, ast.alias):
            names.add(each.asname or each.name.partition(".")[0])
        elif isinstance(each, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(vars(each)["name"])
    return Names(filter(None, names))


def _read_in(*nodes: ast.AST) -> Names:
    found = [each for node in nodes for each in ast.walk(node)]
    updated = named_in(*(each.target for each in found if isinstance(each, ast.AugAssign)))
    reads = {each.id for each in found if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)}
    # The variable of a comprehension hides the function's, unless that is what it goes through.
    clauses = [each for each in found if isinstance(each, ast.comprehension)]
    hidden = named_in(*(each.target for each in clauses)) - named_in(*(each.iter for each in clauses))
    return updated | (reads - hidden)


class Liveness:
    """`after` has what is live after each statement, and `inside` what a loop's next round may read.

    The function's only jump is `break`, and `broken` is what is live where that leads.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.inside: dict[ast.stmt, Names] = {}
        nodes = (each for statement in function.body for each in own_nodes(statement))
        self._captured: Names = _read_in(*(each for each in nodes if isinstance(each, _DEFINITIONS)))
        self._before_all(function.body, Names(), Names())

    def _before_all(self, statements: Sequence[ast.stmt], live: Names, broken: Names) -> Names:
        for statement in reversed(statements):
            self.after[statement] = self.after.get(statement, self._captured) | live
            live = self._before(statement, live, broken)
        return live

    def _before(self, statement: ast.stmt, live: Names, broken: Names) -> Names:
        match statement:
            case ast.Break():
                return broken
            case ast.Return() | ast.Raise():
                return _read_in(statement)
            case ast.Assign(targets):
                return (live - assigned_in(*targets)) | _read_in(statement)
            case ast.AnnAssign(target, _, ast.expr()):
                return (live - assigned_in(target)) | _read_in(statement)
            case ast.If(test, body, orelse):
                return (
                    _read_in(test)
                    | self._before_all(body, live, broken)
                    | self._before_all(orelse, live, broken)
                )
            case ast.With(items, body):
                return _read_in(*items) | (self._before_all(body, live, broken) - assigned_in(*items))
            case Once():
                return self._before_all(statement.body, live, live)
            case ast.For() | ast.While():
                return self._before_loop(statement, live)
        live |= _read_in(statement)
        for block in () if isinstance(statement, _DEFINITIONS) else blocks_of(statement):
            live |= self._before_all(block, live, broken)
        return live

    def _before_loop(self, loop: ast.For | ast.While, live: Names) -> Names:
        header: list[ast.expr] = [loop.target, loop.iter] if isinstance(loop, ast.For) else [loop.test]

        def before_round(after_round: Names, after_loop: Names) -> Names:
            inside = self._before_all(loop.body, after_round, after_loop)
            return _read_in(header[0]) | (inside - assigned_in(header[0]))

        inside = before_round(Names(), Names())
        self.inside[loop] = inside | self._captured
        return inside | live | before_round(inside | live, live) | _read_in(*header)


def blocks_of(statement: ast.stmt) -> Iterable[list[ast.stmt]]:
    """The lists of statements directly inside one, such as its body and those of its handlers."""
    holders = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    blocks = (getattr(holder, name, None) for holder in holders for name in ("body", "orelse", "finalbody"))
    return [block for block in blocks if block]
