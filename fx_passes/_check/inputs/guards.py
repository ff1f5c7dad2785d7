"""Reads the guards that a function's body puts on its arguments, as if they were annotations."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fx_passes._check.inputs.choices import Choices
from tensorlike import Dims, Spec
from tensorlike._internal import ParsedSpec, signature_of

_SPEC_OPTIONS: frozenset[str] = frozenset({*signature_of(Spec).parameters, "rank"})
_OF_SEVERAL = ("assert_same_shape", "assert_broadcastable")


class ArgumentGuard(NamedTuple):
    """A call of a guard on an argument, or on a field or an item of one."""

    path: str  # such as `state` or `batch['reward']`
    guard: Callable[..., object]
    call: ast.Call


class BodyGuards:
    """The guards that see an argument as the caller passed it."""

    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef, globals_: dict[str, Any]) -> None:
        self._globals = globals_
        self._nodes: list[ast.AST] = list(ast.walk(node))
        calls = sorted((each for each in self._nodes if isinstance(each, ast.Call)), key=_place)
        self._dims: list[ast.Call] = [call for call in calls if self._resolved(call.func) is Dims]
        guards = {call: guard for call in calls if (guard := self._guard_of(call)) is not None}
        self._guards: dict[ast.Call, Callable[..., object]] = guards
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} - {"self", "cls"}
        self.found: list[ArgumentGuard] = [
            ArgumentGuard(ast.unparse(subject), guard, call)
            for call, guard in guards.items()
            for written in call.args[: None if _takes_several(guard) else 1]
            if (name := _root(subject := self._unguarded(written))) in parameters
            and not self._is_rebound(name, call)
        ]

    def stands_at(self, line: int) -> bool:
        """Whether the guards on this line are about the arguments alone, and so state a precondition."""
        calls = [call for call in self._guards if call.lineno <= line <= (call.end_lineno or line)]
        counts = [(call, sum(each.call is call for each in self.found)) for call in calls]
        several = [call for call in calls if _takes_several(self._guards[call])]
        return bool(calls) and all(
            count == (len(call.args) if call in several else 1) for call, count in counts
        )

    def _resolved(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            holder = self._resolved(node.value)
            return getattr(holder, node.attr, None) if inspect.ismodule(holder) or holder is Dims else None
        return self._globals.get(node.id) if isinstance(node, ast.Name) else None

    def _guard_of(self, call: ast.Call) -> Callable[..., object] | None:
        found = self._resolved(callee := call.func)
        if inspect.isfunction(found) and found.__module__.startswith("tensorlike"):
            return found if found.__name__.startswith("assert_") else None
        is_check = found is None and isinstance(callee, ast.Attribute) and callee.attr == "check"
        return Dims.check if is_check and (self._dims or "dims" in ast.unparse(callee).lower()) else None

    def _unguarded(self, node: ast.expr) -> ast.expr:
        """A guard returns its argument."""
        return (
            self._unguarded(node.args[0])
            if isinstance(node, ast.Call) and node in self._guards and node.args
            else node
        )

    def _is_rebound(self, name: str | None, call: ast.Call) -> bool:
        kept = [
            target
            for each in self._nodes
            if isinstance(each, ast.Assign) and ast.unparse(self._unguarded(each.value)) == name
            for target in each.targets
        ]
        statements = [
            each for each in self._nodes if isinstance(each, (ast.Assign, ast.AugAssign, ast.AnnAssign))
        ]
        return any(
            isinstance(part, ast.Name)
            and part.id == name
            and isinstance(part.ctx, ast.Store)
            and part not in kept
            for statement in statements
            if (statement.end_lineno or 0) < call.lineno
            for part in ast.walk(statement)
        )

    def refined(
        self, spec: ParsedSpec | None, path: str, choices: Choices, scope: Mapping[str, object]
    ) -> ParsedSpec | None:
        """An annotation's Spec with what the guards add to it. `scope` holds the arguments so far."""
        own = [each for each in self.found if each.path == path]
        if not own:
            return spec
        for word in (word for call in self._dims for word in call.keywords):
            if word.arg is not None and type(size := self._value(word.value, scope)) is int:
                choices.size(word.arg, "example", size)
        stated = [] if spec is None else [spec.options()]
        stated += [self._options(each, scope) for each in own]
        shapes = [*dict.fromkeys(each["shape"] for each in stated if each.get("shape", "...") != "...")]
        shapes.sort(key=lambda shape: "_" in shape.split() and not shape.strip("_ |"))  # ranks say least
        shapes = shapes or self._shapes_of_peers(own, choices, scope) or ["..."]
        merged = {"shape": shapes[choices.pick(f"guard on {path}", shapes, "guess")]}
        for options in stated:
            with contextlib.suppress(ValueError):  # guards in different branches may contradict each other
                merged = ParsedSpec.from_options({**options, **merged}).options()
        return ParsedSpec.from_options(merged)

    def _shapes_of_peers(
        self, own: list[ArgumentGuard], choices: Choices, scope: Mapping[str, object]
    ) -> list[str]:
        calls = [each.call for each in own if _takes_several(each.guard)]
        peers = [each.path for each in self.found if each.call in calls]
        built = [" ".join(map(str, choices.shapes[peer])) for peer in peers if peer in choices.shapes]
        stated = [self._options(each, scope).get("shape", "...") for each in self.found if each.path in peers]
        return [*built, *(shape for shape in stated if shape != "...")][:1]

    def _options(self, found: ArgumentGuard, scope: Mapping[str, object]) -> dict[str, Any]:
        """The options of the Spec that a guard stands for; none if they cannot be worked out yet."""
        name = found.guard.__name__.removeprefix("assert_")
        parameters = [*signature_of(found.guard).parameters][1 + (name == "check") :]
        written = dict(zip(parameters, found.call.args[1:], strict=False))
        written |= {word.arg or "": word.value for word in found.call.keywords}
        options = {"index" if key == "size" else key: node for key, node in written.items()}
        given = {
            key: self._value(node, scope) for key, node in options.items() if key in {*_SPEC_OPTIONS, "spec"}
        }
        stated = given.pop("spec", None)
        given = (stated.options if isinstance(stated, Spec) else {"shape": stated}) | given
        if name in _SPEC_OPTIONS and name not in options:
            given[name] = True
        if name == "index" and given["index"] is None:
            given["index"] = 2
        try:
            return ParsedSpec.from_options(
                {key: each for key, each in given.items() if each is not None}
            ).options()
        except ValueError:
            return {}

    def _value(self, node: ast.expr, scope: Mapping[str, object]) -> object:
        """What an expression of the user's gives. Inside a tuple shape, an unknown local is a named size."""
        if isinstance(node, ast.Tuple):
            items = [(item, self._value(item, scope)) for item in node.elts]
            return tuple(_size_name(item) if value is None else value for item, value in items)
        try:
            value = eval(_compiled(node), self._globals, dict(scope))
        except Exception:  # noqa: BLE001  # it names a local, or an argument that comes later
            return None
        return value.tolist() if isinstance(value, Tensor) else value


def _takes_several(guard: object) -> bool:
    return getattr(guard, "__name__", "") in _OF_SEVERAL


@functools.cache
def _compiled(node: ast.expr) -> Any:
    return compile(ast.Expression(node), "<tensorlike check>", "eval")


def _size_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return None


def _place(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _root(node: ast.expr) -> str | None:
    """The name at the start of `a`, `a.b` or `a['b']`."""
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner, slice=ast.Constant(value=str())):
            return _root(inner)
    return node.id if isinstance(node, ast.Name) else None
