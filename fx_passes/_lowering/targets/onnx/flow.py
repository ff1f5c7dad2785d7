"""Runs a branch or a loop of a module that is lowered for ONNX. The last of its values is the token."""

from typing import Any

import torch
from torch import Tensor

from fx_passes._lowering.targets.export_flow.operating import Outcome
from fx_passes._lowering.targets.export_flow.plan import Plan, Values
from fx_passes._lowering.targets.export_flow.running import Control
from fx_passes._lowering.targets.onnx.operators import Token, after_loop, joined, required


class _OnnxControl(Control):
    has_gradients = False  # the exporter fails on a `cond` whose operands require them
    _token: Token = None

    def require(self, verdict: Tensor, message: str) -> None:
        self._token = required(self._token, verdict, message)

    def _finished(self, outcome: Outcome, taken: Values = ()) -> Values:
        *results, token = super()._finished(outcome, taken)
        return (*results, after_loop(token))

    def with_token(self, results: Values) -> Values:
        return (*results[:-1], joined(results[-1], self._token))


def onnx_branch(condition: Any, blocks: Values, operands: Values, indices: Values, plan: Values) -> Values:
    control = _OnnxControl(blocks, operands, indices, Plan(*plan))
    return control.with_token(control.branch(condition))


def onnx_loop(
    count: Any, state: Values, blocks: Values, operands: Values, indices: Values, plan: Values
) -> Values:
    control = _OnnxControl(blocks, operands, indices, Plan(*plan))
    return control.with_token(control.loop(count, state))


def handed_on(token: Token) -> Token:
    """Both sides of a branch must give a tensor, whether or not they have a guard."""
    return torch.zeros(0, dtype=torch.int64) if token is None and torch.compiler.is_exporting() else token
