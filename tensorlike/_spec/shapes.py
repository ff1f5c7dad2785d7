"""The shape grammar: text in, axes out. Nothing here is ever passed to `eval`."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_ALTERNATIVES, MAX_AXES, MAX_AXIS_LENGTH, quoted
from tensorlike._base.torch_private import compile_time

# A number, a name, or (operator, left, right). A name in braces stands for a size given from outside.
Expression: TypeAlias = "int | str | tuple[str, Expression, Expression]"

_Size = TypeVar("_Size")

ANY: Literal["any"] = "any"
NAME: Literal["name"] = "name"
SIZE: Literal["size"] = "size"
VARIADIC: Literal["variadic"] = "variadic"
_TOKEN: re.Pattern[str] = re.compile(rf"\||(?:\{{[^{{}}]*\}}|[^\s|]){{1,{MAX_AXIS_LENGTH + 1}}}")
_WORD: re.Pattern[str] = re.compile(r"|n\d+|min|max|[\d_]+|(?i:0[xob][\da-f_]+)")  # in arithmetic
_CONTEXT = 60  # characters that a message shows on each side of a bad axis
_TOO_LONG = f"an axis can have at most {MAX_AXIS_LENGTH} characters"
_EXPECTED = "expected a size, a name, '_', '...' or arithmetic without spaces, such as 'n+1'"


class Axis(NamedTuple):
    """One token of a shape. A NAME binds when first seen, whereas a SIZE must be computable."""

    text: str
    kind: Literal["any", "name", "size", "variadic"]
    value: Expression = ""
    broadcasts: bool = False

    def names(self) -> list[str]:
        return _names_in(self.value)

    def evaluate(
        self,
        size_of: Callable[[str], _Size],
        operators: Mapping[str, Callable[..., _Size | int]] | None = None,
    ) -> _Size | int:
        """The size that the axis must have. `operators` replaces Python's arithmetic for some symbols."""
        arithmetic = _OPERATORS if operators is None else {**_OPERATORS, **operators}
        return _evaluated(self.value, size_of, arithmetic)


class Shape(NamedTuple):
    """One alternative: the axes before the variadic one, that one if any, and the axes after it."""

    head: tuple[Axis, ...]
    variadic: Axis | None = None
    tail: tuple[Axis, ...] = ()

    def axes(self) -> tuple[Axis, ...]:
        middle = () if self.variadic is None else (self.variadic,)
        return self.head + middle + self.tail

    def allows_rank(self, rank: int) -> bool:
        fixed = len(self.head) + len(self.tail)
        return rank == fixed if self.variadic is None else rank >= fixed

    def positions(self) -> list[tuple[int, Axis]]:
        """Each single axis with its index, names first, so that `"n+1 n"` knows `n` in time."""
        indices = [*range(len(self.head)), *range(-len(self.tail), 0)]
        pairs = list(zip(indices, self.head + self.tail, strict=True))
        return [pair for kind in (NAME, SIZE) for pair in pairs if pair[1].kind == kind]

    def text(self, word_for: Callable[[Axis], str]) -> str:
        """For a message, such as `[batch, 4]`."""
        return "[" + ", ".join([word_for(axis) for axis in self.axes()]) + "]"


def _power(base: float, exponent: float) -> object:
    if exponent > 64 or abs(base) > 2**64:
        raise OverflowError("no tensor is that large")
    return base**exponent


_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}


def _names_in(expression: Expression) -> list[str]:
    if isinstance(expression, tuple):
        return _names_in(expression[1]) + _names_in(expression[2])
    return [expression] if isinstance(expression, str) and expression else []


def _evaluated(
    expression: Expression,
    size_of: Callable[[str], _Size],
    operators: Mapping[str, Callable[..., _Size | int]],
) -> _Size | int:
    if isinstance(expression, tuple):
        symbol, left, right = expression
        return operators[symbol](_evaluated(left, size_of, operators), _evaluated(right, size_of, operators))
    return size_of(expression) if isinstance(expression, str) else expression


def shape_text(alternatives: tuple[Shape, ...]) -> str:
    return " | ".join(" ".join(axis.text for axis in shape.axes()) for shape in alternatives).strip()


def parse_shape(text: str) -> tuple[Shape, ...]:
    """The alternatives that `text` allows, in order."""
    groups: list[list[Axis]] = [[]]
    for token in _TOKEN.finditer(text):
        if token[0] == "|":
            groups.append([])
            require_few_alternatives(len(groups))
            continue
        require_few_axes(len(groups[-1]) + 1)
        try:
            axis = _parse_axis(token[0])
            if axis.kind == VARIADIC and any(other.kind == VARIADIC for other in groups[-1]):
                raise SpecError("a shape can have only one '...' or '*name'")
        except SpecError as cause:
            raise SpecError(f"bad axis {quoted(token[0])}: {cause}{_pointing_at(token)}") from None
        groups[-1].append(axis)
    return tuple(_split(axes) for axes in groups)


