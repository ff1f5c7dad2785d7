import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_manager import PassManager, pass_result_wrapper

import fx_passes
import tensorlike as tl
from tensorlike import Spec
from tensorlike.storage import assert_can_mut
from tests.fx_passes.passes.support import F32, guarded, model, opaque, rejects, stock, unsqueeze_unseen


def proved(forward, **members):
    return fx_passes.prove_guards(stock(forward, **members))


def policy():
    def forward(self, x):
        dims = tl.Dims()
        dims.check(x, F32)
        hidden = dims.check(self.body(x), Spec("batch 8", dtype=torch.float32))
        return dims.check(tl.assert_is_tensor_like(self.head(hidden.relu())), "batch 2")

    return model(forward, body=nn.Linear(4, 8), head=nn.Linear(8, 2))


@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda m: fx_passes.trace(m, (torch.ones(3, 4),))]
)
def test_only_the_guards_on_the_input_stay(trace):
    module = policy()
    traced = trace(module)
    code, lean = traced.code, fx_passes.prove_guards(traced)
    assert set(guarded(lean)) == {"x"}
    assert traced.code == code
    assert lean.body.weight is module.body.weight
    report = lean.meta["prove_guards"]
    assert len(report.proved) == 3
    assert "no autocast (guarded)" in report.rests_on
    assert str(report).startswith("proved:\n  check self.body(")
    for twin in (lean, copy.deepcopy(lean), pickle.loads(pickle.dumps(lean)), fx_passes.prove_guards(lean)):
        for rows in (0, 1, 5):
            assert torch.equal(twin(torch.ones(rows, 4)), module(torch.ones(rows, 4)))
        rejects(twin, torch.ones(4))
        with torch.autocast("cpu"):
            rejects(twin, torch.ones(1, 4), match="expected no autocast")


def test_the_passes_fit_the_pass_manager():
    names = ["infer_shapes", "verify", "prove_guards", "hoist_guards", "optimize"]
    manager = PassManager([pass_result_wrapper(getattr(fx_passes, name)) for name in names])
    assert guarded(manager(torch.fx.symbolic_trace(policy())).graph_module) == ["x"]
    for name in names:
        with pytest.raises(tl.SpecError, match="trace it first"):
            getattr(fx_passes, name)(policy())


@pytest.mark.parametrize(
    ("spec", "operation", "later", "counterexample"),
    [
        ("b 1", lambda x: x.squeeze(), "b", (1, 1)),
        ("b 4", lambda x: x.squeeze(0), "b 4", (1, 4)),
        ("b", lambda x: x[:2], "2", (1,)),
        ("b", lambda x: x[:40], "b", (41,)),
        ("b", lambda x: x[1:], "b-1", (0,)),
        ("b", lambda x: x[::2], "b//2", (3,)),
        ("b n", lambda x: x.T, "b n", (2, 3)),
        ("b n", lambda x: x.sum(1) + x.sum(0), "b", (1, 3)),
        ("b n", lambda x: x.new_zeros(x.shape[0]), "b*n//n", (2, 0)),
        ("b", lambda x: x[x > 1], "b", (2,)),
        ("*b 4", lambda x: x.sum(0), "... 4", (4,)),
        ("b | b 4", lambda x: x, "b 4", (4,)),
        ("#b 4", lambda x: x.repeat(2, 1), "2 4", (3, 4)),
    ],
)
def test_a_guard_stays_if_one_size_breaks_it(spec, operation, later, counterexample):
    def forward(self, x):
        dims = tl.Dims()
        return dims.check(operation(dims.check(x, spec)), later)

    rejects(proved(forward), torch.ones(counterexample))


@pytest.mark.parametrize(
    ("first", "second", "is_implied"),
    [
        ("f32[b 4]", "floating[_ _]", True),
        ("floating[b 4]", "f32[b 4]", False),
        ("[*lead 4]", "[... n]", True),
        ("[*lead 4]", "[n ... 4]", False),
        ("[b n]", "[n n]", False),
        ("[b 4 | b t 4]", "[... 4]", True),
        ("[b 4] optional", "[b 4] optional", True),
        ("[b 4] optional", "[b 4]", False),
        ("[b] low=0 high=1", "[...] low=-1", True),
        ("[b] low=0", "[...] low=1", False),
        ("[b] low=0 atol=1", "[...] low=0", False),
        ("[b] low=0", "[...] finite", False),
        ("[b] device=cuda:1", "[...] device=cuda", True),
        ("[b] device=cuda", "[...] device=cuda:0", False),
        ("[b]", "[b] library=torch", False),
    ],
)
def test_one_spec_implies_another(first, second, is_implied):
    lean = proved(
        lambda self, x: tl.assert_matches(tl.assert_matches(x, Spec.parse(first)), Spec.parse(second))
    )
    assert len(fx_passes.list_guards(lean)) == 2 - is_implied


