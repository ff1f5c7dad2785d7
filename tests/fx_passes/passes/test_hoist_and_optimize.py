import copy
import pickle
import warnings
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

import fx_passes
import tensorlike as tl
from tensorlike import Spec
from tests.fx_passes.passes.support import F32, guarded, line_of, model, rejects, stock, unsqueeze_unseen


def block(self, image):
    dims = tl.Dims()
    features = self.convolve(dims.check(image, "batch 3 height width"))
    return self.norm(dims.check(features, "batch 4 4 side"))


def traced_block():
    return stock(block, convolve=nn.Conv2d(3, 4, 3, stride=2), norm=nn.BatchNorm2d(4))


def operations(traced):
    return [node.target for node in traced.graph.nodes if node.op == "call_module"]


@pytest.mark.parametrize("transform", [fx_passes.hoist_guards, fx_passes.optimize])
def test_convolution_and_batch_norm_fuse_again(transform):
    traced = traced_block().eval()
    hoisted = transform(traced)
    assert len(hoisted.meta[transform.__name__].hoisted) == 1
    assert operations(fuse(traced)) == ["convolve", "norm"]
    fused = fuse(hoisted)
    assert operations(fused) == ["convolve"]
    for height in range(3, 13):
        image = torch.randn(1, 3, height, 5)
        if height in (9, 10):
            torch.testing.assert_close(fused(image), traced(image))
        else:
            rejects(fused, image)


def test_a_hoisted_guard_says_what_it_stands_for():
    with pytest.raises(tl.GuardError) as caught:
        pickle.loads(pickle.dumps(fx_passes.hoist_guards(traced_block())))(torch.ones(2, 3, 12, 5))
    first, second, third = str(caught.value).splitlines()
    assert first == "expected (image.shape[2] - 1)//2 == 4, got 12"
    assert second == "  needed for features: [batch 4 4 side]"
    assert third.endswith(f"test_hoist_and_optimize.py:{line_of(block, 'self.norm')} in block")


def test_replace_pattern_matches_again():
    traced = stock(lambda self, x: tl.assert_shape(tl.assert_shape(x, "b n").neg(), "b 3").relu())
    for module, matches in ((fx_passes.hoist_guards(traced), 1), (traced, 0)):
        found = torch.fx.replace_pattern(module, lambda x: x.neg().relu(), lambda x: x.clamp(max=0).abs())
        assert len(found) == matches


def test_bad_input_fails_before_any_state_changes():
    def forward(self, x, y):
        normed = self.norm(tl.assert_shape(x, "batch 4"))
        tl.assert_shape(y, "rows")
        tl.assert_dtype(y.clone(), torch.int64, error=TypeError)
        return tl.assert_same_shape(normed.sum(1), y)

    hoisted = fx_passes.hoist_guards(stock(forward, norm=nn.BatchNorm1d(4)))
    x, y = torch.ones(3, 4), torch.arange(3)
    rejects(hoisted, x, y[:2])
    rejects(hoisted, x, y[None])
    with pytest.raises(TypeError, match="y: expected dtype i64"):
        hoisted(x, y.float())
    assert hoisted.norm.num_batches_tracked == 0
    hoisted(x, y)
    assert hoisted.norm.num_batches_tracked == 1


@pytest.mark.parametrize("change", [lambda x: x.unsqueeze_(0), lambda x: unsqueeze_unseen(x)])
def test_no_guard_moves_past_a_change_of_shape(change):
    def forward(self, x):
        change(x)
        return tl.assert_shape(tl.assert_shape(x, "1 n") * 2, "1 3")

    hoisted = fx_passes.optimize(stock(forward))
    hoisted(torch.ones(3))
    rejects(hoisted, torch.ones(4))


def test_no_guard_moves_past_a_change_of_a_dict():
    def forward(batch):
        batch["x"] = batch["x"][None]
        tl.assert_rank(batch["x"], 2)

    lean = fx_passes.optimize(fx_passes.trace(forward, ({"x": torch.ones(3)},)))
    lean({"x": torch.ones(3)})
    rejects(lean, {"x": torch.ones(1, 3)})


def test_no_guard_moves_past_a_change_of_what_it_reads():
    def forward(self, x):
        tl.check(x.requires_grad_().ndim == 1)
        tl.check(x.requires_grad)

    fx_passes.optimize(stock(forward))(torch.ones(2))