def require_few_axes(count: int) -> None:
    if count > MAX_AXES:
        raise SpecError(f"a shape can have at most {MAX_AXES} axes")


def require_few_alternatives(count: int) -> None:
    if count > MAX_ALTERNATIVES:
        raise SpecError(f"a shape can have at most {MAX_ALTERNATIVES} alternatives")


def _pointing_at(token: re.Match[str]) -> str:
    """Two lines: the text around a token, and a mark under it."""
    start, width = token.start(), min(len(token[0]), _CONTEXT)
    first, last = max(start - _CONTEXT, 0), start + width + _CONTEXT
    shown = re.sub(r"\s", " ", token.string[first:last])
    before, after = "(...) " * (first > 0), " (...)" * (last < len(token.string))
    return f"\n  {before}{shown}{after}\n  {' ' * (len(before) + start - first)}{'^' * width}"


@compile_time(cache=256)
def parse_size(text: str) -> Axis:
    """One size that stands by itself: a number, a name or arithmetic."""
    first, *others = parse_shape(text)
    axes = first.axes()
    if others or len(axes) != 1 or axes[0].kind not in (NAME, SIZE) or axes[0].broadcasts:
        raise SpecError(f"expected one size, such as 4, 'actions' or 'n+1', got {quoted(text)}")
    return axes[0]


def _split(axes: list[Axis]) -> Shape:
    for index, axis in enumerate(axes):
        if axis.kind == VARIADIC:
            return Shape(tuple(axes[:index]), axis, tuple(axes[index + 1 :]))
    return Shape(tuple(axes))


def _parse_axis(token: str) -> Axis:
    if len(token) > MAX_AXIS_LENGTH:
        raise SpecError(_TOO_LONG)
    if "," in token and "(" not in token:
        raise SpecError("axes are separated by spaces, not commas")
    if token == "...":
        return Axis("...", VARIADIC)
    token = re.sub(r"^([#*]*)\w+=(?=.)", r"\1", token)  # "rows=4" only documents the axis
    body = token.lstrip("#*")
    marks = token[: len(token) - len(body)]
    if len(set(marks)) < len(marks):
        raise SpecError("'#' and '*' can each be used once")
    broadcasts = "#" in marks
    anonymous = body.startswith("_") and body.isidentifier()
    if anonymous:
        if broadcasts:
            raise SpecError("an unnamed axis has nothing to broadcast with")
        return Axis("...", VARIADIC) if "*" in marks else Axis("_", ANY)
    value, text = (body, body) if body.isidentifier() else _parse_expression(body)
    text = "#" * broadcasts + text
    if len(text) + ("*" in marks) > MAX_AXIS_LENGTH:  # in decimal, 0xff... is longer
        raise SpecError(_TOO_LONG)
    if "*" not in marks:
        return Axis(text, NAME if body.isidentifier() else SIZE, value, broadcasts)
    if not isinstance(value, str):
        raise SpecError("'*' must be followed by a name")
    return Axis("*" + text, VARIADIC, value, broadcasts)


def _parse_expression(body: str) -> tuple[Expression, str]:
    """The expression and its canonical text. Python parses it, with each name swapped for a safe one."""
    names: list[str] = []

    def swap(found: re.Match[str]) -> str:
        names.append(_parse_given(found[0]) if found[0].startswith("{") else found[0])
        return f"n{len(names) - 1}"

    def convert(node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=swapped) if re.fullmatch(r"n\d+", swapped) and int(swapped[1:]) < len(names):
                return names[int(swapped[1:])]
            case ast.BinOp(left, op, right) if type(op) in _SYMBOLS:
                return _SYMBOLS[type(op)], convert(left), convert(right)
            case ast.Call(callee, [left, right], []) if ast.unparse(callee) in ("min", "max"):
                return ast.unparse(callee), convert(left), convert(right)
        raise SpecError(_EXPECTED)

    if re.fullmatch(r"-\d+", body):
        raise SpecError("a size cannot be negative; '_' stands for any size")
    swapped = re.sub(r"(?<![\w}])(?:\{[^{}]*\}(?!\w)|(?!m(?:in|ax)\()[^\W\d]\w*)", swap, body)
    if not all(_WORD.fullmatch(word) for word in re.split(r"[-+*/%(),]", swapped)):
        raise SpecError(_EXPECTED)  # Python would warn of '1if', and take '#' for a comment
    try:
        tree = ast.parse(swapped, mode="eval").body
    except (SyntaxError, ValueError):
        raise SpecError(_EXPECTED) from None
    expression = convert(tree)
    text = re.sub(r"n(\d+)", lambda found: names[int(found[1])], ast.unparse(tree).replace(" ", ""))
    return expression, text


def _parse_given(braced: str) -> str:
    path = braced[1:-1].strip()
    is_path = all(part.isidentifier() and not keyword.iskeyword(part) for part in path.split("."))
    if not is_path and not path.isdecimal():
        raise SpecError("braces can hold only an argument's name or an attribute path, such as {self.width}")
    return f"{{{path}}}"
