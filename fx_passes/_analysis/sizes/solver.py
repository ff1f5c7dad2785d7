"""What is known about symbolic sizes. It may fail to decide a condition, but never decides one wrongly."""

import copy
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from fx_passes._analysis.sizes.algebra import And, Basic, Expr, Integer, Not, Or, Rel, Symbol, expand
from fx_passes._analysis.sizes.expressions import Condition, Size, Term, fold, plain, symbols_in
from fx_passes._analysis.sizes.torch_private import Mod, bounds_of

_Range = tuple[float, float]


class _Claim(NamedTuple):
    """A comparison in normal form: `core` lies within `low` and `high`, or else outside them."""

    core: Expr
    low: float
    high: float
    inside: bool


@functools.lru_cache(maxsize=4096)
def _claim(relation: Rel) -> _Claim:
    """One form for a comparison however it is written: `2*n > 5` and `3 <= n` both say 3 <= n."""
    sign = relation.rel_op
    difference = relation.rhs - relation.lhs if "<" in sign else relation.lhs - relation.rhs
    constant, rest = expand(difference).as_coeff_Add()
    common, core = rest.primitive()
    factor = int(common)
    if core.could_extract_minus_sign():
        factor, core = -factor, -core
    wanted = (sign in ("<", ">")) - int(constant)  # factor * core is, or reaches, this
    least, greatest = -(-wanted // factor), wanted // factor
    if sign in ("==", "!="):
        return _Claim(core, least, greatest, sign == "==")
    return _Claim(core, least, math.inf, True) if factor > 0 else _Claim(core, -math.inf, greatest, True)


def _is_below_divisor(remainder: Expr) -> Condition:
    """The condition for `2 % n` to be 2. torch asks for such remainders to reshape without a copy."""
    dividend, divisor = remainder.args
    return isinstance(dividend, Integer) and int(dividend) >= 0 and divisor > dividend


def _age(name: Symbol) -> int:
    return int(name.name[1:])


class SizeSolver:
    """Learns conditions on sizes and decides others. Of two symbols that are equal, the older one stays."""

    def __init__(self, conditions: Iterable[Condition] = (), least: int = 0) -> None:
        self._least = least
        self._values: dict[Symbol, Size] = {}
        self._ranges: dict[Expr, _Range] = {}
        self._gaps: set[_Claim] = set()
        self._truths: set[Condition] = set()
        self.learnt: list[Condition] = []
        for condition in conditions:
            self.learn(condition)

    def forked(self) -> "SizeSolver":
        """A solver that knows as much, and learns apart from this one."""
        other = SizeSolver()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def simplified(self, expression: Term) -> Term:
        if not self._values or self._values.keys().isdisjoint(symbols_in(expression)):
            return plain(expression)
        try:
            result: Term = fold(expression, self._value)
        except ZeroDivisionError:  # the operation that divided has raised, so any answer will do
            return expression
        return result

    def simplified_shape(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        return tuple(self.simplified(size) for size in sizes)

    def _value(self, name: Symbol) -> Size:
        if name in self._values:
            self._values[name] = self.simplified(self._values[name])
        return self._values.get(name, name)

    def decide(self, condition: Condition) -> bool | None:
        condition = self.simplified(condition)
        if not isinstance(condition, Basic):
            return bool(condition)
        if condition in self._truths:
            return True
        if isinstance(condition, (And, Or)):
            answers, decisive = [self.decide(part) for part in condition.args], isinstance(condition, Or)
            return decisive if decisive in answers else None if None in answers else not decisive
        if not isinstance(condition, Rel):
            answer = self.decide(condition.args[0]) if isinstance(condition, Not) else None
            return None if answer is None else not answer
        small = {part: part.args[0] for part in condition.atoms(Mod) if self.decide(_is_below_divisor(part))}
        if small:
            return self.decide(condition.xreplace(small))
        claim = _claim(condition)
        low, high = self._range(claim.core)
        if claim.low <= low and high <= claim.high:
            return claim.inside
        if max(low, claim.low) > min(high, claim.high) or claim._replace(inside=False) in self._gaps:
            return not claim.inside
        return None

    def _range(self, core: Expr) -> _Range:
        anything = (self._least, math.inf)
        if isinstance(core, Symbol):
            return self._ranges.get(core, anything)
        low, high = bounds_of(core, {name: self._ranges.get(name, anything) for name in symbols_in(core)})
        known = self._ranges.get(core, (low, high))
        return max(low, known[0]), min(high, known[1])

    def learn(self, condition: Condition) -> None:
        """Takes `condition` to hold from now on, unless it cannot."""
        if self.decide(condition) is not None:
            return
        condition = self.simplified(condition)
        self.learnt.append(condition)
        if isinstance(condition, And):
            for part in condition.args:
                self.learn(part)
        elif isinstance(condition, Or):
            open_parts = [part for part in condition.args if self.decide(part) is None]
            if len(open_parts) == 1:
                self.learn(open_parts[0])
            self._truths.add(condition)
        elif isinstance(condition, Rel):
            self._narrow(_claim(condition))
        else:
            self._truths.add(condition)

    def _narrow(self, claim: _Claim) -> None:
        core = claim.core
        low, high = self._range(core)
        if claim.inside:
            low, high = max(low, claim.low), min(high, claim.high)
        else:
            self._gaps.add(claim)
        while _Claim(core, low, low, False) in self._gaps and low < high:
            low += 1
        while _Claim(core, high, high, False) in self._gaps and low < high:
            high -= 1
        self._ranges[core] = (low, high)
        newest = max(symbols_in(core), key=_age)
        factor = core.coeff(newest)
        rest = core - factor * newest
        if low == high and plain(factor) in (1, -1) and newest not in symbols_in(rest):
            least, greatest = self._range(newest)
            value = self._values[newest] = plain((int(low) - rest) * factor)
            if least > self._least:
                self.learn(value >= int(least))
            if greatest < math.inf:
                self.learn(value <= int(greatest))
