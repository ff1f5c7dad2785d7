import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from fx_passes._graph import calls
from fx_passes._runtime.in_place import FORMS, in_place
from tensorlike.storage import shares_storage
from tests.fx_passes.writes import SHAPES, bits, tensors, writes


def arguments_for(form, dtype):
    """Operands long enough for the vectorised loop and its scalar tail."""
    x, y, z = ((torch.randn(3, 37) * 3).to(dtype) for _ in range(3))
    name = form.partition(".")[2]
    special = {
        "where": (x > 0, y, z),
        "masked_fill": (x, y > 0, 2),
        "threshold": (x, 1, 2),
        **dict.fromkeys(["lerp", "addcmul", "addcdiv"], (x, y, z)),
        **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], (x, 1)),
    }
    if name in special:
        return [special[name]]
    if FORMS[form].operands == 1 or name in ("abs", "neg", "invert"):
        return [(x,)]
    return [(x, y.abs() + 1), (x, y[0].abs() + 1), (x, 3), (x, 0.3), (3, x.abs() + 1), (0.3, x)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form):
    space, name = form.split(".")
    reused = 0
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32):
        for args in arguments_for(form, dtype):
            try:
                expected = getattr(calls.NAMESPACES[space], name)(*args)
            except (RuntimeError, TypeError):
                continue
            assert not any(shares_storage(expected, arg) for arg in args if isinstance(arg, torch.Tensor))
            for position in range(min(FORMS[form].operands, len(args))):
                copies = copy.deepcopy(args)
                result = in_place(form, (position,), *copies)
                assert bits(result) == bits(expected)
                reused += result is copies[position]
    assert reused


@pytest.mark.parametrize("kind", calls._ACTIVATIONS)
def test_every_activation_module(kind):
    options = {
        nn.Threshold: (0.1, 5.0),
        nn.Softplus: (2, 1),
        nn.Hardtanh: (-0.2, 0.3),
        nn.ELU: (2.0,),
        nn.CELU: (2.0,),
    }
    model = nn.Sequential(nn.Linear(4, 37), kind(*options.get(kind, ())))
    assert len(writes(model, torch.randn(3, 4) * 9)) == 1


@given(
    SHAPES.flatmap(lambda shape: st.tuples(tensors(shape), tensors(shape))),
    st.sampled_from([(0,), (1,), (0, 1)]),
)
@example((torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2), torch.randn(())), (0,))
@settings(max_examples=300)
def test_the_result_has_exactly_the_strides_of_a_new_one(pair, dead):
    x, y = pair
    assert bits(in_place("Tensor.mul", dead, *copy.deepcopy(pair))) == bits(x * y)
    assert bits(in_place("torch.relu", (0,), copy.deepcopy(x))) == bits(x.relu())
