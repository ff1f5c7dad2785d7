"""The guards for indices, masks, log-probabilities and distributions: eagerly, captured and lowered."""

from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Schema, Spec, SpecError
from tests.fx_passes.lowering.forms import quiet_torchscript
from tests.fx_passes.passes.support import guarded
from tests.tensorlike.ways import WAYS, check_way

T, ones, INF = torch.tensor, torch.ones, torch.inf
STEP = Schema({"action": "[batch] index=actions", "q": "[batch actions]"})


@tl.checked
def by_name(x, q: Annotated[Tensor, Spec("batch actions")]):
    return tl.assert_index(x, "actions") + 1


@tl.checked
def by_annotation(x: Annotated[Tensor, Spec("batch", index="n-1")], q: Annotated[Tensor, Spec("batch n")]):
    return x + 1


def normal(x, y):
    return Normal(x, y, validate_args=False)


# Each has a function of two tensors, arguments that pass, arguments that fail, and words of the failure.
CASES = {
    "index": (
        lambda x, y: tl.assert_index(x, 3) + 1,
        (T([0, 2]), ones(1)),
        (T([0, 3]), ones(1)),
        "indices in 0..2",
    ),
    "traced size": (
        lambda x, y: tl.assert_index(x, y.shape[1]) + 1,
        (T([0, 2]), ones(2, 3)),
        (T([0, -1]), ones(2, 3)),
        "indices in",
    ),
    "name": (by_name, (T([0, 2]), ones(2, 3)), (T([0, 3]), ones(2, 3)), "indices in"),
    "annotation": (
        by_annotation,
        (T([0, 1]), ones(2, 3)),
        (T([0, 2]), ones(2, 3)),
        "indices in",
    ),
    "mask": (
        lambda x, y: ~tl.assert_mask(x, 0),
        (T([[True, True], [False, False]]), ones(1)),
        (T([[True, False], [True, False]]), ones(1)),
        "a True in each row",
    ),
    "logs": (
        lambda x, y: tl.assert_log_probabilities(x).exp(),
        (T([[0.0, -INF]]), ones(1)),
        (T([[0.0, -1.0]]), ones(1)),
        "exponentials sum to 1",
    ),
    "distribution": (
        lambda x, y: tl.assert_distribution(normal(x, y), (y.shape[0],), "").mean + 1,
        (ones(3), ones(3)),
        (ones(3, 1), ones(3)),
        "batch_shape: expected",
    ),
}


@quiet_torchscript
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_every_way_gives_the_verdicts_of_eager(case, way):
    check_way(way, *CASES[case])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.uint16, torch.uint64])
@pytest.mark.parametrize("size", [100, 101, 1000])
def test_an_index_of_any_width(dtype, size):
    def guard(x):
        return tl.assert_index(x, size)

    for run in (guard, fx_passes.lower_guards(torch.fx.symbolic_trace(guard))):
        if size > 100:
            assert run(x := T([0, 100], dtype=dtype)) is x
        else:
            with pytest.raises(AssertionError, match=r"indices in 0\.\.99"):
                run(T([0, 100], dtype=dtype))


@pytest.mark.parametrize("size", [np.int64(3), T(3), [3, 3], np.array([3, 3]), T([3, 3]), "3"], ids=repr)
def test_the_forms_of_a_size(size):
    for run in (
        lambda x: tl.assert_index(x, size),
        torch.fx.symbolic_trace(lambda x: tl.assert_index(x, size)),
    ):
        run(T([[0, 2]]))
        for bad in (T([[0, 3]]), T([[-1, 0]]), T([[0.0, 1.0]]), T([[False, True]])):
            with pytest.raises(GuardError):
                run(bad)


@pytest.mark.parametrize("size", [None, -1, True, 3.0, T(2.5), [2.5], [[True]], "a b", "_", "*n", "unbound"])
def test_what_is_no_size(size):
    tl.assert_index(T([0]), 1), tl.assert_index(T([0]), 3)  # whose fast paths must not answer for these
    with pytest.raises(SpecError):
        tl.assert_index(T([0]), size)