def test_a_known_bound_rules_out_a_size():
    def forward(self, x):
        tl.check(tl.assert_shape(x, "b 1").shape[0] > 1)
        tl.check(x.shape[0] != 0)
        return tl.assert_rank(x.squeeze(), 1)

    assert len(proved(forward).meta["prove_guards"].proved) == 2


def test_names_that_merely_match_prove_nothing():
    def forward(self, x, y):
        tl.assert_same_shape(tl.assert_shape(x, "batch"), tl.assert_shape(y, "batch"))

    rejects(proved(forward), torch.ones(2), torch.ones(3))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: x.unsqueeze_(0),
        lambda x, y: x.contiguous().unsqueeze_(0),
        lambda x, y: y.unsqueeze_(0),
        lambda x, y: unsqueeze_unseen(y),
        lambda x, y: torch.add(x[None], 1, out=x.resize_(0)),
        lambda x, y: x.sub_(2),
        lambda x, y: x.view(-1).neg_(),
        lambda x, y: torch.nn.functional.threshold(y, 2, -1, True),
    ],
)
def test_a_duplicate_stays_after_a_change_in_place(change):
    def forward(self, x, y):
        tl.assert_matches(x, Spec("n", low=0))
        change(x, y)
        tl.assert_matches(x, Spec("n", low=0))

    x = torch.ones(3)
    rejects(proved(forward), x, x)


def test_duplicates_go_with_their_arithmetic():
    def forward(self, batch, x):
        hidden = opaque(x)
        for _ in range(2):
            tl.assert_finite(hidden)
            tl.assert_same_shape(batch.state, batch.next_state)
            tl.check((hidden > 0).all())
            tl.check(hidden.shape[-1] % 2 == 0)
        return hidden

    def once(self, batch, x):
        hidden = opaque(x)
        tl.assert_finite(hidden)
        tl.assert_same_shape(batch.state, batch.next_state)
        tl.check((hidden > 0).all())
        tl.check(hidden.shape[-1] % 2 == 0)
        return hidden

    assert [node.target for node in proved(forward).graph.nodes] == [
        node.target for node in stock(once).graph.nodes
    ]


def test_an_operation_that_only_a_guard_used_still_rejects():
    def forward(self, x):
        tl.assert_rank(tl.assert_shape(x, "b n") @ self.weight, 2)

    lean = proved(forward, weight=torch.ones(4, 2))
    assert guarded(lean) == ["x"]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        lean(torch.ones(2, 3))


def test_names_outlive_the_guard_that_bound_them():
    def forward(self, x):
        dims = tl.Dims()
        doubled = dims.check(torch.cat([dims.check(x, "n"), x]), "both")
        return dims.check(doubled[doubled > 0], "both"), dims["both"]

    lean = proved(forward)
    assert len(guarded(lean)) == 2
    assert lean(torch.ones(3))[1] == 6
    rejects(lean, torch.zeros(3))


def test_a_hook_or_a_users_leaf_may_return_anything():
    module = policy()
    traced = torch.fx.symbolic_trace(module)
    module.head.register_forward_hook(lambda layer, arguments, result: result[0])
    rejects(fx_passes.prove_guards(traced), torch.ones(2, 4))

    class Wider(nn.Linear):
        def forward(self, x):
            return x

    traced.head = Wider(8, 2)
    rejects(fx_passes.prove_guards(traced), torch.ones(2, 4))


def test_an_assumption_does_not_rest_on_a_check():
    def forward(self, x):
        return x + 1 if tl.assert_shape(x, "b 4").ndim == 2 else x - 1

    module = model(forward)
    for traced in (torch.fx.symbolic_trace(module), fx_passes.trace(module, (torch.ones(3, 4),))):
        for transform in (fx_passes.prove_guards, fx_passes.optimize):
            with tl.set_level("off"):
                rejects(transform(traced), torch.ones(4))
            rejects(fx_passes.strip_guards(transform(traced)), torch.ones(4))


def test_a_type_guard_does_not_rest_on_a_check():
    lean = proved(
        lambda self, x: tl.assert_is_tensor_like(tl.assert_matches(x, F32.replace(library="torch")) * 2)
    )
    with tl.set_level("off"):
        rejects(lean, 3)


@pytest.mark.parametrize("cast", [nn.Module.double, lambda lean: lean.to("meta")])
def test_a_cast_or_a_move_is_noticed_where_a_proof_rests_on_it(cast):
    def forward(self, x):
        tl.assert_matches(x, F32.replace(device="cpu"))
        return tl.assert_matches(self.scale * 2, Spec("4", dtype=torch.float32, device="cpu"))

    lean = proved(forward, scale=nn.Parameter(torch.ones(4)))
    assert guarded(lean) == ["x"]
    for twin in (pickle.loads(pickle.dumps(lean)), lean):
        twin(torch.ones(2, 4))
        rejects(cast(twin), torch.ones(2, 4), match="(?s)scale: expected.*a proof that rests on this")


