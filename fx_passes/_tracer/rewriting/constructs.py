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
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple, TypeVar

from fx_passes._sandbox.code import bytecode
from fx_passes._tracer.rewriting.liveness import Liveness, Names, assigned_in, blocks_of, named_in, own_nodes
from tensorlike._internal import Site

_Node = TypeVar("_Node", bound=ast.AST)

_FRAME, _OPENER = "<tensorlike frame>", "<tensorlike opener>"  # no program has such a name or constant
_LAZY = ("range", "zip", "enumerate", "reversed")
_TAKE_ALL = ("sum", "list", "tuple")  # and so need no generator
_SEE_VARIABLES = Names({"locals", "eval", "exec"})
_SUSPEND = (ast.Yield, ast.YieldFrom, ast.Await)
_NO_REGION = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Raise,
    ast.Assert,
    ast.Global,
    ast.Nonlocal,
)


class Construct(NamedTuple):
    """A loop, or a statement after which two paths may join."""

    kind: Literal["for", "while", "statement"]
    site: Site
    column: int
    last_line: int
    assigned: Names  # of the function's own variables
    named: Names
    live_inside: Names  # for a loop, at the start of a round
    live_after: Names
    exit_lines: frozenset[int]  # where a loop decides whether it goes on

    @property
    def key(self) -> tuple[str, int, int, str]:
        return self.site.file, self.site.line, self.column, self.kind


class _Instrumenter:
    """Rewrites one definition in place, with those inside it."""

    def __init__(self, file: str, function: ast.FunctionDef, constructs: list[Construct]) -> None:
        self._site = Site(file, function.lineno, function.name)
        self._constructs = constructs
        nodes = [each for statement in function.body for each in own_nodes(statement)]
        if any(isinstance(each, _SUSPEND) for each in nodes) or _SEE_VARIABLES & named_in(function):
            return
        self._liveness = Liveness(function)
        declared = [each for each in nodes if isinstance(each, (ast.Global, ast.Nonlocal))]
        outer = {name for each in declared for name in each.names}
        self._locals: Names = assigned_in(*function.body) - outer
        variables = [
            ast.Name(name, ast.Load()) for name in sorted(named_in(*function.body) - _private(function))
        ]
        opening = ast.Assign(
            [ast.Name(_FRAME, ast.Store())], _call(ast.Constant(_OPENER), "open", _thunk(variables))
        )
        body = self._block([each for each in function.body if each not in declared])
        function.body = [*declared, _placed(opening, function.body[0]), *body]

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in statements for each in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> Iterator[ast.stmt]:
        if isinstance(node, ast.FunctionDef):
            _Instrumenter(self._site.file, node, self._constructs)
        if isinstance(node, _NO_REGION):
            yield (
                ast.copy_location(ast.Pass(), node) if isinstance(node, (ast.Global, ast.Nonlocal)) else node
            )
            return
        region = None if _jumps_out(node) else self._add("statement", node)
        is_loop = isinstance(node, (ast.For, ast.While)) and not node.orelse and not _returns(node)
        loop = self._add("for" if isinstance(node, ast.For) else "while", node) if is_loop else None
        for block in blocks_of(node):
            block[:] = self._block(block)
        if not blocks_of(node):
            comprehensions = _Comprehensions()
            comprehensions.visit(node)
            for function in comprehensions.functions:
                yield from self._statement(function)
        if region is not None:
            yield _told("enter", region, node)
        if loop is not None and isinstance(node, (ast.For, ast.While)):
            yield from (_watched(node, loop), _told("leave", loop, node))
        else:
            yield node
        if region is not None:
            yield _told("leave", region, node)

    def _add(self, kind: Literal["for", "while", "statement"], node: ast.stmt) -> ast.expr:
        tests = [node.test] if isinstance(node, ast.While) else []
        ifs = [each for each in own_nodes(node) if isinstance(each, ast.If)] if kind != "statement" else []
        tests += [each.test for each in ifs if any(isinstance(exit_, ast.Break) for exit_ in _jumps(each))]
        construct = Construct(
            kind,
            self._site._replace(line=node.lineno),
            node.col_offset,
            node.end_lineno or node.lineno,
            assigned_in(node) & self._locals,
            named_in(node),
            self._liveness.inside.get(node, Names()),
            self._liveness.after[node],
            frozenset(line for test in tests for line in range(test.lineno, (test.end_lineno or 0) + 1)),
        )
        self._constructs.append(construct)
        return ast.Constant(len(self._constructs) - 1)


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


class _Comprehensions(ast.NodeTransformer):
    """Turns each list comprehension of a statement into a call of a function that has a loop."""

    def __init__(self) -> None:
        self.functions: list[ast.FunctionDef] = []

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name(name), [ast.GeneratorExp(element, clauses) as first, *_]) if (
                name in _TAKE_ALL
            ):
                node.args[0] = ast.copy_location(ast.ListComp(element, clauses), first)
            case ast.Lambda() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return node
            case ast.ListComp():
                needs_frame = "super" in named_in(node) or any(
                    type(n) is ast.NamedExpr for n in ast.walk(node)
                )
                return node if needs_frame else self._as_call(node)
        return self.generic_visit(node)

    def _as_call(self, node: ast.ListComp) -> ast.expr:
        name, items = f"<listcomp {len(self.functions)}>", ast.Name("<items>", ast.Load())
        body: ast.stmt = ast.Expr(_call(items, "append", node.elt))
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = ast.If(test, [body], [])
            source = ast.Name("<source>", ast.Load()) if clause is node.generators[0] else clause.iter
            body = ast.copy_location(ast.For(clause.target, source, [body], []), clause.target)
        function = ast.parse("def f(source): items = []").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.name, function.args.args[0].arg = name, "<source>"
        start = ast.Assign([ast.Name(items.id, ast.Store())], ast.List([], ast.Load()))
        function.body = [start, body, ast.Return(items)]
        self.functions.append(_placed(function, node))
        source = _lazy(self.visit(node.generators[0].iter))
        return _placed(ast.Call(ast.Name(name, ast.Load()), [source], []), node)


