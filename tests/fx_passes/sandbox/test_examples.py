from typing import Annotated, NamedTuple

import pytest
import torch
from torch import Tensor

from fx_passes._sandbox.examples import example_from_annotations, example_tensors
from tensorlike import Spec, checked

Rows = Annotated[Tensor, Spec("batch 3")]


class Inner(NamedTuple):
    x: Rows


class Outer(NamedTuple):
    x: Rows
    inner: Inner


def test_a_record_whose_fields_are_among_anothers_gets_its_own_class():
    @checked
    def function(outer: Outer): ...

    (outer,), _ = example_from_annotations(function)
    assert (type(outer), type(outer.inner)) == (Outer, Inner)


@pytest.mark.parametrize("dtype", ["i64", "u8", "integer", "bool"])
def test_whole_numbers_without_rules_fit_any_table(dtype):
    (ids,) = example_tensors({"ids": Spec("200", dtype=dtype)}).values()
    assert set(ids.tolist()) == {0, 1}


def test_other_tensors_are_drawn_as_their_specs_say():
    tensors = example_tensors({"ids": Spec("9", dtype="i64", low=5, high=9), "z": Spec("9", dtype="c128")})
    assert tensors["ids"].min() >= 5 and tensors["z"].dtype == torch.complex128
