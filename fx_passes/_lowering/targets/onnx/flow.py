"""Runs a branch or a loop of a module that is lowered for ONNX. The last of its values is the token."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_passes._lowering.targets.export_flow.running import Control, Plan
from fx_passes._lowering.targets.onnx.operators import Token, joined, required

_Values = tuple[Any, ...]
_is_in_operator: ContextVar[bool] = ContextVar[bool]("inside cond or while_loop", default=False)


class _OnnxControl(Control):
    has_gradients = False  # the exporter fails on a `cond` whose operands require them
    _token: Token = None

    def require(self, verdict: Tensor, message: str) -> None:
        self._token = required(self._token, verdict, message)

    def _problem(self, attempt: Callable[[], object], state: _Values = ()) -> str | None:
        if len(self._blocks) == 2 and _is_in_operator.get():
            raise TypeError("torch's ONNX exporter cannot have a branch inside another, or inside a loop")
        return super()._problem(attempt, state)

    def _on_copies(self, block: GraphModule, operands: _Values, written: _Values, *own: object) -> _Values:
        outer = _is_in_operator.set(True)
        try:
            return super()._on_copies(block, operands, written, *own)
        finally:
            _is_in_operator.reset(outer)

    def with_token(self, results: _Values) -> _Values:
        return (*results[:-1], joined(results[-1], self._token))


def onnx_branch(
    condition: Any, blocks: _Values, operands: _Values, indices: _Values, plan: _Values
) -> _Values:
    control = _OnnxControl(blocks, operands, indices, Plan(*plan))
    return control.with_token(control.branch(condition))


def onnx_loop(
    count: Any, state: _Values, blocks: _Values, operands: _Values, indices: _Values, plan: _Values
) -> _Values:
    control = _OnnxControl(blocks, operands, indices, Plan(*plan))
    return control.with_token(control.loop(count, state))


def handed_on(token: Token) -> Token:
    """Both sides of a branch must give a tensor, whether or not they have a guard."""
    return torch.zeros(0, dtype=torch.int64) if token is None and torch.compiler.is_exporting() else token
