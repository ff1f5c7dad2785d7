"""Writes a guard as source text, in the quotes and within the width of the code that it replaces."""

import ast
import copy
import re
from typing import NamedTuple

from fx_passes._fix.named_guards import GuardCall


class Style(NamedTuple):
    library: str  # the name under which the file knows tensorlike
    quote: str
    indent: str
    room: int  # the columns left at the statement's own indentation


def statement_text(call: GuardCall, style: Style) -> str:
    """The call on one line; else its arguments on one line; else one argument a line."""
    opening = f"{call.target + ' = ' if call.target else ''}{style.library}.{call.guard}("
    arguments = [("", each) for each in call.arguments] + [(f"{k}=", v) for k, v in call.keywords.items()]
    joined = ", ".join(name + expression_text(value, style) for name, value in arguments)
    inner = style._replace(room=style.room - len(style.indent))
    if len(opening + joined) < style.room:
        return f"{opening}{joined})"
    if len(joined) <= inner.room:
        return f"{opening}\n{style.indent}{joined}\n)"
    lines = [line for name, value in arguments for line in _argument_lines(name, value, inner)]
    return "\n".join([opening, *(style.indent + line for line in lines), ")"])


def _argument_lines(name: str, value: ast.expr, style: Style) -> list[str]:
    if not (isinstance(value, ast.Constant) and isinstance(value.value, str)):
        text = expression_text(value, style)
        return f"{name}{text if len(text) < style.room else _stacked(value, style)},".split("\n")
    parts = [""]
    for word in re.split(r"(?<=\s)(?=\S)", value.value):
        if parts[-1] and len(name + _literal(parts[-1] + word, style.quote)) >= style.room:
            parts.append("")
        parts[-1] += word
    return (name + "\n".join(_literal(part, style.quote) for part in parts) + ",").split("\n")


def _stacked(node: ast.expr, style: Style) -> str:
    """Alternatives, one a line."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr)):
        return expression_text(node, style)
    left = _stacked(node.left, style)
    is_chain = isinstance(node.left, ast.BinOp) and isinstance(node.left.op, ast.BitOr)
    return f"{left if is_chain else f'({left})'}\n| ({expression_text(node.right, style)})"


def expression_text(node: ast.expr, style: Style) -> str:
    class Quoted(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            return ast.Name(_literal(node.value, style.quote)) if isinstance(node.value, str) else node

        def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
            return node

    return ast.unparse(Quoted().visit(copy.deepcopy(node)))


def _literal(text: str, quote: str) -> str:
    if quote in text:
        return repr(text)
    return quote + "".join(repr(character)[1:-1] for character in text) + quote
