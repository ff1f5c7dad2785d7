"""Generated code for the common case. It answers "surely fine", or None to leave it to the matcher."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import NamedTuple, TypeVar

import torch

from tensorlike._base.codegen import CodeWriter
from tensorlike._base.deferring import is_deferring
from tensorlike._base.errors import SpecError
from tensorlike._base.level import VALUES, current_level
from tensorlike._base.torch_private import is_intercepted
from tensorlike._match.gradients import gradient_fits
from tensorlike._spec.arrays import ArrayAsTensor, as_tensor, device_fits
from tensorlike._spec.rules import Rules, rules_hold
from tensorlike._spec.shapes import NAME, Axis, Expression, Shape
from tensorlike._spec.spec import ParsedSpec

_INLINE_OPERATORS = ("+", "-", "*", "/", "//", "%")
_LARGEST_CACHE = 1024
# A wrong rank fails to unpack, a nested tensor has no shape, and so on: the matcher says which.
_MISFITS = (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError)

_Key = TypeVar("_Key")
_Verdict = TypeVar("_Verdict")


class FastCheck(NamedTuple):
    """One value to check. `value` and `who` are code, so they must never hold a user's text."""

    value: str
    spec: ParsedSpec
    label: str = ""
    who: str | None = None  # code for who binds names, in place of `label`


def never(*_: object) -> None:
    """The fast path of what has none."""


def remembered(
    cache: dict[object, Callable[..., _Verdict | None]],
    key: _Key,
    make: Callable[[_Key], Callable[..., _Verdict | None]],
) -> Callable[..., _Verdict | None]:
    """Fills a plain dict, which the hottest guards read in half the time that `lru_cache` takes."""
    try:
        hash(key)
        fast = make(key)
    except (TypeError, SpecError):  # a list, traced sizes, or a mistake that the matcher will report
        return never
    if len(cache) >= _LARGEST_CACHE:
        cache.clear()
    cache[key] = fast
    return fast


def generate(
    parameters: Sequence[str],
    entries: Sequence[FastCheck],
    *,
    scoped: bool = False,
    binds: bool = False,
    givens: Mapping[str, str] | None = None,
    assumed: bool = False,
) -> FunctionType:
    """A function of `parameters` that checks the `entries` in order.

    If `scoped`, it starts from the names in a parameter called `scope`. It returns the resulting scope if
    `binds`, else True. `givens` maps names to code for their sizes. Callers must keep it away from dynamo
    and from tracers that record real tensors.
    """
    writer = _Writer(scoped, binds, assumed)
    for name, code in (givens or {}).items():
        writer.give(name, code)
    for entry in entries:
        writer.check(entry)
    writer.lines[:0] = writer.prologue()
    result = "scope" if binds else "True"
    return writer.function("fast", parameters, result, "<tensorlike fast path>", _MISFITS)


def _values_fit(value: torch.Tensor | ArrayAsTensor, rules: Rules, assumed: bool) -> bool:
    if not assumed and current_level() < VALUES:
        return True
    tensor = as_tensor(value.array) if isinstance(value, ArrayAsTensor) else value
    special = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    special = special or is_intercepted() or is_deferring()
    return not special and rules.fits_rank(tensor.ndim) and rules_hold(tensor, rules)


def _by_size(rules: Rules) -> Callable[[int], Rules]:
    """The rules for each size that the names in their `index` may come to."""
    return functools.lru_cache(64, typed=True)(
        lambda size: rules._replace(index=max(0, operator.index(size)))
    )


