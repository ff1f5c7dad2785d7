"""What a check tells mypy and pyre, which its replacement has to tell them too."""

import ast
import enum

from fx_passes._fix.evidence import SourceScope, alternatives, is_tensor_subclass
from fx_passes._fix.formulas import atoms, formula_of
from fx_passes._fix.kinds import tested_for_tensor
from fx_passes._fix.names import TENSOR_CLASSES
from fx_passes._fix.syntax import path_of


class Narrowing(enum.Enum):
    """How `isinstance(x, Tensor)` can be replaced."""

    NEEDLESS = enum.auto()  # by a statement, since the test tells a checker nothing
    BY_ASSIGNMENT = enum.auto()  # by `x = assert_is_tensor_like(x)`
    BY_TEST = enum.auto()  # only by `is_tensor_like(x)`, in the same place
    IMPOSSIBLE = enum.auto()  # pyre would forget that a Parameter is one


def narrowing_of(subject: ast.expr, scope: SourceScope) -> Narrowing:
    path = path_of(subject)
    if path not in scope.annotations:
        is_untyped = scope.annotations.keys().isdisjoint(scope.parameters)
        stores = (n for n in scope.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        assigned = (store.id for store in stores if store.lineno < subject.lineno)
        is_given = path in scope.parameters and path not in assigned
        is_unchecked = is_untyped and is_given and getattr(scope.node, "returns", None) is None
        return Narrowing.NEEDLESS if is_unchecked else Narrowing.BY_TEST
    members = alternatives(scope.annotations[path], scope.names)
    if any(is_tensor_subclass(member, scope.names) for member in members):
        return Narrowing.NEEDLESS if len(members) == 1 else Narrowing.IMPOSSIBLE
    meanings = {scope.names.resolve(member) for member in members}
    if meanings <= TENSOR_CLASSES:
        return Narrowing.NEEDLESS
    takes_a_tensor = meanings & {*TENSOR_CLASSES, "builtins.object"} and "typing.Any" not in meanings
    return Narrowing.BY_ASSIGNMENT if takes_a_tensor and path in scope.parameters else Narrowing.BY_TEST


def narrowed_by_equality(test: ast.expr, end: int, scope: SourceScope) -> str | None:
    """A name that may be None, which `size == name` rules out for mypy in the lines after `end`."""
    if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], (ast.Eq, ast.Is)):
        return None
    for path in map(path_of, (test.left, *test.comparators)):
        if path in scope.annotations and len(alternatives(scope.annotations[path], scope.names)) > 1:
            uses = [node for node in scope.nodes if isinstance(node, ast.expr) and path_of(node) == path]
            tests = [node for node in scope.nodes if isinstance(node, ast.Compare) and node.lineno <= end]
            is_tested = any(ast.unparse(node) in (f"{path} is None", f"{path} is not None") for node in tests)
            if not is_tested and any(use.lineno > end for use in uses):
                return path
    return None


def narrowed_until_a_call(check: ast.Assert | ast.If, scope: SourceScope) -> str | None:
    """An attribute that pyre holds narrowed across `check`, and would not across a guard, which is a call."""
    if not scope.annotations and getattr(scope.node, "returns", None) is None:
        return None
    end = check.test.end_lineno or 0
    failures = [node if isinstance(node, ast.Raise) else getattr(node, "msg", None) for node in scope.nodes]
    on_failure = {part for failure in failures if failure for part in ast.walk(failure)}
    passing = [node for node in scope.nodes if isinstance(node, ast.expr) and node not in on_failure]
    calls = (node.lineno for node in passing if node.lineno <= end and _calls(node, scope))
    last_call = max(calls, default=0)
    if last_call >= check.lineno:
        return None
    tested = {
        path_of(_subject(atom.test))
        for node in scope.nodes
        if isinstance(node, (ast.Assert, ast.If)) and last_call <= node.lineno <= check.lineno
        for atom in atoms(formula_of(node.test, True))
        if node is not check or tested_for_tensor(atom.test, scope.names) is None
    }
    used_later = {path_of(node) for node in passing if node.lineno > end}
    return min((path for path in tested & used_later if "." in path), default=None)


def _subject(test: ast.expr) -> ast.expr:
    match test:
        case ast.Compare(subject, _, [ast.Constant(None)]) | ast.Call(_, [subject, *_]):
            return subject
    return test


def _calls(node: ast.expr, scope: SourceScope) -> bool:
    """Whether pyre sees a call here. It does not in `isinstance`, `is` and `in`."""
    if isinstance(node, ast.Compare):
        return not isinstance(node.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn))
    if isinstance(node, ast.Call):
        return scope.names.resolve(node.func) != "builtins.isinstance"
    return isinstance(node, (ast.BinOp, ast.Subscript))
