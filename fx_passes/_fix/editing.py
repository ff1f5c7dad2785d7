"""Carries the plans out on LibCST's tree, which gives back every other byte as it was."""

import ast
import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import libcst as cst
from libcst import matchers

from fx_passes._fix.formatting import Style, expression_text, statement_text
from fx_passes._fix.planning import CheckPlan, Kept, Replacement

_Statement: TypeAlias = cst.SimpleStatementLine | cst.BaseCompoundStatement
_Node = TypeVar("_Node", bound=cst.CSTNode)


class Edit(NamedTuple):
    plan: CheckPlan
    style: Style


def with_import(module: cst.Module, text: str, before: int) -> cst.Module:
    """Adds an import above the top-level statement with this index, but below a blank line above that.

    It goes below the line if that starts with something which has to come first, such as a setting.
    """
    counts = [len(line.body) if isinstance(line, cst.SimpleStatementLine) else 1 for line in module.body]
    index = next(index for index, total in enumerate(itertools.accumulate(counts)) if total > before)
    old, new = module.body[index], cst.parse_statement(text)
    earlier = old.body[: before - sum(counts[:index])] if isinstance(old, cst.SimpleStatementLine) else ()
    if not all(isinstance(statement, cst.Import) for statement in earlier):
        return module.with_changes(body=[*module.body[: index + 1], new, *module.body[index + 1 :]])
    lines = list(old.leading_lines)
    split = max([position + 1 for position, line in enumerate(lines) if line.comment is None], default=0)
    pair = [new.with_changes(leading_lines=lines[:split]), old.with_changes(leading_lines=lines[split:])]
    return module.with_changes(body=[*module.body[:index], *pair, *module.body[index + 1 :]])


class Editor(cst.CSTTransformer):
    """`edits` has an entry for each `assert`, `if` and `elif` of the module, in the order of the source."""

    def __init__(self, edits: Iterator[Edit | None]) -> None:
        super().__init__()
        self._upcoming = edits
        self._edits: dict[cst.CSTNode, Edit] = {}
        self._elifs: set[cst.CSTNode | None] = set()

    def on_visit(self, node: cst.CSTNode) -> bool:
        if (check := _check_in(node)) is not None and (edit := next(self._upcoming)) is not None:
            self._edits[node] = edit
        if isinstance(node, cst.If):
            self._elifs.add(node.orelse)
        return not isinstance(check or node, (cst.Assert, cst.BaseExpression))

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        edit = self._edits.get(original_node)
        if edit is None:
            return updated_node
        if isinstance(updated_node, cst.Assert):  # one of several statements on its line
            (line,) = _replacing(cst.SimpleStatementLine([updated_node]), edit)
            alone = cst.ensure_type(line, cst.SimpleStatementLine).body[0]
            return alone.with_changes(semicolon=updated_node.semicolon)
        assert isinstance(updated_node, (cst.If, cst.SimpleStatementLine))
        statements = _replacing(updated_node, edit)
        if original_node in self._elifs and edit.plan.steps:
            return cst.Else(cst.IndentedBlock(statements))
        return statements[0] if len(statements) == 1 else cst.FlattenSentinel(statements)


def _check_in(node: cst.CSTNode) -> cst.If | cst.Assert | None:
    """The `if` or `assert` that a node is, or that has this line to itself."""
    inner = node.body[0] if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1 else node
    return inner if isinstance(inner, (cst.If, cst.Assert)) else None


def _visited(node: _Node, transformer: cst.CSTTransformer) -> _Node:
    return cst.ensure_type(node.visit(transformer), type(node))


def _replacing(old: cst.If | cst.SimpleStatementLine, edit: Edit) -> list[_Statement]:
    """The statements that take the place of `old`, with all its comments."""
    if not edit.plan.steps and (check := _check_in(old)) is not None:
        new = old.with_deep_changes(check, test=_visited(check.test, _TypeTests(edit)))
        return [_with_lost_comments(new, old)]
    bare = _visited(old.with_changes(leading_lines=[]), _WithoutComments())
    statements: list[_Statement] = []
    gated = itertools.groupby(edit.plan.steps, lambda step: None if isinstance(step, Kept) else step.gate)
    for gate, steps in gated:
        style = edit.style._replace(room=edit.style.room - len(edit.style.indent) * (gate is not None))
        block = [_statement(step, bare, style) for step in steps]
        statements += block if gate is None else [cst.If(_expression(gate, style), cst.IndentedBlock(block))]
    first, *others = [_visited(statement, _TypeTests(edit)) for statement in statements]
    if isinstance(first, cst.SimpleStatementLine):
        first = first.with_changes(trailing_whitespace=_ending(old))
    return [_with_lost_comments(first.with_changes(leading_lines=old.leading_lines), old), *others]


def _statement(step: Replacement, bare: _Statement, style: Style) -> _Statement:
    if not isinstance(step, Kept):
        return cst.parse_statement(statement_text(step, style))
    space = "whitespace_before_test" if isinstance(bare, cst.If) else "whitespace_after_assert"
    changes = {"test": _expression(step.test, style), space: cst.SimpleWhitespace(" ")}
    return bare.with_deep_changes(_check_in(bare) or bare, **changes)


def _expression(node: ast.expr, style: Style) -> cst.BaseExpression:
    return cst.parse_expression(expression_text(node, style))


def _ending(statement: cst.If | cst.SimpleStatementLine) -> cst.TrailingWhitespace:
    """The end of the statement's line, with any comment."""
    line = statement.body if isinstance(statement, cst.If) else statement
    if isinstance(line, (cst.SimpleStatementLine, cst.SimpleStatementSuite)):
        return line.trailing_whitespace
    return cst.ensure_type(line, cst.IndentedBlock).header


def _with_lost_comments(new: _Statement, old: _Statement) -> _Statement:
    """Puts above `new` the comments of `old` that it has no place for."""
    lost = collections.Counter(_comments(old)) - collections.Counter(_comments(new))
    above = [cst.EmptyLine(comment=cst.Comment(text)) for text in lost.elements()]
    return new.with_changes(leading_lines=[*new.leading_lines, *above]) if above else new


def _comments(node: cst.CSTNode) -> list[str]:
    return [cst.ensure_type(found, cst.Comment).value for found in matchers.findall(node, matchers.Comment())]


class _WithoutComments(cst.CSTTransformer):
    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        if isinstance(updated_node, cst.EmptyLine) and updated_node.comment is not None:
            return cst.RemoveFromParent()
        return cst.TrailingWhitespace() if isinstance(updated_node, cst.TrailingWhitespace) else updated_node


class _TypeTests(cst.CSTTransformer):
    """`isinstance(x, Tensor)` becomes `is_tensor_like(x)`."""

    def __init__(self, edit: Edit) -> None:
        super().__init__()
        self._edit = edit

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        text = ast.unparse(ast.parse(f"({cst.Module([]).code_for_node(original_node)})", mode="eval"))
        if text not in self._edit.plan.type_tests:
            return updated_node
        subject, last = updated_node.args[0], updated_node.args[-1]
        arguments = [subject.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)]
        function = cst.parse_expression(f"{self._edit.style.library}.is_tensor_like")
        return updated_node.with_changes(func=function, args=arguments)