class _Writer(CodeWriter):
    """Keeps each name's size in a local variable, which is None while the name is unbound."""

    def __init__(self, scoped: bool, binds: bool, assumed: bool) -> None:
        classes = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter, "ArrayAsTensor": ArrayAsTensor}
        super().__init__(
            **classes, device_fits=device_fits, values_fit=_values_fit, gradient_fits=gradient_fits
        )
        self._scoped = scoped
        self._binds = binds
        self._assumed = assumed
        self._variables: dict[str, str] = {}
        self._bound: set[str] = set()  # surely bound at this point of the code
        self._loaded: set[str] = set()  # read while perhaps unbound, so they need a first value

    def prologue(self) -> list[str]:
        lines = ["given = scope" if self._scoped else "scope = {}"] if self._binds else []
        for name in sorted(self._loaded):
            variable = self._variables[name]
            if self._scoped:
                lines += [f"b = scope.get({self.constant(name)})", f"{variable} = b and b[0]"]
            else:
                lines.append(f"{variable} = None")
        return lines

    def give(self, name: str, code: str) -> None:
        variable = self._variable(name)
        self.line(f"{variable} = {code}")
        if self._binds:
            self.reject(f"type({variable}) is not int")
            self.line(self._store(name, f"{variable}, None, None, None"))
        self._bound.add(name)

    def check(self, entry: FastCheck) -> None:
        value = entry.value
        if not value.isidentifier():
            self.line(f"v = {value}")
            value = "v"
        if entry.spec.optional:
            with self._branch(f"if {value} is not None:"):
                self._check_tensor(value, entry)
        else:
            self._check_tensor(value, entry)

    def _check_tensor(self, value: str, entry: FastCheck) -> None:
        spec = entry.spec
        foreign = f"type({value}) is not Tensor and type({value}) is not Parameter"
        if spec.library == "torch":
            self.reject(foreign)
        else:
            disguise = f"{value} = ArrayAsTensor({value}, {self.constant(spec.library)})"
            self.line(f"if {foreign}: {disguise}" if spec.library is None else disguise)
        dtype = f"{value}.dtype"
        if spec.dtypes:
            self.line(f"t = {dtype}")
            dtype, allowed = "t", spec.torch_dtypes()
            if len(allowed) == 1:
                self.reject(f"t is not {self.constant(*allowed)}")
            else:
                self.reject(f"t not in {self.constant(allowed)}")
        if spec.device == "cpu":
            self.reject(f"not {value}.is_cpu")
        elif spec.device is not None:
            self.reject(f"not device_fits(str({value}.device), {self.constant(spec.device)})")
        if spec.says_shape():
            self.line(f"s = {value}.shape")
            self._check_shapes(spec.shapes, f"{entry.who or self.constant(entry.label)}, {dtype}, s")
        if spec.requires_grad is not None:
            self.reject(f"not gradient_fits({value}, {spec.requires_grad})")
        if spec.rules is not None:
            rules = self.constant(spec.rules)
            if (index := spec.index_axis()) is not None:
                rules = f"{self.constant(_by_size(spec.rules))}({self._expression(index.value)})"
            self.reject(f"not values_fit({value}, {rules}, {self._assumed})")

    def _check_shapes(self, shapes: tuple[Shape, ...], source: str) -> None:
        if len(shapes) == 1:
            self._check_shape(shapes[0], source)
            return
        for index, shape in enumerate(shapes):
            relation, fixed = "==" if shape.variadic is None else ">=", len(shape.head) + len(shape.tail)
            with self._branch(f"{'elif' if index else 'if'} len(s) {relation} {fixed}:"):
                self._check_shape(shape, source)
        self.line("else: return None")

    def _check_shape(self, shape: Shape, source: str) -> None:
        sizes = {index: f"d{index}".replace("-", "_") for index in range(-len(shape.tail), len(shape.head))}
        head, tail = ([sizes[index] for index in sizes if (index >= 0) == side] for side in (True, False))
        self.line(f"[{', '.join([*head, *(['*rest'] if shape.variadic else []), *tail])}] = s")
        for index, axis in shape.positions():
            if axis.broadcasts:
                with self._branch(f"if {sizes[index]} != 1:"):
                    self._check_axis(axis, sizes[index], source)
            else:
                self._check_axis(axis, sizes[index], source)
        variadic = shape.variadic
        if variadic is not None and variadic.value:
            if variadic.broadcasts or variadic.text.startswith("*{"):
                self._give_up()
            if self._scoped:
                self.reject(f"{self.constant(f'*#{variadic.value}')} in scope")
            self._check_name(variadic.text, "tuple(rest)", source)

    def _check_axis(self, axis: Axis, size: str, source: str) -> None:
        if axis.kind == NAME:
            self._check_name(str(axis.value), size, source)
        else:
            self.reject(f"{size} != {self._expression(axis.value)}")

    def _check_name(self, name: str, size: str, source: str) -> None:
        fresh = not self._scoped and name not in self._variables
        variable = self._variable(name)
        bind = f"{variable} = {size}"
        if self._binds:
            bind += "; " + self._store(name, f"{variable}, {source}")
        if name in self._bound:
            self.reject(f"{variable} != {size}")
        elif fresh:
            self.line(bind)
        else:
            self._loaded.add(name)
            self.line(f"if {variable} is None: {bind}")
            self.line(f"elif {variable} != {size}: return None")
        self._bound.add(name)

    def _store(self, name: str, binding: str) -> str:
        """Code that adds a name. Most checks add none, so the given scope is copied only here."""
        copy = "scope = scope.copy() if scope is given else scope; " if self._scoped else ""
        return f"{copy}scope[{self.constant(name)}] = ({binding})"

    def _expression(self, expression: Expression) -> str:
        """An unbound name is None here, which fails arithmetic and equals no size."""
        if isinstance(expression, int):
            return self.constant(expression)
        if isinstance(expression, str):
            if expression not in self._bound:
                self._loaded.add(expression)
            return self._variable(expression)
        symbol, left, right = expression
        if symbol not in _INLINE_OPERATORS:
            self._give_up()
            return "None"
        return f"({self._expression(left)} {symbol} {self._expression(right)})"

    def _give_up(self) -> None:
        """Leaves every value to the matcher, before any is looked at."""
        self.lines.insert(0, "return None")

    @contextmanager
    def _branch(self, header: str) -> Iterator[None]:
        bound = set(self._bound)
        with self.block(header):
            yield
        self._bound = bound

    def _variable(self, name: str) -> str:
        return self._variables.setdefault(name, f"n{len(self._variables)}")
