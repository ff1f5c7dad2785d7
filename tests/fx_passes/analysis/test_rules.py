"""The shape rules against torch itself, at sizes from 0 up."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_passes
import tensorlike as tl
from fx_passes._analysis.fake.cases import cases_of
from fx_passes._analysis.interpreter import Analysis, Scenario
from fx_passes._analysis.sizes.expressions import PYTHON, fold, symbols_in
from tests.fx_passes.passes.support import stock

_FLAT = """\
x.view(-1); x.reshape(x.shape[1], -1); x.flatten(); x.t(); x.T; x.mT; x.permute(1, 0); x.unsqueeze(-1)
x[None].squeeze(0); x.expand(2, -1, -1); x[:, None].expand(-1, x.shape[0], -1); x.repeat(2, 1, 3); x[0]
x[-1, 1]; x[1:]; x[:-1]; x[1:-1]; x[::2]; x[1::3]; x[:5]; x[-2:]; x[..., None, :1]; x[: x.shape[0]]
x[: x.shape[1]]; x[2:1]; x[x.shape[0] - 1 :]; x[x.long()]; x[:, x[0].long()]
x[x[:, 0].long(), x[:, 1].long()]; x[0, x.long()]; torch.cat([x, x.double()])
torch.cat([x, x[:, :1]], -1); torch.stack([x, x], -1); torch.stack([x, x]).unbind()[1]
x.new_ones(7).split(3)[2]; x.new_ones(5).chunk(4)[2]; x.new_ones(5).split([1, 4])[1]
F.pad(x, (1, 2, 0, 3)); x.roll(1, 0); x + x[:1]; x * x[0]; x > 1; 2 - x.long(); x.long() / 2
x.long() * 0.5; x.int() + x.sum().long(); x.clone().add_(x[0]); ~(x > 0); torch.where(x > 0, x, 1)
x.masked_fill(x[0] > 0, 1); x.to(torch.int8).sum(0); x.mean(); x.sum((0, 1), keepdim=True); x.softmax(-1)
x.bool().cumsum(0); x.type_as(x.long()); F.gelu(x); x.var(-1); torch.zeros(x.shape[0], 2)
torch.arange(x.shape[1]); torch.arange(1, x.shape[0] + 2); torch.full((2, 3), 1); torch.rand_like(x)
x @ x.t(); x[None] @ x.t(); torch.bmm(x[None], x.t()[None]); torch.addmm(x[:, 0], x, x.t())
x.gather(1, x.long()); x.unflatten(0, (-1, 1)); F.dropout(x); F.linear(x, x); x.expand_as(x[None])
F.normalize(x); x.t().reshape_as(x); x.argsort()
F.scaled_dot_product_attention(x[None], x[None], x[None, :, :1])"""
_LAYERS = [
    *(nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(2, 2, (1, 2), dilation=2, groups=2), nn.AdaptiveAvgPool2d((1, 2))),
    *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(1, 3, ceil_mode=True), nn.MaxPool2d(2, dilation=2)),
    *(nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.BatchNorm2d(2).eval(), nn.GroupNorm(1, 2)),
    *(nn.Flatten(), nn.Dropout(), nn.ReLU(), nn.Softmax(1), nn.SiLU(inplace=True)),
]


def check(traced, make):
    """No fake tensor is needed, and in a proof each size that is claimed is the real one."""
    asked = sum(cases_of.cache_info()[:2])
    for proving in (False, True):
        analysis = Analysis(traced, Scenario(proving=proving))
        assert proving or sum(cases_of.cache_info()[:2]) == asked
        facts = analysis.values[traced.graph.output_node().all_input_nodes[0]]
        assert proving or (facts.shape is not None and facts.dtypes.only is not None)
        for sizes in (
            itertools.product(range(0 if proving else 2, 7), repeat=2) if facts.shape is not None else ()
        ):
            try:
                result = traced(make(*sizes))
            except (RuntimeError, IndexError, ValueError):
                continue
            known = dict(zip(analysis.symbols.sources, sizes, strict=True))
            claimed = [
                fold(size, known.__getitem__, PYTHON) if symbols_in(size) <= known.keys() else real
                for size, real in zip(facts.shape, result.shape, strict=True)
            ]
            assert claimed == list(result.shape), (proving, sizes)
            assert result.dtype in facts.dtypes.options


def _looked_at(result):
    return tl.assert_is_tensor_like(result)  # a proof visits only what a guard needs


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("source", [text.strip() for text in _FLAT.replace("\n", ";").split(";")])
def test_an_operation(source):
    def forward(self, x):
        x = tl.assert_matches(x, tl.Spec("n m", dtype="f32"))
        return _looked_at(eval(source, {"x": x, "torch": torch, "F": F}))

    # This tracer also records the factories, which are given no tensor.
    is_factory = source.startswith(("torch.zeros", "torch.full"))
    traced = (
        fx_passes.trace(lambda x: forward(None, x), (torch.zeros(4, 5),)) if is_factory else stock(forward)
    )
    check(traced, torch.zeros)


@pytest.mark.parametrize("layer", _LAYERS, ids=repr)
def test_a_layer(layer):
    def forward(self, x):
        return _looked_at(self.layer(tl.assert_matches(x, tl.Spec("3 2 h w", dtype="f32"))))

    check(stock(forward, layer=layer), lambda *sizes: torch.zeros(3, 2, *sizes))


def test_the_rules_draw_no_random_number():
    traced = fx_passes.trace(
        lambda x: torch.rand(x.shape[0], 3) + F.dropout(torch.randn_like(x)), (torch.ones(2, 3),)
    )
    before = torch.get_rng_state()
    assert (
        str(fx_passes.infer_shapes(traced, ["f64[n 3]"]).graph.output_node().meta["inferred"]) == "f64[n, 3]"
    )
    assert torch.equal(torch.get_rng_state(), before)
