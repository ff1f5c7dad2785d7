"""Turns a check's message into a template and values, so that it is still formatted only on failure."""

import ast
import re
import string
from typing import NamedTuple, TypeAlias

from fx_passes._fix.certainties import Certainties
from fx_passes._fix.conditions import LeftAloneError, traceable
from fx_passes._fix.kinds import NUMBERS, ExprKind, FlowFacts
from fx_passes._fix.syntax import items_of, rank_owner, shape_owner


class FormatField(NamedTuple):
    value: ast.expr
    suffix: str = ""  # what follows the value inside the braces, such as `!r:>8`


MessagePart: TypeAlias = str | FormatField


def pieces_of(message: ast.expr, facts: FlowFacts) -> list[MessagePart]:
    """The text and the values of an f-string, a concatenation, `%` or `format`."""
    whole: list[MessagePart] = [FormatField(message)]
    match message:
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(parts):
            return [piece for part in parts for piece in pieces_of(part, facts)]
        case ast.FormattedValue(value, conversion, spec):
            parts_of_spec = pieces_of(spec, facts) if spec else []
            if (written := fixed_text(parts_of_spec)) is not None:
                return [FormatField(value, _suffix(chr(conversion) if conversion > 0 else None, written))]
        case ast.BinOp(left, ast.Add(), right):
            joined = pieces_of(left, facts) + pieces_of(right, facts)
            if any(isinstance(piece, str) for piece in joined):
                return joined
        case ast.BinOp(ast.Constant(str(text)), ast.Mod(), given):
            if isinstance(given, ast.Tuple) or facts.kind(given) in NUMBERS:
                return _percent_pieces(text, items_of(given)) or whole
        case ast.Call(ast.Attribute(ast.Constant(str(text)), "format"), arguments, keywords):
            named = {word.arg or "": word.value for word in keywords}
            return _format_pieces(text, arguments, named) or whole
        case ast.Call(callee, [value], []) if facts.names.resolve(callee) == "builtins.str":
            return [FormatField(value)]
    return whole


def _suffix(conversion: str | None, spec: str | None) -> str:
    return (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")


def _percent_pieces(text: str, values: list[ast.expr]) -> list[MessagePart] | None:
    suffixes = {"%s": "", "%d": "", "%i": "", "%r": "!r"}
    parts = re.split(r"(%.?)", text)
    marks = [mark for mark in parts[1::2] if mark != "%%"]
    if len(marks) != len(values) or not set(marks) <= suffixes.keys():
        return None
    fields = (FormatField(value, suffixes[mark]) for value, mark in zip(values, marks, strict=True))
    return [next(fields) if part in suffixes else part.replace("%%", "%") for part in parts]


def _format_pieces(text: str, values: list[ast.expr], named: dict[str, ast.expr]) -> list[MessagePart] | None:
    given = {**{str(index): value for index, value in enumerate(values)}, **named}
    pieces: list[MessagePart] = []
    try:
        for words, name, spec, conversion in string.Formatter().parse(text):
            pieces.append(words)
            if name is not None:
                if "{" in (spec or ""):
                    return None
                position = str(sum(isinstance(piece, FormatField) for piece in pieces))
                pieces.append(FormatField(given[name or position], _suffix(conversion, spec)))
    except (KeyError, ValueError):
        return None
    return pieces


def fixed_text(pieces: list[MessagePart]) -> str | None:
    """The message, if it shows no values."""
    words = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(words) if len(words) == len(pieces) else None


def template_arguments(pieces: list[MessagePart], certain: Certainties, facts: FlowFacts) -> list[ast.expr]:
    """The arguments of `check` that follow its condition, for a message that shows values."""
    fields = [_deferred(piece, certain, facts) for piece in pieces if isinstance(piece, FormatField)]
    values = {ast.unparse(field.value): field.value for field in fields}
    is_numbered = len(values) < len(fields) or any(field.suffix.startswith((".", "[")) for field in fields)
    template = ""
    for piece in pieces:
        if isinstance(piece, str):
            template += piece.replace("{", "{{").replace("}", "}}")
        else:
            value, suffix = fields.pop(0)
            template += f"{{{list(values).index(ast.unparse(value)) if is_numbered else ''}{suffix}}}"
    return [ast.Constant(template), *values.values()]


def _deferred(field: FormatField, certain: Certainties, facts: FlowFacts) -> FormatField:
    """The field, with whatever might raise or stop the tracer moved from its value into its suffix."""
    value, suffix = field
    match value:
        case ast.Call(callee, [items], []) if not suffix:
            if (name := facts.names.resolve(callee)) in ("builtins.tuple", "builtins.list"):
                value, suffix = items, ":" + name.removeprefix("builtins.")
    found = _split(value, certain, facts)
    if found is None:
        text = ast.unparse(field.value)
        raise LeftAloneError(f"its message would compute `{text}` even when the check passes")
    return FormatField(found[0], found[1] + suffix)


def _split(value: ast.expr, certain: Certainties, facts: FlowFacts) -> tuple[ast.expr, str] | None:
    """What is safe to compute up front, and the look-ups that the template makes on it upon failure."""
    if certain.include(value):
        return traceable(value, facts), ""
    match value:
        case ast.Attribute(owner, name) if not name.startswith("__") or name.endswith("__"):
            lookup = f".{name}"
        case ast.Subscript(owner, ast.Constant(int(index))):
            lookup = f"[{index}]"
        case ast.Call(callee, [owner], []) if facts.names.resolve(callee) == "builtins.type":
            lookup = ".__class__"
        case ast.Call(ast.Attribute(owner)) if shape_owner(value) or rank_owner(value):
            if facts.kind(value) not in (ExprKind.SHAPE, ExprKind.SIZE):
                return None
            lookup = ".shape" if shape_owner(value) else ".ndim"
        case _:
            return None
    if ast.unparse(owner) == "self" or facts.names.resolve(owner) == "torch":  # a graph cannot hold it
        return None
    found = _split(owner, certain, facts)
    return found and (found[0], found[1] + lookup)
