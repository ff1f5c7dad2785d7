"""The names under which the tracer imports its diagnostics."""

from fx_passes._sandbox.diagnostics import AS_LEAF, DRAW_WITH_TORCH, PASS_IT_IN, refusal
from fx_passes._sandbox.diagnostics import obstacle as Finding

__all__ = ["AS_LEAF", "DRAW_WITH_TORCH", "PASS_IT_IN", "Finding", "refusal"]
