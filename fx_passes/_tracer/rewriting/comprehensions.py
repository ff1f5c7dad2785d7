"""Writes out the loops that hide in expressions, such as `[f(row) for row in x]` and `list(map(f, x))`."""

import ast
import copy
import itertools
from collections.abc import Callable

from fx_passes._tracer.rewriting.syntax import (
    assignment,
    at_start,
    defining,
    definition,
    load,
    method_call,
    placed,
)

FRAME = "<tensorlike frame>"  # no program has such a name
LAZY: tuple[Callable[..., object], ...] = (
    *(range, zip, enumerate, reversed, map),
    *(itertools.count, itertools.islice, itertools.pairwise, itertools.product),
)
_LAZY: list[str] = [function.__name__ for function in LAZY]
_TAKE_ALL = ("list", "tuple", "sum", "min", "max")
_ITEM, _ITEMS, _SOURCE = "<item>", "<items>", "<source>"
HIDE_LOOPS: frozenset[str] = frozenset({*_LAZY, *_TAKE_ALL})
COPYING: frozenset[str] = frozenset({_ITEM, _ITEMS, _SOURCE})  # the names in a loop that only lists its items
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def lazy(source: ast.expr) -> ast.expr:
    """What a loop is to go through. `zip(a, b)` would pin the lengths before the loop has begun."""
    if isinstance(source, ast.IfExp):
        return ast.copy_location(ast.IfExp(source.test, lazy(source.body), lazy(source.orelse)), source)
    if not _is_lazy(source) or not isinstance(source, ast.Call):
        return source
    call = method_call(load(FRAME), "lazy", source.func, *map(lazy, source.args))
    call.keywords = source.keywords
    return at_start(call, source)


def _is_lazy(source: ast.expr) -> bool:
    match source:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name(), name), args):
            return name in _LAZY and not any(isinstance(arg, ast.Starred) for arg in args)
    return False