def _placed(node: _Node, where: ast.AST) -> _Node:
    return ast.fix_missing_locations(ast.copy_location(node, where))


def _call(holder: ast.expr, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(holder, method, ast.Load()), list(args), [])


def _thunk(values: list[ast.Name]) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Tuple(list(values), ast.Load()))


def _at_start(node: _Node, where: ast.AST) -> _Node:
    """Places a node on the first line of a statement, since Python gives a call the line where it ends."""
    start = ast.copy_location(ast.Pass(), where)
    start.end_lineno, start.end_col_offset = start.lineno, start.col_offset
    return _placed(node, start)


def _told(method: str, number: ast.expr, where: ast.stmt) -> ast.stmt:
    return _at_start(ast.Expr(_call(ast.Name(_FRAME, ast.Load()), method, copy.copy(number))), where)


def _lazy(source: ast.AST) -> ast.expr:
    """`zip(a, b)` would pin the lengths before the loop has begun."""
    assert isinstance(source, ast.expr)
    if isinstance(source, ast.Call) and isinstance(source.func, ast.Name) and source.func.id in _LAZY:
        call = _call(ast.Name(_FRAME, ast.Load()), "lazy", source.func, *map(_lazy, source.args))
        call.keywords = source.keywords
        return _at_start(call, source)
    return source


def _watched(loop: ast.For | ast.While, number: ast.expr) -> ast.For:
    frame = ast.Name(_FRAME, ast.Load())
    if isinstance(loop, ast.For):
        loop.iter = _at_start(_call(frame, "iterate", copy.copy(number), _lazy(loop.iter)), loop)
        return loop
    test = _placed(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop.test)
    rounds = _call(frame, "repeat", copy.copy(number))
    return _at_start(ast.For(ast.Name("<round>", ast.Store()), rounds, [test, *loop.body], []), loop)


def _jumps(node: ast.stmt) -> Iterator[ast.stmt]:
    """Each `break` and `continue` that leaves the statement."""
    if isinstance(node, (ast.Break, ast.Continue)):
        yield node
    for block in [node.orelse] if isinstance(node, (ast.For, ast.While)) else blocks_of(node):
        for inner in block:
            yield from _jumps(inner)


def _returns(node: ast.stmt) -> bool:
    return any(isinstance(each, ast.Return) for each in own_nodes(node))


def _jumps_out(node: ast.stmt) -> bool:
    return _returns(node) or any(_jumps(node))


def _spans(node: ast.stmt, line: int) -> bool:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return first <= line <= (node.end_lineno or 0)


def _definitions_at(top: ast.AST, line: int) -> list[ast.FunctionDef]:
    """From the outermost inwards."""
    return [node for node in ast.walk(top) if isinstance(node, ast.FunctionDef) and _spans(node, line)]


def constructs_around(site: Site) -> list[Construct]:
    """Those of the function that has this line. An outer one comes before those inside it."""
    return _constructs_around(site.syntax_tree(), site.file, site.line)


@functools.lru_cache(maxsize=256)
def _constructs_around(tree: ast.Module, file: str, line: int) -> list[Construct]:
    constructs: list[Construct] = []
    for function in [each for top in tree.body if _spans(top, line) for each in _definitions_at(top, line)][
        -1:
    ]:
        _Instrumenter(file, copy.deepcopy(function), constructs)
    return constructs


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def instrumented(code: CodeType, opener: object, constructs: list[Construct]) -> CodeType | None:
    """The code with its constructs, which are added to the list. It begins with `opener.open(thunk)`.

    None if the source is missing, or is not what the code was made from.
    """
    site = Site.of_code(code)
    kept = [top for top in site.syntax_tree().body if _spans(top, site.line) or type(top) is ast.ImportFrom]
    module = ast.Module(copy.deepcopy(kept), [])
    function = next(
        (each for each in reversed(_definitions_at(module, site.line)) if each.name == code.co_name), None
    )
    if function is None:
        return None
    asserts = [each for each in ast.walk(function) if isinstance(each, ast.Assert)]  # which pytest rewrites
    unchanged = _compiled(module, code)
    if unchanged is None or _essence(unchanged, asserts) != _essence(code, asserts):
        return None
    _Instrumenter(site.file, function, constructs)
    result = _compiled(module, code)
    return None if result is None else _with_constant(result, opener)


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    try:
        whole = compile(module, like.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    identity = (like.co_name, like.co_firstlineno, like.co_freevars)
    return next((c for c in nested(whole) if (c.co_name, c.co_firstlineno, c.co_freevars) == identity), None)


def _essence(code: CodeType, skipped: list[ast.Assert]) -> set[tuple[int, str]]:
    """The names, constants and operators on each line."""
    named = {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare}
    return {
        (line, repr(word))
        for inner in nested(code)
        for each, line in bytecode.with_lines(inner)
        if line is not None and not any(_spans(node, line) for node in skipped) and "CELL" not in each.opname
        if each.opcode in named or each.opname.startswith(("BINARY_", "INPLACE_", "UNARY_", "IS_OP"))
        for word in (
            each.argval
            if type(each.argval) is tuple
            else [each.argval]
            if each.opcode in named
            else [each[:3]]
        )
        if word is not None and not isinstance(word, CodeType)
    }


def _with_constant(code: CodeType, opener: object) -> CodeType:
    constants = [_with_constant(c, opener) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_consts=tuple(opener if type(c) is str and c == _OPENER else c for c in constants))
