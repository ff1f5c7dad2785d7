"""From Python 3.14 on, an unquoted annotation may name what comes later, or exists only for checkers."""

import dataclasses
import functools
import sys
from typing import TYPE_CHECKING, Annotated

import pytest
import torch
from torch import Tensor, nn

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec

if TYPE_CHECKING:
    from decimal import Context

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 14), reason="older Pythons evaluate annotations at once"
)
GOOD, BAD = torch.ones(2, 4), torch.ones(2, 5)


def passed_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def functions():
    width = 4

    @tl.checked
    def plain(x: Annotated[Tensor, Spec(("n", width))], context: Context | None = None) -> Tensor:
        return x

    @tl.checked
    def formatted(x: Annotated[Tensor, Spec(f"n {width}")], context: Context | None = None):
        return x

    @tl.checked
    @passed_on
    def decorated(x: Annotated[Tensor, Spec("n 4")], context: Context | None = None):
        return x

    @tl.checked
    class Layer(nn.Module):
        context: Context

        def forward(self, x: Annotated[Tensor, Spec("n 4")], other: Layer | None = None):
            return x

        def twin(self) -> Layer:
            return self

    @tl.checked
    @dataclasses.dataclass
    class Step:
        x: Annotated[Tensor, Spec("n 4")]
        before: Step | None = None

    return [plain, formatted, decorated, Layer(), lambda x: Step(x).x]


@pytest.mark.parametrize("index", range(5))
def test_the_specs_beside_a_late_name_hold(index):
    function = functions()[index]
    assert function(GOOD) is GOOD
    with pytest.raises(GuardError, match=r"expected \[n, 4\], got f32\[2, 5\]"):
        function(BAD)


@pytest.mark.parametrize("beside_an_f_string", [False, True])
def test_a_spec_may_be_defined_after_its_function(beside_an_f_string, monkeypatch):
    def plain(x: Annotated[Tensor, ROWS]):
        return x

    def formatted(x: Annotated[Tensor, ROWS]) -> Annotated[Tensor, Spec(f"n {'_'}")]:
        return x

    function = tl.checked(formatted if beside_an_f_string else plain)
    monkeypatch.setitem(globals(), "ROWS", Spec("n 4"))
    assert function(GOOD) is GOOD
    with pytest.raises(GuardError, match=r"expected \[n, 4\]"):
        function(BAD)


def test_a_schema_reads_a_class_with_a_late_name():
    @dataclasses.dataclass
    class Step:
        x: Annotated[Tensor, Spec("n 4")]
        context: Context | None = None

    assert [failure.kind for failure in tl.Schema.from_class(Step).failures(Step(BAD))] == ["shape"]


def test_a_model_with_a_late_name_traces():
    class Model(nn.Module):
        def forward(self, x: Annotated[Tensor, Spec("n 4")], context: Context | None = None) -> Tensor:
            return x + 1

    traced = fx_passes.trace(Model(), (GOOD,))
    assert torch.equal(fx_passes.optimize(traced)(GOOD), GOOD + 1)