def test_no_index_fits_an_empty_table():
    tl.assert_index(torch.zeros(0, dtype=torch.int64), 0)
    with pytest.raises(GuardError, match="the size is 0"):
        tl.assert_index(T([0]), 0)


def test_the_dtype_is_metadata_and_the_elements_are_values():
    with tl.set_level("metadata"):
        tl.assert_index(T([9]), 2), tl.assert_mask(T([False]))
        with pytest.raises(GuardError, match="dtype bool"):
            tl.assert_mask(T([1]))


def test_a_mask_along_a_traced_axis_is_boolean_too():
    lowered = fx_passes.lower_guards(torch.fx.symbolic_trace(lambda x: tl.assert_mask(x, x.ndim - 1)))
    lowered(ones(2, 2).bool())
    with pytest.raises(AssertionError, match="dtype bool"):
        lowered(ones(2, 2).int())


def test_a_mask_names_its_empty_rows_and_needs_an_axis():
    with pytest.raises(GuardError, match=r"2 of 3 bad rows.*\n.*\[0\] is all False, \[2\] is all False"):
        tl.assert_mask(T([[False], [True], [False]]))
    for bad in (T(True), ones(2, 0).bool()):
        with pytest.raises(GuardError):
            tl.assert_mask(bad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_what_torch_normalises_passes(dtype):
    logits = (torch.randn(16, 500) * 4).to(dtype).masked_fill(torch.rand(16, 500) < 0.3, -INF)
    tl.assert_log_probabilities(logits.log_softmax(-1))
    tl.assert_log_probabilities(logits.t().log_softmax(0), dim=0)
    tl.assert_log_probabilities(Categorical(logits=torch.randn(256, 6) + 1000).logits)


@pytest.mark.parametrize("row", [[0.0, torch.nan], [0.0, INF], [-INF, -INF], [0.001, -INF], [0.5, 0.5]])
def test_what_is_no_row_of_log_probabilities(row):
    with pytest.raises(GuardError, match=r"first at \[1\] sums to"):
        tl.assert_log_probabilities(T([[0.0, -INF], row]))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"index": np.int64(4)}, "integer[...] index=4"),
        ({"index": "n+0", "dtype": torch.int64}, "i64[...] index=n+0"),
        ({"mask": True, "dim": 0}, "bool[...] mask dim=0"),
        ({"log_probabilities": True, "atol": 0.1}, "[...] log_probabilities atol=0.1"),
        ({"detached": True}, "[...] detached"),
        ({"requires_grad": False}, "[...] detached"),
        ({"requires_grad": True, "finite": True}, "[...] requires_grad finite"),
    ],
)
def test_the_text_of_a_rule(options, text):
    assert str(Spec(**options)) == text and Spec.parse(text) == Spec(**options)
    schema = Schema({"n": "[n]", "x": Spec("3 2", **options)})
    assert Schema.from_yaml(schema.to_yaml()) == schema == Schema.from_json(schema.to_json())
    assert schema.example()["x"].shape == (3, 2)  # which it validates


@pytest.mark.parametrize(
    "text",
    [
        "f32[n] mask",
        "f32[n] index=2",
        "[n] index",
        "[n] mask atol=1",
        "[n] index=2 mask",
        "[] detached requires_grad",
    ],
)
def test_a_rule_that_cannot_hold(text):
    with pytest.raises(SpecError):
        Spec.parse(text)


def test_a_schema_takes_the_size_from_a_later_key():
    batch = STEP.example(batch=200, actions=5)
    assert set(batch["action"].tolist()) == {0, 1, 2, 3, 4}
    (failure,) = STEP.failures({"action": T([0, 3]), "q": ones(2, 3)})
    assert (failure.kind, failure.path) == ("values", ("action",)) and "[1] = 3" in failure.message
    assert [failure.kind for failure in STEP.failures({"action": ones(2), "q": ones(2, 3)})] == ["dtype"]


