"""Carries the plans out on LibCST's tree, which gives back every other byte as it was."""

import ast
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import libcst as cst
from libcst import matchers

from fx_passes._fix.formatting import Style, expression_text, statement_text
from fx_passes._fix.planning import GuardCall, Kept, Plan, Step


class Edit(NamedTuple):
    plan: Plan
    style: Style


def edited(module: cst.Module, edits: Sequence[Edit | None]) -> cst.Module:
    """`edits` has an entry for each `assert`, `if` and `elif` of the module, in the order of the source."""
    return module.visit(_Editor(edits))


def with_import(module: cst.Module, text: str, before: int) -> cst.Module:
    """Adds an import above the top-level statement with this index, but below a blank line above that.

    It goes below the line if that starts with something which has to come first, such as a setting.
    """
    counts = [len(line.body) if isinstance(line, cst.SimpleStatementLine) else 1 for line in module.body]
    index = next(index for index, total in enumerate(itertools.accumulate(counts)) if total > before)
    old = module.body[index]
    earlier = old.body[: before - sum(counts[:index])] if isinstance(old, cst.SimpleStatementLine) else ()
    if not all(isinstance(statement, cst.Import) for statement in earlier):
        body = [*module.body[: index + 1], cst.parse_statement(text), *module.body[index + 1 :]]
        return module.with_changes(body=body)
    lines = list(old.leading_lines)
    split = max([position + 1 for position, line in enumerate(lines) if line.comment is None], default=0)
    pair = [
        cst.parse_statement(text).with_changes(leading_lines=lines[:split]),
        old.with_changes(leading_lines=lines[split:]),
    ]
    return module.with_changes(body=[*module.body[:index], *pair, *module.body[index + 1 :]])


class _Editor(cst.CSTTransformer):
    def __init__(self, edits: Sequence[Edit | None]) -> None:
        super().__init__()
        self._upcoming: Iterator[Edit | None] = iter(edits)
        self._edits: dict[cst.CSTNode, Edit] = {}
        self._elifs: set[cst.CSTNode | None] = set()
        self._whole_lines: set[cst.CSTNode] = set()

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, (cst.If, cst.Assert)) and (edit := next(self._upcoming)) is not None:
            self._edits[node] = edit
        if isinstance(node, cst.If):
            self._elifs.add(node.orelse)
        if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1:
            self._whole_lines.add(node.body[0])
        return not isinstance(node, cst.BaseExpression)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        is_line = isinstance(original_node, cst.SimpleStatementLine) and len(original_node.body) == 1
        edit = self._edits.get(original_node.body[0] if is_line else original_node)
        if edit is None or original_node in self._whole_lines:
            return updated_node
        if not edit.plan.steps:
            check = updated_node.body[0] if is_line else updated_node
            return _with_lost_comments(
                updated_node.deep_replace(check.test, check.test.visit(_TypeTests(edit))), updated_node
            )
        if isinstance(updated_node, cst.Assert):  # one of several statements on its line
            (line,) = _statements(cst.SimpleStatementLine([updated_node]), edit)
            return line.body[0].with_changes(semicolon=updated_node.semicolon)
        first, *others = _statements(updated_node, edit)
        first = _with_ending(first, updated_node).with_changes(leading_lines=updated_node.leading_lines)
        statements = [_with_lost_comments(first, updated_node), *others]
        is_elif = original_node in self._elifs
        return cst.Else(cst.IndentedBlock(statements)) if is_elif else cst.FlattenSentinel(statements)


def _statements(old: Any, edit: Edit) -> list[Any]:
    bare = old.with_changes(leading_lines=[]).visit(_WithoutComments())
    statements: list[Any] = []
    for gate, steps in itertools.groupby(edit.plan.steps, _gate):
        style = edit.style._replace(room=edit.style.room - len(edit.style.indent) * (gate is not None))
        block = [_statement(step, bare, style) for step in steps]
        statements += block if gate is None else [cst.If(_expression(gate, style), cst.IndentedBlock(block))]
    return [statement.visit(_TypeTests(edit)) for statement in statements]


def _gate(step: Step) -> ast.expr | None:
    return step.gate if isinstance(step, GuardCall) else None


def _statement(step: Step, bare: Any, style: Style) -> Any:
    if not isinstance(step, Kept):
        return cst.parse_statement(statement_text(step, style))
    check = bare if isinstance(bare, cst.If) else bare.body[0]
    space = "whitespace_before_test" if isinstance(bare, cst.If) else "whitespace_after_assert"
    changes = {"test": _expression(step.test, style), space: cst.SimpleWhitespace(" ")}
    return bare.with_deep_changes(check, **changes)


def _expression(node: ast.expr, style: Style) -> cst.BaseExpression:
    return cst.parse_expression(expression_text(node, style))


def _with_ending(new: Any, old: Any) -> Any:
    """The comment at the end of the old statement's line stays at an end."""
    line: Any = old.body if isinstance(old, cst.If) else old
    ending = line.header if isinstance(line, cst.IndentedBlock) else line.trailing_whitespace
    return new.with_changes(trailing_whitespace=ending) if isinstance(new, cst.SimpleStatementLine) else new


def _with_lost_comments(new: Any, old: Any) -> Any:
    """Puts above `new` the comments of `old` that it has no place for."""
    lost = collections.Counter(_comments(old)) - collections.Counter(_comments(new))
    above = [cst.EmptyLine(comment=cst.Comment(text)) for text in lost.elements()]
    return new.with_changes(leading_lines=[*new.leading_lines, *above]) if above else new


def _comments(node: cst.CSTNode) -> list[str]:
    return [cst.ensure_type(found, cst.Comment).value for found in matchers.findall(node, matchers.Comment())]


class _WithoutComments(cst.CSTTransformer):
    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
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
