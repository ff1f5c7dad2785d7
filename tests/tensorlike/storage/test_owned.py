import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorlike import SpecError
from tensorlike.storage import OwnedTensor, shares_storage


def address(handle):
    return handle.tensor.data_ptr()


def negate(handle):
    return handle.unary_ops(torch.Tensor.neg_, torch.neg)


def subtract(lhs, rhs):
    """The difference, and which of the three functions gave it."""
    ran = []

    def noting(name, fn):
        return lambda a, b: ran.append(name) or fn(a, b)

    result = OwnedTensor.binary_ops_tensor(
        lhs,
        rhs,
        noting("left", torch.Tensor.sub_),
        noting("right", lambda a, b: torch.sub(a, b, out=b)),
        noting("borrowed", torch.sub),
    )
    return result, *ran


@pytest.mark.parametrize("source", [torch.ones(3), np.ones(3, np.float32), [1.0, 1.0, 1.0]], ids=type)
def test_constructors_copy(source):
    handles = [OwnedTensor.from_data(source)]
    if isinstance(source, torch.Tensor):
        handles += [OwnedTensor.new(source), OwnedTensor(source)]
    for handle in handles:
        assert handle.can_mut()
        assert negate(handle).tensor.tolist() == [-1, -1, -1]
    assert list(source) == [1, 1, 1]


def test_metadata():
    handle = OwnedTensor.empty((2, 3), dtype=torch.int16)
    assert (handle.dtype, handle.shape, handle.rank, handle.scheme) == (torch.int16, (2, 3), 2, None)
    assert handle.can_mut()
    assert OwnedTensor.from_data([0.1], dtype=torch.float64).tensor.item() == 0.1
    assert OwnedTensor.from_data(torch.ones(1), device="meta").tensor.is_meta


def test_quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        coarse, fine = (torch.quantize_per_tensor(torch.ones(2), s, 0, torch.qint8) for s in (0.5, 0.25))
    handle = OwnedTensor.new(coarse)
    assert handle.scheme == torch.per_tensor_affine
    assert handle == handle.clone() != OwnedTensor.new(fine)
    assert handle.unary_ops(torch.relu_, torch.relu).tensor.dequantize().tolist() == [1, 1]


def test_equality():
    handle = OwnedTensor.from_data([1.0, 2.0])
    assert handle == handle.clone() == OwnedTensor.from_data([1.0, 2.0])
    for other in ([1.0, 3.0], [1, 2], [[1.0, 2.0]]):
        assert handle != OwnedTensor.from_data(other)
    assert handle != [1.0, 2.0]


def test_a_tensor_that_is_given_up_is_overwritten_again_and_again():
    tensor = torch.ones(3)
    result = negate(negate(negate(OwnedTensor.new(tensor, copy=False))))
    assert address(result) == tensor.data_ptr()
    assert result.tensor.tolist() == [-1, -1, -1]


def test_giving_up_a_view_does_not_give_up_its_base():
    base = torch.ones(4)
    negate(OwnedTensor.new(base[:2], copy=False))
    assert base.tolist() == [1] * 4
    handle = OwnedTensor.new(torch.ones(4).view(2, 2), copy=False)
    assert handle.can_mut()


@pytest.mark.parametrize(
    "share",
    [
        OwnedTensor.clone,
        copy.copy,
        lambda h: h.tensor,
        lambda h: h.tensor[1:],
        lambda h: OwnedTensor.from_existing(h.tensor.reshape(1, 2), h),
        lambda h: OwnedTensor.partial(h.tensor[1:], h),
    ],
)
def test_a_second_owner_stops_overwriting_until_it_goes(share):
    handle = OwnedTensor.from_data([4.0, 4.0])
    other = share(handle)
    assert not handle.can_mut()
    assert handle.mut_ops(torch.Tensor.zero_) is None
    del other
    assert handle.can_mut()


def test_from_existing_owns_a_new_result_alone():
    parent = OwnedTensor.from_data([1.0])
    child = OwnedTensor.from_existing(parent.tensor + 1, parent)
    assert parent.can_mut()
    assert child.can_mut()


def test_a_slice_that_is_the_sole_survivor_is_overwritten():
    parent = OwnedTensor.from_data([1.0, 2.0, 3.0])
    part = OwnedTensor.partial(parent.tensor[1:], parent)
    assert not part.can_mut()
    with pytest.raises(SpecError, match="no part of its parent"):
        OwnedTensor.partial(parent.tensor + 1, parent)
    del parent
    before = address(part)
    result = negate(part)
    assert (address(result), result.tensor.tolist()) == (before, [-2, -3])


def test_a_broadcast_handle_allocates():
    handle = OwnedTensor.from_data([1.0]).unary_ops(lambda t: t.expand(3), lambda t: t.expand(3))
    assert not handle.can_mut()
    assert negate(handle).tensor.tolist() == [-1, -1, -1]


