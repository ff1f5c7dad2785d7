"""Writes out the loops that hide in expressions, such as `[f(row) for row in x]` and `list(map(f, x))`."""

import ast

from fx_passes._tracer.rewriting.liveness import named_in
from fx_passes._tracer.rewriting.syntax import assignment, at_start, load, method_call, placed

FRAME = "<tensorlike frame>"  # no program has such a name
_LAZY = ("range", "zip", "enumerate", "reversed", "map")
_COLLECT = ("list", "tuple")
TAKE_ALL: tuple[str, ...] = (*_COLLECT, "sum", "min", "max")  # and so need no generator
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
            case ast.Call(ast.Name(name), [ast.GeneratorExp() as first, *_]) if name in TAKE_ALL:
                node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
            case ast.Call(ast.Name(name), [first], []) if name in _COLLECT and _is_lazy(first):
                clause = ast.comprehension(ast.Name(_ITEM, ast.Store()), first, [], 0)
                node.args[0] = placed(ast.ListComp(load(_ITEM), [clause]), first)
            case ast.Call(ast.Name("zip") as function, [ast.Starred(rows)], []):
                node = at_start(method_call(load(FRAME), "columns", function, rows), node)
            case ast.Call(ast.Name("any" | "all" as name), [ast.GeneratorExp() as first], []) if (
                not _needs_frame(first)
            ):
                test = first.elt if name == "any" else ast.UnaryOp(ast.Not(), first.elt)
                found = ast.copy_location(
                    ast.If(test, [ast.Return(ast.Constant(name == "any"))], []), first.elt
                )
                return self._as_call(first, ast.Constant(name == "all"), found)
            case ast.ListComp() if not _needs_frame(node):
                appended = ast.Expr(method_call(load(_ITEMS), "append", node.elt))
                return self._as_call(node, ast.List([], ast.Load()), appended)
            case ast.Lambda() | ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                return node
        return self.generic_visit(node)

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


def _needs_frame(node: ast.expr) -> bool:
    return "super" in named_in(node) or any(type(each) is ast.NamedExpr for each in ast.walk(node))
