"""Runs a branch or a loop of a module that is lowered for ONNX. The last of its values is the token."""

from typing import Any

import torch
from torch import Tensor

from fx_passes._lowering.targets.export_flow.running import Control, Plan
from fx_passes._lowering.targets.onnx.operators import Token, joined, required

_Values = tuple[Any, ...]


class _OnnxControl(Control):
    _token: Token = None

    def require(self, verdict: Tensor, message: str) -> None:
        self._token = required(self._token, verdict, message)

    def differentiable(self, state: object, operands: object) -> object:
        return state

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