def test_the_result_is_an_ordinary_module_though_it_calls_its_layers_directly():
    lean = fx_passes.optimize(stock(lambda self, x: self.body(x), body=nn.Sequential(nn.ReLU())))
    x = -torch.ones(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        twins = [
            torch.jit.script(lean),
            torch.export.export(lean, (x,)).module(),
            torch.fx.symbolic_trace(lean),
        ]
    assert operations(twins[-1]) == ["body.0"]
    for twin in (*twins, copy.deepcopy(lean), pickle.loads(pickle.dumps(lean))):
        assert twin(x) == 0
    lean.add_submodule("body.0", nn.Identity())
    assert lean(x=x) == -1
    lean.get_submodule("body.0").register_forward_hook(lambda layer, arguments, result: result * 2)
    lean.register_forward_hook(lambda layer, arguments, result: result * 3)
    assert lean(x) == -6
    lean.graph.output_node().args = (7,)
    lean.recompile()
    assert lean(x) == 21


def test_guards_on_values_stay_where_they_are():
    def forward(self, x):
        tl.assert_matches(x, F32).sub_(1)
        return tl.assert_in_range(x, 0)

    rejects(fx_passes.optimize(stock(forward)), torch.zeros(1, 4))


def test_a_hoisted_assumption_is_still_one():
    def forward(self, x):
        doubled = torch.cat([x, x])
        return doubled + 1 if x.ndim == 1 and doubled.shape[0] > 4 else doubled

    hoisted = fx_passes.hoist_guards(fx_passes.trace(model(forward), (torch.ones(3),)))
    assert len(hoisted.meta["hoist_guards"].hoisted) == 2
    with tl.set_level("off"):
        assert hoisted(torch.ones(5)).sum() == 20
        rejects(hoisted, torch.ones(2))


def test_the_checks_on_the_inputs_become_one():
    @tl.checked
    def forward(
        self, x: Annotated[Tensor, Spec("batch {self.width}")], y: Annotated[Tensor, Spec("batch")], z
    ):
        tl.assert_shape(z, "batch batch")
        tl.assert_dtype(y, "floating")
        return tl.Dims.current().check(x[y > 0], "batch _")

    lean = fx_passes.optimize(stock(forward, width=4))
    first, last = fx_passes.list_guards(lean)
    assert [value.name for value in first.values] == ["x", "y", "z", "y"]
    assert len(lean.meta["optimize"].merged) == 4
    x, y, z = torch.ones(2, 4), torch.ones(2), torch.ones(3, 3)
    assert lean(x, y, z).shape == (2, 4)
    rejects(lean, x[:, :3], y, z, match="x: expected")
    rejects(lean, x, y[:1], z, match="batch is 2, set by x")
    rejects(
        lean,
        x,
        y,
        z[:2],
        match=f"(?s)z: expected.*:{line_of(test_the_checks_on_the_inputs_become_one, 'batch batch')} ",
    )
    rejects(lean, x, y.long(), z, match="y: expected dtype")
    rejects(lean, x, -y, z, match=f":{last.line} ")


def test_merging_keeps_a_later_guards_names_its_own():
    def forward(self, x, y):
        dims = tl.Dims()
        dims.check(x, "n")
        tl.assert_shape(y, "kept")
        return dims.check(x[x > 0], "kept")

    lean = fx_passes.optimize(stock(forward))
    assert len(lean.meta["optimize"].merged) == 2
    assert lean(torch.ones(2), torch.ones(5)).shape == (2,)


def test_merging_leaves_each_level_its_meaning():
    def forward(self, x):
        return tl.assert_finite(tl.assert_shape(tl.assert_is_tensor_like(x), "n"))

    lean, nan = fx_passes.optimize(stock(forward)), torch.full((2,), torch.nan)
    assert guarded(lean) == ["x", "tl.assert_is_tensor_like(x)"]
    rejects(lean, nan)
    with tl.set_level("metadata"):
        assert lean(nan) is nan
        rejects(lean, nan[None])
    with tl.set_level("off"):
        rejects(lean, None)


@pytest.mark.parametrize("target", ["fx", "script", "export"])
def test_the_result_can_be_lowered(target):
    def forward(self, x):
        hidden = self.layer(tl.assert_matches(x, F32)) * self.scale
        return tl.assert_matches(hidden.repeat(2, 1)[1:], Spec("5 2", dtype=torch.float32))

    lean = fx_passes.optimize(stock(forward, layer=nn.Linear(4, 2), scale=nn.Parameter(torch.ones(2))))
    lowered, x = fx_passes.lower_guards(lean, target), torch.ones(3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lowered = torch.jit.script(lowered) if target == "script" else lowered
    assert torch.equal(lowered(x), lean(x))
    with pytest.raises((AssertionError, RuntimeError, torch.jit.Error)):
        lowered(x[:2])


def test_the_result_compiles_as_one_graph():
    def forward(self, x):
        return tl.assert_dtype(self.layer(tl.assert_matches(x, F32)), torch.float32)

    lean, x = fx_passes.optimize(stock(forward, layer=nn.Linear(4, 2))), torch.ones(3, 4)
    assert torch.equal(torch.compile(lean, backend="eager", fullgraph=True)(x), lean(x))
