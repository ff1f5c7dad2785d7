"""Each pass keeps results, state and rejections on generated loops and branches, with sizes from 0 up."""

import random
import re
import warnings

import pytest
import torch

import fx_passes
from fx_passes._graph.blocks import control_of
from fx_passes._passes.verify import findings
from tests.fx_passes.passes.flow_programs import TRIALS, arguments, generated, loaded, outcome

PASSES = (fx_passes.prove_guards, fx_passes.optimize, fx_passes.reuse_storage)


class ShapeAudit(torch.fx.Interpreter):
    """Runs a graph and its blocks, and holds each tensor against what `infer_shapes` has said of it."""

    def __init__(self, module, sizes):
        super().__init__(module)
        self.sizes, self.extra_traceback, self.faults = sizes, False, []

    def run_node(self, node):
        args, _ = self.fetch_args_kwargs_from_env(node)
        if control_of(node) is not None:
            return node.target(
                *(self._audited(a) if isinstance(a, torch.fx.GraphModule) else a for a in args)
            )
        value, inferred = super().run_node(node), node.meta["inferred"]
        if isinstance(value, torch.Tensor) and inferred.shape is not None:
            known = [None if re.search("[?_]|index|k", str(size)) else size for size in inferred.shape]
            sizes = [eval(str(size), dict(self.sizes)) for size in known]
            fits = all(size in (None, actual) for size, actual in zip(sizes, value.shape, strict=False))
            if len(sizes) != value.dim() or not fits or inferred.dtype not in (None, value.dtype):
                self.faults.append((node, str(inferred), value.shape))
        return value

    def _audited(self, block):
        audit = ShapeAudit(block, self.sizes)
        audit.faults, audit.forward = self.faults, audit.run
        return audit


def check_passes(model, traced):
    """A pass gives what its input gives, and that gives eager's result or raises."""
    stripped = fx_passes.strip_guards(traced)
    results = [transform(traced) for transform in PASSES]
    for seed, sizes in enumerate(TRIALS):

        def call(module, sizes=sizes, seed=seed):
            model.calls = seed % 3
            return (found := outcome(module, sizes, seed)) and (found, model.calls)

        expected = call(traced)
        assert expected is None or expected == call(model), ("trace", sizes)
        assert expected is None or expected == call(stripped), ("strip_guards", sizes)
        for transform, result in zip(PASSES, results, strict=True):
            assert call(result) == expected, (transform.__name__, sizes)
    return results


def check_verify_and_infer(model, traced):
    """Nothing must fail on the example's path, and the shapes hold there."""
    errors = [finding.problem for finding in findings(traced) if finding.effect == "error"]
    assert [error for error in errors if not re.search(r"\n  (where|in the later)", error)] == []
    audit = ShapeAudit(fx_passes.infer_shapes(traced), {"t": 3, "n": 4, "m": 3})
    model.calls = 0
    random.seed(0)
    audit.run(*arguments())
    assert audit.faults == []


def traced_program(seed, folder):
    model = loaded(generated(random.Random(seed)), folder / f"program{seed}.py")()
    random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model, fx_passes.trace(model, arguments(), paths="all")


@pytest.mark.parametrize("seed", range(6))
def test_passes_keep_results_state_and_rejections(seed, tmp_path):
    model, traced = traced_program(seed, tmp_path)
    check_passes(model, traced)
    check_verify_and_infer(model, traced)
