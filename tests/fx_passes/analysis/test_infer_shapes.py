import copy
import pickle
from typing import Annotated, TypedDict

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fx_passes
import tensorlike as tl
from tensorlike import Spec
from tests.fx_passes.passes.support import F32, model, opaque, stock


def result(traced, specs=None):
    return str(fx_passes.infer_shapes(traced, specs).graph.output_node().meta["inferred"])


@pytest.mark.parametrize(
    ("spec", "operation", "expected"),
    [
        ("f32[batch hidden]", lambda x: torch.cat([x, x], -1), "f32[batch, 2*hidden]"),
        ("f32[b t d]", lambda x: x.flatten(0, 1), "f32[b*t, d]"),
        ("f32[b t d]", lambda x: x @ x.mT * x.shape[-1] ** -0.5, "f32[b, t, t]"),
        ("f32[b t 8]", lambda x: x.view(x.size(0), -1, 2, 4)[:, 1:], "f32[b, t - 1, 2, 4]"),
        ("f32[b 3 h w]", lambda x: F.max_pool2d(x, 3, 2), "f32[b, 3, (h - 1)//2, (w - 1)//2]"),
        ("f32[b 3 h w]", lambda x: F.interpolate(x, scale_factor=2), "f32[b, 3, 2*h, 2*w]"),
        ("f32[b 1]", lambda x: x.squeeze(), "f32[b]"),
        ("f32[b n]", lambda x: x.max(1), "(f32[b], i64[b])"),
        ("f32[b n]", lambda x: {"n": x.shape[1], "all": x.shape, "none": None}, "(n, [b, n], None)"),
        ("f32[b n]", lambda x: x[x > 0], "f32[?]"),
        ("f32[b n]", lambda x: x[:5], "f32[?, n]"),
        ("f32[b n]", lambda x: x.unbind(), "unknown"),
        ("f32[b n]", lambda x: (x.unsqueeze_(0), x + 1)[1], "f32[1, b, n]"),
        ("f32[b n]", lambda x: torch.fft.rfft(x.T), "c64[n, b//2 + 1]"),
        ("f32[_ 3]", lambda x: x.T, "f32[3, x.shape[0]]"),
        ("f32[*lead n]", lambda x: x.sum(-1), "f32[*lead]"),
        ("f32[*lead n]", lambda x: x.sum(0), "f32[...]"),
        ("f32[b t d]", lambda x: x.reshape(x.shape[:2].numel(), -1), "f32[b*t, d]"),
        ("i64[b]", lambda x: x / 2, "f32[b]"),
        ("[b]", lambda x: x + 1, "[b]"),
        ("[b]", lambda x: x > 1, "bool[b]"),
    ],
)
def test_operations(spec, operation, expected):
    assert result(torch.fx.symbolic_trace(operation), [spec]) == expected


@pytest.mark.parametrize(
    ("spec", "layer", "expected"),
    [
        ("[batch obs]", nn.Linear(4, 6), "f32[batch, 6]"),
        ("[batch t]", nn.Embedding(9, 6), "f32[batch, t, 6]"),
        ("f32[b t 4]", nn.GRU(4, 6, batch_first=True), "(f32[b, t, 6], f32[1, b, 6])"),
        ("f32[b c h w]", nn.Conv2d(3, 8, 3, padding=1), "f32[b, 8, h, w]"),
        ("f32[... c h w]", nn.Conv2d(3, 8, 3), "f32[..., 8, h - 2, w - 2]"),
        ("f32[t b 4]", nn.TransformerEncoderLayer(4, 2, 8), "f32[t, b, 4]"),
    ],
)
def test_layers_on_the_meta_device(spec, layer, expected):
    assert result(stock(lambda self, x: self.layer(x), layer=layer.to("meta")), {"x": spec}) == expected


class Batch(TypedDict):
    state: Annotated[Tensor, F32]
    action: Annotated[Tensor, Spec("batch actions")]


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, None])
def test_every_node_gets_the_names_of_the_annotations(trace):
    @tl.checked
    def forward(self, batch: Batch):
        return self.head(torch.cat([batch["state"], batch["action"]], -1))

    module = model(forward, head=nn.Linear(6, 1))
    example = {"state": torch.ones(3, 4), "action": torch.ones(3, 2)}
    traced = trace(module) if trace else fx_passes.trace(module, (example,))
    assert fx_passes.infer_shapes(traced) is traced
    assert all(isinstance(node.meta["inferred"], fx_passes.Inferred) for node in traced.graph.nodes)
    inferred = traced.graph.output_node().meta["inferred"]
    assert (inferred.dtype, inferred.shape, inferred.known) == (torch.float32, ("batch", 1), True)
    for twin in (copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert torch.equal(twin(example), module(example))


def test_names_that_merely_match_are_told_apart():
    def forward(self, x, y):
        return tl.assert_shape(x, "n"), tl.assert_shape(y, "n")

    assert result(stock(forward)) == "([n], [n_2])"


def test_unknown_code_gives_unknown_until_the_next_guard():
    def forward(self, x):
        hidden = opaque(tl.assert_matches(x, F32))
        return hidden + 1, x + 1, tl.assert_shape(opaque(x), "rows 3").T

    assert result(stock(forward)) == "(unknown, f32[batch, 4], [3, rows])"


def test_it_runs_no_hook_and_changes_no_state():
    calls, hooked, norm = [], nn.Linear(4, 4), nn.BatchNorm1d(4)
    traced = stock(lambda self, x: self.hooked(F.dropout(self.norm(x))), hooked=hooked, norm=norm)
    hooked.register_forward_hook(lambda *arguments: calls.append(arguments))
    random_state = torch.get_rng_state()
    assert result(traced, [F32]) == "unknown"
    assert (calls, norm.num_batches_tracked.item()) == ([], 0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_sizes_that_no_memory_could_hold():
    traced = torch.fx.symbolic_trace(lambda x: x @ x.T)
    assert result(traced, ["f32[10000000 n]"]) == "f32[10000000, 10000000]"


def test_the_callers_autocast_does_not_count_but_the_graphs_does():
    def forward(self, x):
        with torch.autocast("cpu"):
            inside = self.layer(x)
        return inside, self.layer(x)

    traced = fx_passes.trace(model(forward, layer=nn.Linear(4, 3)), (torch.ones(2, 4),))
    with torch.autocast("cpu"):
        assert result(traced, [F32]) == "([batch, 3], f32[batch, 3])"


def test_given_specs_share_their_names_and_reach_into_dicts():
    traced = torch.fx.symbolic_trace(lambda x, extra: (x, extra["mask"]))
    assert result(traced, {"x": ("n", 4), "extra": {"mask": "bool[n+1]"}}) == "([n, 4], bool[n + 1])"


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        ({"y": "n"}, "no input 'y'; the inputs are: x"),
        (["n", "n"], "got 2 Specs"),
        (3, "got int"),
        (["n,"], "commas"),
    ],
)
def test_bad_specs(specs, words):
    with pytest.raises(tl.SpecError, match=words):
        fx_passes.infer_shapes(torch.fx.symbolic_trace(lambda x: x), specs)