def test_a_record_takes_the_size_from_a_later_field():
    class Step(tl.SchemaModel):
        action: Annotated[Tensor, Spec("batch", index="actions")]
        legal: Annotated[Tensor, Spec("batch actions", mask=True)]

    @tl.checked
    def first(step: Step):
        return step.action[0]

    step = Step.example(actions=3)
    assert 0 <= first(step) < 3
    step.action[0] = 3
    with pytest.raises(GuardError, match=r"step.action: expected indices in 0\.\.2"):
        first(step)


def test_a_wider_index_is_proved_and_one_of_another_name_is_not():
    def twice(x, y):
        tl.assert_index(x, 3), tl.assert_index(x, 5), tl.assert_index(x, 2)
        tl.Dims(n=2).check(x, Spec(index="n")), tl.Dims(n=1).check(x, Spec(index="n"))

    for run in (fx_passes.prove_guards, fx_passes.optimize):
        lean = run(torch.fx.symbolic_trace(twice))
        assert "index=5" not in str(fx_passes.list_guards(lean))
        lean(T([0]), None)
        with pytest.raises(GuardError, match=r"0\.\.0"):
            lean(T([1]), None)


@pytest.mark.parametrize(("kind", "rejects"), [("metadata", True), ("value", False)])
def test_stripping_one_kind_keeps_the_name_of_a_size(kind, rejects):
    stripped = fx_passes.strip_guards(torch.fx.symbolic_trace(by_annotation), kind=kind)
    stripped(T([0, 1]), ones(2, 3))
    try:
        stripped(T([0, 2]), ones(2, 3))
    except GuardError:
        assert rejects
    else:
        assert not rejects


def test_the_two_shapes_of_a_distribution_share_their_names():
    square, oblong = (Independent(Normal(ones(3, n), 1.0), 1) for n in (3, 2))
    assert tl.assert_distribution(square, "n", "n") is square
    with pytest.raises(GuardError, match=r"oblong.event_shape: expected \[n\], got \[2\]\n  n is 3"):
        tl.assert_distribution(oblong, "n", "n")
    tl.assert_distribution(Categorical(ones(3, 2)), batch="batch", event="")
    tl.assert_distribution(oblong, event=(np.int64(2),))
    tl.assert_distribution(None, "batch", optional=True)


def test_what_is_no_distribution_or_no_check():
    with pytest.raises(GuardError, match=r"expected a torch distribution, got f32\[2\]"):
        tl.assert_distribution(ones(2), "batch")
    with pytest.raises(SpecError, match="check nothing"):
        tl.assert_distribution(Categorical(ones(2)))


def test_a_distribution_that_a_graph_is_given():
    traced = torch.fx.symbolic_trace(lambda d: tl.assert_distribution(d, "batch", "2").mean)
    traced(Independent(Normal(ones(3, 2), 1.0), 1))
    with pytest.raises(GuardError, match=r"Independent\(d, 1\)"):
        traced(Normal(ones(3, 2), 1.0))


def test_the_shapes_of_a_distribution_are_proved_and_refuted():
    def policy(x, batch):
        tl.assert_matches(x, Spec("batch 2", dtype=torch.float32))
        return tl.assert_distribution(Independent(normal(x, x), 1), batch, "2").mean

    traced = fx_passes.trace(lambda x: policy(x, "batch"), (ones(3, 2),))
    assert not any("Independent" in text for text in guarded(fx_passes.optimize(traced)))
    unsummed = torch.fx.symbolic_trace(lambda x: tl.assert_distribution(normal(x, x), "batch").mean)
    with pytest.raises(GuardError, match=r"batch_shape: expected \[batch\]"):
        fx_passes.verify(unsummed, ["f32[batch 2]"])


@pytest.mark.parametrize(
    ("condition", "bad"),
    [(lambda x: x.ndim == 1, ones(3, 1)), (lambda x: x.dtype == torch.float32, ones(3).double())],
)
def test_an_exported_check_of_what_export_takes_for_constant(condition, bad):
    traced = torch.fx.symbolic_trace(lambda x: [tl.check(condition(x)), x * 2][1])
    program = torch.export.export(fx_passes.lower_guards(traced, "export"), (ones(3),)).module()
    program(ones(3))
    with pytest.raises(RuntimeError):
        program(bad)
