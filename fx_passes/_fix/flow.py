"""Follows assignments and branches through a function, to know the facts at each of its checks."""

import ast
from collections.abc import Generator, Iterator
from typing import TypeAlias

from fx_passes._fix.evidence import SourceScope
from fx_passes._fix.formulas import Atom, conjuncts, formula_of
from fx_passes._fix.kinds import SURE, ExprKind, FlowFacts, tested_for_tensor, weaker
from fx_passes._fix.names import NameTable
from fx_passes._fix.syntax import bindings, is_deletion, own_nodes, path_of

Check: TypeAlias = ast.Assert | ast.If
_Walk: TypeAlias = Generator[tuple[Check, FlowFacts], None, FlowFacts]
# The kind of an item, by that of what a loop goes over or an assignment unpacks.
_ITERATED: dict[ExprKind, ExprKind] = {ExprKind.SHAPE: ExprKind.SIZE, ExprKind.HOLDER: ExprKind.USED}
_UNPACKED: dict[ExprKind, ExprKind] = {ExprKind.SHAPE: ExprKind.SIZE, ExprKind.USED: ExprKind.USED}


def scopes_in(module: ast.Module, starred: list[ast.Module]) -> Iterator[SourceScope]:
    """The module and every function in it that has a statement which could be a check.

    `starred` are the modules whose names it imports with a star.
    """

    def under(node: ast.AST, names: NameTable) -> Iterator[SourceScope]:
        for child in own_nodes(node):
            if isinstance(child, ast.ClassDef):
                yield from under(child, names)
            elif isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)) and _may_check(child):
                own = NameTable(child, names)
                yield SourceScope(child, own, node if isinstance(node, ast.ClassDef) else None, module)
                yield from under(child, own)

    top = NameTable(module)
    top.forget_starred(module, starred)
    yield SourceScope(module, top, None, module)
    yield from under(module, top)


def _may_check(node: ast.AST) -> bool:
    blocks = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return isinstance(node, (ast.Assert, ast.Raise)) or any(map(_may_check, blocks))


def assuming(facts: FlowFacts, test: ast.expr, outcome: bool = True) -> FlowFacts:
    """What holds once `test` has had this outcome."""
    for part in conjuncts(formula_of(test, outcome)):
        if isinstance(part, Atom) and part.holds and (subject := tested_for_tensor(part.test, facts.names)):
            facts = _with_kind(facts, subject, ExprKind.PROVED)
    return facts


def checks_in(body: list[ast.stmt], facts: FlowFacts) -> _Walk:
    """Yields each `assert` and `if` with what holds just before it, and returns what holds at the end."""
    for statement in body:
        facts = yield from _statement(statement, facts)
    return facts


def _statement(node: ast.stmt, facts: FlowFacts) -> _Walk:
    match node:
        case ast.Assert(test):
            yield node, facts
            return assuming(_forgetting(facts, test), test)
        case ast.If(test, body, orelse):
            yield node, facts
            ends = []
            for branch, outcome in ((body, True), (orelse, False)):
                end = yield from checks_in(branch, assuming(_forgetting(facts, test), test, outcome))
                if not branch or not isinstance(branch[-1], (ast.Raise, ast.Return, ast.Continue, ast.Break)):
                    ends.append(end)
            return _merged(ends[0], ends[-1]) if ends else facts
        case ast.With(items, body):
            for manager in items:
                facts = _forgetting(facts, manager)
            after = yield from checks_in(body, facts)
            # Another library's manager may swallow an error, and so end the block anywhere.
            managers = (facts.names.resolve(getattr(each.context_expr, "func", each)) for each in items)
            return after if all(name.startswith("torch.") for name in managers) else _forgetting(facts, node)
        case ast.Assign([target], value):
            return _assigned(_forgetting(facts, node), target, facts.kind(value))
        case ast.AnnAssign(target, _, ast.expr() as value):
            kind = facts.kind(target) if facts.kind(value) is ExprKind.UNKNOWN else facts.kind(value)
            return _assigned(_forgetting(facts, node), target, kind)
        case ast.Expr(ast.Call(callee, [subject])):
            if facts.names.resolve(callee) == "tensorlike.assert_is_tensor_like":
                return _with_kind(facts, subject, ExprKind.PROVED)
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return _assigned(facts, ast.Name(name), ExprKind.OTHER)
        case ast.Import() | ast.ImportFrom():
            return facts._replace(bound=facts.bound | {name for name, _ in bindings(node)})
    # A loop, `try` or `match`: any of its blocks may run in part, or not at all.
    after = inside = _forgetting(facts, node)
    if isinstance(node, ast.For):
        inside = _assigned(after, node.target, _ITERATED.get(facts.kind(node.iter), ExprKind.UNKNOWN))
    for part in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
        for field in ("body", "orelse", "finalbody"):
            yield from checks_in(getattr(part, field, []), inside if field == "body" else after)
    return after


def _with_kind(facts: FlowFacts, target: ast.expr, kind: ExprKind) -> FlowFacts:
    if kind in SURE and not isinstance(target, ast.Name):
        kind = ExprKind.USED  # any call may replace an attribute
    path = path_of(target)
    return facts._replace(kinds={**facts.kinds, path: kind}) if path else facts


def _assigned(facts: FlowFacts, target: ast.expr, kind: ExprKind) -> FlowFacts:
    if isinstance(target, (ast.Tuple, ast.List)):
        for part in target.elts:
            if isinstance(part, ast.Starred):
                facts = _assigned(facts, part.value, ExprKind.UNKNOWN)
            else:
                facts = _assigned(facts, part, _UNPACKED.get(kind, ExprKind.UNKNOWN))
        return facts
    facts = _with_kind(facts, target, kind)
    return facts._replace(bound=facts.bound | ({path_of(target)} - {""}))


def _forgetting(facts: FlowFacts, node: ast.AST) -> FlowFacts:
    """`facts` without what they say of the things that `node` may assign or delete."""
    changed, deleted = set(), set()
    for part in own_nodes(node):
        is_target = isinstance(getattr(part, "ctx", None), (ast.Store, ast.Del))
        paths = {path_of(part)} if is_target else {name for name, _ in bindings(part)}
        changed |= paths
        if is_deletion(part):
            deleted |= paths
    if not changed:
        return facts
    stale = tuple(path + "." for path in changed)
    kinds = {path: kind for path, kind in facts.kinds.items() if not (path + ".").startswith(stale)}
    kinds.update({path: ExprKind.USED for path in changed if facts.kinds.get(path) in SURE})
    bound = frozenset(path for path in facts.bound - deleted if not path.startswith(stale))
    return facts._replace(kinds=kinds, bound=bound)


def _merged(first: FlowFacts, second: FlowFacts) -> FlowFacts:
    kinds = {at: weaker(kind, second.kinds.get(at, ExprKind.UNKNOWN)) for at, kind in first.kinds.items()}
    return first._replace(kinds=kinds, bound=first.bound & second.bound)