def test_a_cast_is_noticed_where_a_layer_decides_the_dtype():
    def forward(self, ids):
        return tl.assert_dtype(
            self.table(tl.assert_matches(ids, Spec("n", dtype=torch.int64))), torch.float32
        )

    lean = proved(forward, table=nn.Embedding(3, 2))
    assert guarded(lean) == ["ids"]
    rejects(lean.half(), torch.tensor([1]), match="table.weight")


@pytest.mark.parametrize(
    ("operation", "counterexample"),
    [
        (lambda self, x: self.convolve(x), (0, 3, 1)),
        (lambda self, x: torch.einsum("bij,kj->bik", x, x.new_ones((2, x.shape[2])).float()), (2, 3, 1)),
    ],
)
def test_a_dtype_that_is_rejected_at_most_sizes_may_pass_at_others(operation, counterexample):
    def forward(self, x):
        return tl.assert_dtype(operation(self, tl.assert_shape(x, "b 3 n")), torch.float32)

    lean = proved(forward, convolve=nn.Conv1d(3, 2, 1, bias=False))
    rejects(lean, torch.ones(counterexample, dtype=torch.float64), match="expected dtype f32")


def test_attention_is_proved():
    def forward(self, x):
        dims = tl.Dims()
        batch, length, _ = dims.check(x, "b t 8").shape
        heads = x.view(batch, length, 2, 4).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return dims.check(mixed.transpose(1, 2).reshape(batch, -1, 8), "b t 8")

    assert guarded(proved(forward)) == ["x"]


def test_the_default_dtype_is_noticed():
    lean = proved(lambda self, x: tl.assert_dtype(tl.assert_matches(x, Spec("n", dtype="i64")) / 2, "f32"))
    torch.set_default_dtype(torch.float64)
    try:
        rejects(lean, torch.tensor([1]), match="default dtype f32")
        with tl.set_level("off"):
            assert lean(torch.tensor([1])).item() == 0.5
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_proof_of_shapes_or_a_family_leaves_autocast_and_casts_free():
    def forward(self, x):
        return tl.assert_matches(self.layer(tl.assert_shape(x, "b 4")), Spec("b 2", dtype="floating"))

    lean = proved(forward, layer=nn.Linear(4, 2))
    assert len(fx_passes.list_guards(lean)) == 1
    with torch.autocast("cpu"):
        assert lean(torch.ones(1, 4)).dtype is torch.bfloat16
    assert lean.double()(torch.ones(1, 4).double()).dtype is torch.float64


def test_a_dtype_inside_an_autocast_region_is_not_proved():
    def forward(self, x):
        tl.assert_matches(x, F32)
        with torch.autocast("cpu"):
            return tl.assert_dtype(self.layer(x), torch.bfloat16)

    traced = fx_passes.trace(model(forward, layer=nn.Linear(4, 2)), (torch.ones(2, 4),))
    assert "self.layer(x)" in guarded(fx_passes.prove_guards(fx_passes.verify(traced)))


def test_a_proof_by_torchs_rules_admits_only_torchs_tensors():
    lean = proved(lambda self, x: tl.assert_dtype(tl.assert_matches(x, Spec("n", dtype="i64")) / 2, "f32"))
    rejects(lean, np.arange(3))
    repeated = proved(lambda self, x: tl.assert_shape(tl.assert_shape(x, "n"), "_") * 2)
    assert repeated(np.arange(3)).tolist() == [0, 2, 4]


def test_a_buffer_that_the_model_replaces_has_no_fixed_shape():
    def forward(self, x):
        tl.assert_shape(self.seen, "2 | 3")
        self.seen = torch.cat([self.seen, x])

    lean = fx_passes.prove_guards(fx_passes.trace(model(forward, seen=torch.ones(2)), (torch.ones(1),)))
    lean(torch.ones(1))
    lean(torch.ones(1))
    rejects(lean, torch.ones(1))


def test_each_mode_of_a_trace_is_proved_by_itself():
    def forward(self, x):
        hidden = tl.assert_matches(x, F32)
        return tl.assert_shape(hidden[:2] if self.training else hidden * 2, (x.shape[0], 4))

    lean = fx_passes.prove_guards(fx_passes.trace(model(forward), (torch.ones(2, 4),)))
    rejects(lean.train(), torch.ones(3, 4))
    assert lean.eval()(torch.ones(3, 4)).shape == (3, 4)
    assert not any(text.startswith("hidden") for text in guarded(lean))


def test_storage_guards_stay():
    def forward(self, x):
        fresh = tl.assert_matches(x, F32) + 1
        assert_can_mut(assert_can_mut(fresh))

    lean = fx_passes.optimize(stock(forward))
    assert [guard.kind for guard in fx_passes.list_guards(lean)] == ["metadata", "storage", "storage"]