class Comprehensions(ast.NodeTransformer):
    """Turns each comprehension of a statement into a call of one of `functions`, which has a loop."""

    def __init__(self) -> None:
        self.functions: list[ast.FunctionDef] = []

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("zip") as callee, [ast.Starred(rows)], keywords):
                call = method_call(load(FRAME), "columns", callee, self._listed(rows))
                call.keywords = keywords
                return at_start(call, node)
            case ast.Call(ast.Name(name), [first, *rest], []) if loop := _loop_in(name, first, rest):
                original = copy.deepcopy(node)
                return placed(
                    ast.IfExp(_is_builtin(name, node), self._consuming(name, loop, rest), original), node
                )
            case ast.Call(ast.Name(name), [first, *rest], []) if _takes_all(name, first, rest):
                node.args = [self._listed(first, _is_builtin(name, node)), *map(self.through, rest)]
                return node
            case ast.Call(ast.Attribute(ast.Name() as items, "extend"), [ast.GeneratorExp() as loop], []):
                return node if _needs_frame(loop) else self._extending(items, loop, copy.deepcopy(node))
            case ast.List(parts, ast.Load()) | ast.Tuple(parts, ast.Load()) if _stars_in(parts):
                return self._joined(node, parts)
            case ast.Assign([ast.Tuple(parts) | ast.List(parts) as target], source) if _stars_in(parts):
                star = _stars_in(parts)[0]
                counts = ast.Constant(parts.index(star)), ast.Constant(len(parts) - parts.index(star) - 1)
                target.elts = [star.value if part is star else part for part in parts]
                node.value = at_start(
                    method_call(load(FRAME), "unpacked", self._listed(source), *counts), source
                )
                return node
            case ast.Lambda() if _has_comprehension(node) and not _needs_frame(node):
                self.functions.append(defining(node, f"<lambda {len(self.functions)}>"))
                return placed(load(self.functions[-1].name), node)
            case ast.Lambda():
                return node
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return node if _needs_frame(node) else self._written_out(node)
        return self.generic_visit(node)

    def _written_out(self, node: _Comprehension) -> ast.expr:
        if isinstance(node, ast.GeneratorExp):
            return self._as_call(node, None, ast.Expr(ast.Yield(node.elt)))
        item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        items = self._as_call(node, None, _appended(item))
        if isinstance(node, ast.DictComp):
            return at_start(method_call(load(FRAME), "mapping", items), node)
        return (
            items
            if isinstance(node, ast.ListComp)
            else placed(ast.Set([ast.Starred(items, ast.Load())]), node)
        )

    def _listed(self, source: ast.expr, is_wanted: ast.expr | None = None) -> ast.expr:
        """The source, or its items as a list if that takes a loop which a graph can have."""
        clause = ast.comprehension(placed(ast.Name(_ITEM, ast.Store()), source), source, [], 0)
        function = self._defined([clause], _appended(load(_ITEM)), source, has_start=False)
        arguments = function, lazy(self.through(source)), is_wanted or ast.Constant(True)
        return at_start(method_call(load(FRAME), "listed", *arguments), source)

    def _extending(self, items: ast.Name, loop: ast.GeneratorExp, original: ast.expr) -> ast.expr:
        """`items.extend(...)`, whose generator may read the items that it has added."""
        appends = self._as_call(loop, None, ast.Expr(method_call(items, "append", loop.elt)))
        test = at_start(method_call(load(FRAME), "is_list", copy.copy(items)), original)
        return placed(ast.IfExp(test, appends, original), original)

    def _joined(self, node: ast.List | ast.Tuple, parts: list[ast.expr]) -> ast.expr:
        """`[first, *rest]`."""
        made: ast.expr = ast.List([], ast.Load())
        for part in parts:
            if isinstance(part, ast.Starred):
                more = self._listed(part.value)
            else:
                more = ast.List([self.through(part)], ast.Load())
            made = method_call(load(FRAME), "joined", made, more)
        return at_start(
            made if isinstance(node, ast.List) else method_call(load(FRAME), "as_tuple", made), node
        )

    def _consuming(self, name: str, loop: ast.GeneratorExp, rest: list[ast.expr]) -> ast.expr:
        """What the builtin of this name makes of a generator."""
        if name == "sum":
            added = assignment(_ITEMS, ast.BinOp(load(_ITEMS), ast.Add(), loop.elt))
            return self._as_call(loop, self.through(rest[0]) if rest else ast.Constant(0), added)
        if name in ("any", "all"):
            test = loop.elt if name == "any" else ast.UnaryOp(ast.Not(), loop.elt)
            found = ast.copy_location(ast.If(test, [ast.Return(ast.Constant(name == "any"))], []), loop.elt)
            return self._as_call(loop, ast.Constant(name == "all"), found)
        items = self.through(ast.copy_location(ast.ListComp(loop.elt, loop.generators), loop))
        return placed(ast.Call(load(name), [items], []), loop)

    def through(self, source: ast.expr) -> ast.expr:
        """Rewrites the expression in the head of a loop or an `if`."""
        visited = self.visit(source)
        assert isinstance(visited, ast.expr)
        return visited

    def _as_call(self, node: _Comprehension, start: ast.expr | None, body: ast.stmt) -> ast.expr:
        function = self._defined(node.generators, body, node, start is not None)
        source = lazy(self.through(node.generators[0].iter))
        return placed(ast.Call(function, [source] if start is None else [source, start], []), node)

    def _defined(
        self, clauses: list[ast.comprehension], body: ast.stmt, where: ast.expr, has_start: bool
    ) -> ast.Name:
        """A function of what the first clause goes through. It adds to a start, or to its own list."""
        for clause in reversed(clauses):
            for test in reversed(clause.ifs):
                body = ast.copy_location(ast.If(test, [body], [ast.Continue()]), test)
            source = load(_SOURCE) if clause is clauses[0] else clause.iter
            body = ast.copy_location(ast.For(clause.target, source, [body], []), clause.target)
        name = f"<listcomp {len(self.functions)}>"
        own = [] if has_start else [assignment(_ITEMS, ast.List([], ast.Load()))]
        parameters = [_SOURCE, _ITEMS] if has_start else [_SOURCE]
        self.functions.append(
            placed(definition(name, parameters, [*own, body, ast.Return(load(_ITEMS))]), where)
        )
        return load(name)


def _appended(item: ast.expr) -> ast.stmt:
    return ast.Expr(method_call(load(_ITEMS), "append", item))


def _is_builtin(name: str, where: ast.expr) -> ast.expr:
    return at_start(method_call(load(FRAME), "is_builtin", load(name), ast.Constant(name)), where)


def _stars_in(parts: list[ast.expr]) -> list[ast.Starred]:
    return [part for part in parts if isinstance(part, ast.Starred)]


def _takes_all(name: str, first: ast.expr, rest: list[ast.expr]) -> bool:
    """Whether a builtin of this name goes through the whole of its first argument."""
    return name in _TAKE_ALL and len(rest) <= (name == "sum") and not _stars_in([first, *rest])


def _loop_in(name: str, first: ast.expr, rest: list[ast.expr]) -> ast.GeneratorExp | None:
    """The first argument of a call as a generator, if the call is a loop over it."""
    if not (_takes_all(name, first, rest) or (name in ("any", "all") and not rest)) or _needs_frame(first):
        return None
    if _is_lazy(first):
        clause = ast.comprehension(ast.Name(_ITEM, ast.Store()), first, [], 0)
        return placed(ast.GeneratorExp(load(_ITEM), [clause]), first)
    return first if isinstance(first, ast.GeneratorExp) else None


def _has_comprehension(node: ast.expr) -> bool:
    return any(isinstance(each, ast.comprehension) for each in ast.walk(node))


def _needs_frame(node: ast.expr) -> bool:
    """Whether it would mean something else in a function that is defined before its statement."""
    for each in ast.walk(node):
        match each:
            case ast.Call(ast.Name("super"), []) | ast.NamedExpr() | ast.comprehension(is_async=1):
                return True
    return isinstance(node, ast.Lambda) and any([*node.args.defaults, *node.args.kw_defaults])
