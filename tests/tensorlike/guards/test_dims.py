"""Names that several checks share."""

import copy
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace

import tensorlike as tl
from tensorlike import Dims, GuardError, Spec, SpecError


def test_names_bind_and_can_be_read():
    dims = Dims(obs=8, image=(3, 4))
    dims.check(torch.ones(5, 8), "batch obs")
    dims.check(torch.ones(5, 2, 3, 4), Spec("batch 2 *image"))
    dims.check(torch.ones(6, 7, 9), "*lead {obs}+1")
    assert (dims["batch"], dims["obs"], dims["lead"]) == (5, 8, (6, 7))
    assert copy.deepcopy(dims)["lead"] == (6, 7)
    with pytest.raises(KeyError, match="no check has bound 'time'"):
        dims["time"]


def test_a_failed_check_binds_nothing():
    dims = Dims()
    with pytest.raises(GuardError):
        dims.check(torch.ones(2, 3), "n 4")
    dims.check(torch.ones(5), "n")
    assert dims["n"] == 5


@pytest.mark.parametrize("size", [2.0, True, "2", None])
def test_a_given_size_must_be_an_integer(size):
    with pytest.raises(SpecError, match="must be an integer"):
        Dims(n=size)


@tl.checked
def outer(x: Annotated[Tensor, Spec("n")], y, z):
    tl.assert_shape(y, "n")
    inner(y)
    Dims.current().check(z, "n")
    return x.new_zeros(Dims.current()["n"] + 1)


@tl.checked
def inner(x: Annotated[Tensor, Spec("n")]):
    pass


@pytest.mark.parametrize("prepare", [lambda function: function, symbolic_trace])
def test_only_dims_current_sees_the_names_of_a_checked_call(prepare):
    run = prepare(outer)
    assert run(torch.ones(2), torch.ones(7), torch.ones(2)).shape == (3,)
    with pytest.raises(GuardError, match="n is 2, set by x"):
        run(torch.ones(2), torch.ones(7), torch.ones(7))
    with pytest.raises(SpecError, match="needs a running @checked"):
        Dims.current()


def test_traced_sizes_can_be_given():
    def forward(x, y):
        dims = Dims(n=x.shape[0] * 2)
        return dims.check(y, "n *rest").reshape(dims["n"], -1), dims["rest"]

    traced = symbolic_trace(forward)
    assert traced(torch.ones(2), torch.ones(4, 5, 6))[1] == (5, 6)
    with pytest.raises(GuardError, match="n is 6"):
        traced(torch.ones(3), torch.ones(4, 5))


def test_dims_kept_on_a_module_outlive_a_trace():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.dims = Dims(width=3)

        def forward(self, x):
            return self.dims.check(x, "_ width")

    model = Keeps()
    for run in (symbolic_trace(model), symbolic_trace(model), model):
        run(torch.ones(2, 3))
        with pytest.raises(GuardError):
            run(torch.ones(2, 4))
