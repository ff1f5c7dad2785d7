"""Python's arithmetic, in code that TorchScript compiles into the program.

TorchScript's own makes a float of each power, `round` and mixed `min`, wraps on overflow, gives NaN where
Python raises, and takes a number whose type only the data decides through 32 bits.
"""

import inspect
import math
from typing import TYPE_CHECKING, TypeAlias

import torch

from tensorlike._internal import stored_in

if TYPE_CHECKING:
    Number: TypeAlias = float
else:
    # To TorchScript this is one type, that of `item()`. Its values may be bools too.
    Number = int | float | complex


def number(value: Number) -> Number:
    """The branches of an `if` must give one type."""
    return value


def of_bool(flag: bool) -> Number:
    return torch.tensor(flag).item()


def type_name(a: Number) -> str:
    if isinstance(a, (float, complex)):
        return "float" if isinstance(a, float) else "complex"
    return "bool" if str(a) in ["True", "False"] else "int"


def index(a: Number) -> int:
    if isinstance(a, float):
        raise TypeError("a float cannot be interpreted as an integer")
    return int(a) if isinstance(a, int) else int(str(a) == "True")  # `int` would leave a bool as it is


def plain(a: Number) -> Number:
    """A bool as an int."""
    if isinstance(a, complex):
        raise TypeError("TorchScript cannot compute with a complex number that is not in a tensor")
    return number(a) if isinstance(a, float) else number(index(a))


def real(a: Number) -> float:
    return float(plain(a))


def truth(a: Number) -> bool:
    return real(a) != 0.0


def _whole(a: Number, b: Number) -> bool:
    return not isinstance(plain(a), float) and not isinstance(plain(b), float)


def _fitting(result: int, roughly: float) -> Number:
    if not abs(roughly) < 9223372036854775808.0:
        raise OverflowError("the result is no integer of 64 bits, and TorchScript has no other")
    return number(result)


def _require_divisor(b: Number) -> None:
    if not truth(b):
        raise ZeroDivisionError("division by zero")


def is_nan(a: float) -> bool:
    """In torch 2.9 a script fails on these three tests of `math`."""
    return not abs(a) >= 0.0


def is_inf(a: float) -> bool:
    return abs(a) == math.inf


def is_finite(a: float) -> bool:
    return abs(a) < math.inf


def defined(result: float, a: float, b: float) -> float:
    """Raises where `math` does."""
    if is_nan(result) and not (is_nan(a) or is_nan(b)):
        raise ValueError("math domain error")
    if is_inf(result) and is_finite(a) and is_finite(b):
        raise OverflowError("math range error")
    return result


def add(a: Number, b: Number) -> Number:
    result = real(a) + real(b)
    return _fitting(index(a) + index(b), result) if _whole(a, b) else number(result)


def sub(a: Number, b: Number) -> Number:
    result = real(a) - real(b)
    return _fitting(index(a) - index(b), result) if _whole(a, b) else number(result)


def mul(a: Number, b: Number) -> Number:
    result = real(a) * real(b)
    return _fitting(index(a) * index(b), result) if _whole(a, b) else number(result)


def truediv(a: Number, b: Number) -> Number:
    _require_divisor(b)
    return number(real(a) / real(b))


def mod(a: Number, b: Number) -> Number:
    _require_divisor(b)
    if _whole(a, b):
        return number(index(a) % index(b))
    divisor = real(b)
    rest = _fmod(real(a), divisor)
    if rest == 0.0:
        return number(math.copysign(rest, divisor))  # a constant -0.0 would be merged with 0.0
    return number(rest + divisor if (rest < 0.0) != (divisor < 0.0) else rest)


def _fmod(a: float, b: float) -> float:
    return math.fmod(a, b) if is_finite(a) else a - a


def floordiv(a: Number, b: Number) -> Number:
    _require_divisor(b)
    if _whole(a, b):
        return number(index(a) // index(b))
    dividend, divisor = real(a), real(b)
    rest = _fmod(dividend, divisor)
    quotient = (dividend - rest) / divisor  # whole, but for rounding
    if rest != 0.0 and (rest < 0.0) != (divisor < 0.0):
        quotient -= 1.0
    if quotient == 0.0:
        return number(math.copysign(quotient, dividend / divisor))
    below = quotient // 1.0 if is_finite(quotient) else quotient
    return number(below + 1.0 if quotient - below > 0.5 else below)


def power(a: Number, b: Number) -> Number:
    roughly = defined(math.pow(real(a), real(b)), real(a), real(b))
    if not _whole(a, b) or index(b) < 0:
        return number(roughly)
    result, base, exponent = 1, index(a), index(b)
    while exponent > 0:
        result *= base if exponent % 2 == 1 else 1
        base, exponent = base * base, exponent // 2
    return _fitting(result, roughly)


def _count(b: Number) -> int:
    if index(b) < 0:
        raise ValueError("negative shift count")
    return min(index(b), 63)


def lshift(a: Number, b: Number) -> Number:
    return _fitting(index(a) << _count(b), real(a) * 2.0 ** _count(b))


def rshift(a: Number, b: Number) -> Number:
    return number(index(a) >> _count(b))


def _bits(result: int, a: Number, b: Number) -> Number:
    return of_bool(result != 0) if type_name(a) == "bool" and type_name(b) == "bool" else number(result)


def and_(a: Number, b: Number) -> Number:
    return _bits(index(a) & index(b), a, b)


def or_(a: Number, b: Number) -> Number:
    return _bits(index(a) | index(b), a, b)


def xor(a: Number, b: Number) -> Number:
    return _bits(index(a) ^ index(b), a, b)


def smaller(a: Number, b: Number) -> Number:
    return b if plain(b) < plain(a) else a


def larger(a: Number, b: Number) -> Number:
    return b if plain(b) > plain(a) else a


def neg(a: Number) -> Number:
    return mul(a, -1)


def absolute(a: Number) -> Number:
    return number(abs(real(a))) if isinstance(plain(a), float) else number(abs(index(a)))


def invert(a: Number) -> Number:
    return number(-1 - index(a))


def trunc(a: Number) -> Number:
    return _fitting(int(real(a)), real(a)) if isinstance(plain(a), float) else number(index(a))


def floor(a: Number) -> Number:
    whole = int(trunc(a))
    return number(whole - 1 if float(whole) > real(a) else whole)


def ceil(a: Number) -> Number:
    whole = int(trunc(a))
    return number(whole + 1 if float(whole) < real(a) else whole)


def rounded(a: Number) -> Number:
    """A half goes to the even neighbour."""
    whole = int(trunc(a))
    rest = real(a) - float(whole)
    is_nearer = abs(rest) < 0.5 or (abs(rest) == 0.5 and whole % 2 == 0)
    return number(whole if is_nearer else whole + (1 if rest > 0.0 else -1))


def log2(a: float) -> float:
    return float(torch.full([], a, dtype=torch.float64).log2())


def product(sizes: list[int]) -> int:
    result = 1
    for size in sizes:
        result *= size
    return result


for _function in list(filter(inspect.isfunction, vars().values())):
    if _function.__module__ == __name__:
        stored_in("fx_passes._lowering.script_numbers")(_function)
