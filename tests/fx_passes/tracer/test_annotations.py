import dataclasses
from typing import Annotated, NamedTuple, TypedDict

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from fx_passes import list_guards, trace
from fx_passes._sandbox.examples import example_from_annotations
from fx_passes.testing import assert_traceable
from tensorlike import GuardError, Spec, SpecError, checked

Rows = Annotated[Tensor, Spec("batch 3")]


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.shape, self.width = (2, 2), 5
        self.words, self.fc = nn.Embedding(2, 5), nn.Linear(5, 1)

    @checked
    def forward(
        self,
        state: Annotated[Tensor, Spec("batch {self.width}")],
        words: Int[Tensor, "batch length"],
        *,
        grid: Annotated[Tensor, Spec("batch *{self.shape}", low=1, high=2)],
        mask: Float[Tensor, "batch"] | None = None,
    ) -> Annotated[Tensor, Spec("batch")]:
        return self.fc(state + self.words(words).mean(1)).squeeze(1) * grid.log().mean((1, 2))


def test_a_checked_model_needs_no_example():
    model = Scorer()
    traced = trace(model)
    args, kwargs = (
        (torch.randn(9, 5), torch.ones(9, 7, dtype=torch.long)),
        {"grid": torch.ones(9, 2, 2) + 0.5},
    )
    torch.testing.assert_close(traced(*args, **kwargs), model(*args, **kwargs))
    with pytest.raises(GuardError, match="batch"):
        traced(args[0][:1], args[1], **kwargs)


def test_assumptions_on_the_arguments_stand_at_the_users_function():
    assert {guard.file for guard in list_guards(trace(Scorer()))} == {__file__}


def test_assert_traceable_needs_none_either():
    assert_traceable(Scorer())
    assert_traceable(Scorer(), tracer=trace)


@dataclasses.dataclass
class Step:
    obs: Rows
    discount: float = 0.5


class Pair(NamedTuple):
    step: Step
    reward: Annotated[Tensor, Spec("batch")]


class Keyed(TypedDict):
    obs: Rows


def test_containers_are_built():
    @checked
    def function(pair: Pair, keyed: Keyed, both: tuple[Rows, Rows]):
        return pair.step.obs * pair.step.discount + keyed["obs"] + both[1]

    (pair, keyed, both), kwargs = example_from_annotations(function)
    assert (type(pair), type(pair.step), list(keyed), len(both), kwargs) == (Pair, Step, ["obs"], 2, {})
    torch.testing.assert_close(trace(function)(pair, keyed, both), function(pair, keyed, both))


@checked
def unannotated(x: Rows, y): ...


@checked
def of_any_length(x: Rows, y: list[Rows]): ...


@checked
def sized_by_an_argument(y: Annotated[Tensor, Spec("{n}")], n: int): ...


@pytest.mark.parametrize("function", [unannotated, of_any_length, sized_by_an_argument, lambda y: y])
def test_annotations_that_do_not_suffice(function):
    with pytest.raises(SpecError, match=r"argument 'y'.*pass example inputs"):
        trace(function)


def test_a_model_without_arguments():
    assert trace(lambda: torch.ones(2))().tolist() == [1, 1]
