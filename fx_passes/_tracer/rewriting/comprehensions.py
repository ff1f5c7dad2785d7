"""Writes out the loops that hide in expressions, such as `[f(row) for row in x]` and `list(map(f, x))`."""

import ast
import copy

from fx_passes._tracer.rewriting.liveness import named_in
from fx_passes._tracer.rewriting.syntax import assignment, at_start, load, method_call, placed

FRAME = "<tensorlike frame>"  # no program has such a name
_LAZY = ("range", "zip", "enumerate", "reversed", "map")
_CONSUMERS = ("list", "tuple", "sum", "min", "max", "any", "all")
_ITEM, _ITEMS, _SOURCE = "<item>", "<items>", "<source>"


def lazy(source: ast.expr) -> ast.expr:
    """What a loop is to go through. `zip(a, b)` would pin the lengths before the loop has begun."""
    if not _is_lazy(source) or not isinstance(source, ast.Call):
        return source
    call = method_call(load(FRAME), "lazy", source.func, *map(lazy, source.args))
    call.keywords = source.keywords
    return at_start(call, source)


def _is_lazy(source: ast.expr) -> bool:
    match source:
        case ast.Call(ast.Name(name), args):
            return name in _LAZY and not any(isinstance(arg, ast.Starred) for arg in args)
    return False


class Comprehensions(ast.NodeTransformer):
    """Turns each comprehension of a statement into a call of one of `functions`, which has a loop."""

    def __init__(self) -> None:
        self.functions: list[ast.FunctionDef] = []

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("zip") as callee, [ast.Starred(rows)], []):
                node = at_start(method_call(load(FRAME), "columns", callee, rows), node)
            case ast.Call(ast.Name(name), [first, *rest], []) if loop := _loop_in(name, first, rest):
                original = copy.deepcopy(node)
                test = method_call(load(FRAME), "is_builtin", load(name), ast.Constant(name))
                return placed(
                    ast.IfExp(at_start(test, node), self._consuming(name, loop, rest), original), node
                )
            case ast.ListComp() if not _needs_frame(node):
                appended = ast.Expr(method_call(load(_ITEMS), "append", node.elt))
                return self._as_call(node, ast.List([], ast.Load()), appended)
            case ast.Lambda() | ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                return node
        return self.generic_visit(node)

    def _consuming(self, name: str, loop: ast.GeneratorExp, rest: list[ast.expr]) -> ast.expr:
        """What the builtin of this name makes of a generator."""
        if name == "sum":
            added = assignment(_ITEMS, ast.BinOp(load(_ITEMS), ast.Add(), loop.elt))
            return self._as_call(loop, rest[0] if rest else ast.Constant(0), added)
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

    def _as_call(self, node: ast.ListComp | ast.GeneratorExp, start: ast.expr, body: ast.stmt) -> ast.expr:
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = ast.copy_location(ast.If(test, [body], [ast.Continue()]), test)
            source = load(_SOURCE) if clause is node.generators[0] else clause.iter
            body = ast.copy_location(ast.For(clause.target, source, [body], []), clause.target)
        function = ast.parse("def f(source): pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.name, function.args.args[0].arg = f"<listcomp {len(self.functions)}>", _SOURCE
        function.body = [assignment(_ITEMS, start), body, ast.Return(load(_ITEMS))]
        self.functions.append(placed(function, node))
        source = lazy(self.through(node.generators[0].iter))
        return placed(ast.Call(load(function.name), [source], []), node)


def _loop_in(name: str, first: ast.expr, rest: list[ast.expr]) -> ast.GeneratorExp | None:
    """The first argument of a call as a generator, if the call is a loop over it."""
    has_start = name == "sum" and len(rest) == 1 and isinstance(rest[0], ast.Constant)
    if name not in _CONSUMERS or (rest and not has_start) or _needs_frame(first):
        return None
    if _is_lazy(first):
        clause = ast.comprehension(ast.Name(_ITEM, ast.Store()), first, [], 0)
        return placed(ast.GeneratorExp(load(_ITEM), [clause]), first)
    return first if isinstance(first, ast.GeneratorExp) else None


def _needs_frame(node: ast.expr) -> bool:
    return "super" in named_in(node) or any(type(each) is ast.NamedExpr for each in ast.walk(node))