def test_mut_ops_does_not_consume():
    handle = OwnedTensor.from_data([1.0])
    result = handle.mut_ops(torch.Tensor.neg_)
    assert handle.tensor.item() == -1
    assert shares_storage(handle.tensor, result.tensor)
    del handle
    assert result.can_mut()


def test_what_a_function_keeps_or_returns_from_elsewhere_is_safe():
    kept, constant = [], torch.ones(1)
    negate(OwnedTensor.from_data([1.0]).unary_ops(kept.append, torch.neg))
    negate(OwnedTensor.from_data([5.0]).unary_ops(lambda _: constant, torch.neg))
    assert kept[0].item() == constant.item() == 1


@pytest.mark.parametrize(
    ("lhs", "rhs", "shared", "expected"),
    [
        (torch.ones(2, 3), torch.ones(2, 3), "", "left"),
        (torch.ones(2, 3), torch.ones(3), "", "left"),
        (torch.ones(2, 3), torch.ones(2, 3), "lhs", "right"),
        (torch.ones(3), torch.ones(2, 3), "", "right"),
        (torch.ones(3), torch.ones(1, 3), "", "right"),
        (torch.ones(1), torch.ones(0), "", "right"),
        (torch.ones(3), torch.ones(3).double(), "", "right"),
        (torch.ones(3), torch.ones(()).double(), "", "left"),
        (torch.ones(2, 1), torch.ones(1, 3), "", "borrowed"),
        (torch.ones(3).half(), torch.ones(3).bfloat16(), "", "borrowed"),
        (torch.ones(2, 3), torch.ones(2, 3), "lhs rhs", "borrowed"),
    ],
)
def test_binary_ops_reuse_the_left_then_the_right(lhs, rhs, shared, expected):
    handles = {"lhs": OwnedTensor.new(lhs * 3), "rhs": OwnedTensor.new(rhs)}
    witnesses = {name: handles[name].clone() for name in shared.split()}
    result, ran = subtract(**handles)
    assert ran == expected
    torch.testing.assert_close(result.tensor, lhs * 3 - rhs)
    assert result.can_mut()
    for name, witness in witnesses.items():
        assert torch.equal(witness.tensor, {"lhs": lhs * 3, "rhs": rhs}[name])
    for handle in handles.values():
        with pytest.raises(SpecError, match="consumed by binary_ops_tensor"):
            handle.can_mut()


@pytest.mark.parametrize(
    "use",
    [
        *(lambda h, name=name: getattr(h, name) for name in ("tensor", "dtype", "shape", "rank", "scheme")),
        OwnedTensor.clone,
        OwnedTensor.can_mut,
        negate,
        lambda h: h.mut_ops(torch.Tensor.neg_),
        lambda h: h == h,
        lambda h: OwnedTensor.from_existing(torch.ones(1), h),
        lambda h: OwnedTensor.partial(torch.ones(1), h),
        lambda h: subtract(OwnedTensor.from_data([1.0]), h),
    ],
)
def test_a_consumed_handle_raises(use):
    handle = OwnedTensor.from_data([1.0])
    negate(handle)
    assert "consumed" in repr(handle)
    with pytest.raises(SpecError, match="consumed by unary_ops"):
        use(handle)


def test_a_call_that_writes_nothing_loses_nothing():
    lhs, rhs = OwnedTensor.from_data([1.0, 2.0]), OwnedTensor.from_data([1.0, 2.0, 3.0])
    with pytest.raises(RuntimeError, match="must match"):
        subtract(lhs, rhs)
    with pytest.raises(SpecError, match="clone"):
        subtract(lhs, lhs)
    with pytest.raises(SpecError, match="expected an OwnedTensor"):
        subtract(lhs, torch.ones(2))
    assert lhs.can_mut()
    assert rhs.can_mut()


def test_gradients_flow():
    weight = torch.tensor([2.0], requires_grad=True)
    handle = OwnedTensor.new(weight).unary_ops(torch.Tensor.exp_, torch.exp)
    assert not handle.can_mut()
    result, _ = subtract(OwnedTensor.from_data([1.0]), negate(handle))
    result.tensor.backward()
    assert weight.grad == weight.exp()


STEPS = st.sampled_from(["clone", "slice", "negate", "subtract", "drop"])


@given(st.lists(st.tuples(STEPS, st.integers(0, 9), st.integers(0, 9))))
def test_handles_behave_as_independent_values(steps):
    pairs = [(OwnedTensor.from_data([1.0, 2.0]), torch.tensor([1.0, 2.0]))]
    for step, i, j in steps:
        handle, value = pairs.pop(i % len(pairs))
        if step == "clone":
            pairs += [(handle, value), (handle.clone(), value)]
        elif step == "slice":
            pairs += [(handle, value), (OwnedTensor.partial(handle.tensor[-1:], handle), value[-1:])]
        elif step == "subtract" and pairs:
            other, other_value = pairs.pop(j % len(pairs))
            pairs.append((subtract(handle, other)[0], value - other_value))
        elif step != "drop" or not pairs:
            pairs.append((negate(handle), -value))
        assert all(torch.equal(handle.tensor, value) for handle, value in pairs)
