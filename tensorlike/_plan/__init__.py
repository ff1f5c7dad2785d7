"""`TensorVisitorPlan`, which finds the tensors of a tree once and visits them many times.

It imports the folders up to `_guards`, and loads on first use. Stored files name what it exports.
"""

from tensorlike._plan.plan import TensorVisitorPlan

__all__ = ["TensorVisitorPlan"]
