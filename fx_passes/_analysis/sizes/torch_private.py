"""The private torch APIs of the analysis. They stand apart from the package's others since they load sympy.

Fake tensors, symbols with an example value and integer functions of sizes have no public constructors.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fx_passes._analysis.sizes.algebra import Boolean, Eq, Expr, Integer, Symbol

_functions: Any = functions  # whose classes derive from sympy's, which the checkers cannot see
FloorDiv: type[Expr] = _functions.FloorDiv
Mod: type[Expr] = _functions.PythonMod
Max: type[Expr] = _functions.Max
Min: type[Expr] = _functions.Min

_Result = TypeVar("_Result")
_LOGGERS: tuple[str, ...] = (fake_tensor.__name__, "torch.fx.experimental.recording", ShapeEnv.__module__)


def bounds_of(size: Expr, limits: Mapping[Symbol, tuple[float, float]]) -> tuple[float, float]:
    """The least and the greatest value of `size`, given those of each of its symbols."""
    ranges: Any = {
        symbol: ValueRanges(int(low), int_oo if high == math.inf else int(high))
        for symbol, (low, high) in limits.items()
    }
    found = bound_sympy(size, ranges)
    return (
        int(found.lower) if isinstance(found.lower, Integer) else -math.inf,
        int(found.upper) if isinstance(found.upper, Integer) else math.inf,
    )


@functools.lru_cache(maxsize=1024)
def result_types(name: str) -> set[tuple[str, ...]]:
    """What each overload of ATen's operator `name` returns, but for TorchScript's on plain values."""
    return {
        tuple(str(result.type) for result in schema.returns)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if "Tensor" in str(schema)
    }


class FakeContext:
    """One run on fake tensors. It takes each symbol to be at least 2, and notes what else it relied on."""

    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self._harmless: set[Boolean] = set()

    def size(self, name: str, example: int) -> int | torch.SymInt:
        from torch._dynamo.source import ConstantSource  # takes a second, so not before it is needed

        symbol = self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example)

    def some_float(self) -> torch.SymFloat:
        return self._env.create_unbacked_symfloat()

    def branches(self) -> list[Boolean]:
        return [guard.expr for guard in self._env.guards if guard.expr not in self._harmless]

    def convolve(self, run: Callable[[], _Result]) -> _Result:
        """Runs a convolution, and ignores the branches by which torch 2.9 only picks its back end."""
        before = len(self.branches())
        result = run()
        mixed = (branch for branch in self.branches()[before:] if len(branch.free_symbols) > 1)
        self._harmless.update(branch for branch in mixed if not isinstance(branch, Eq))
        return result

    @staticmethod
    def expression(size: int | torch.SymInt) -> Expr:
        found: Expr = size.node.expr if isinstance(size, torch.SymInt) else Integer(size)
        return found

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        mode = fake_tensor.FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        with _unlogged(), torch._C._DisableAutocast(), torch.no_grad(), mode, enable_python_dispatcher():
            yield


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Silences the traceback that torch logs when an operator rejects shapes, here an ordinary answer."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(drop)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(drop)
