"""`@checked`, eagerly and under the stock tracer."""

import dataclasses
import inspect
import pickle
import typing
from typing import Annotated, NamedTuple, Optional

import cloudpickle
import jaxtyping
import numpy as np
import pytest
import torch
from jaxtyping import Bool, Float, Float32, Int, Shaped
from torch import Tensor, nn, ones
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tests.support import reloaded

N = Annotated[Tensor, Spec("n")]
ONE, TWO = ones(1), ones(2)


@dataclasses.dataclass
class Batch:
    state: Annotated[Tensor, Spec("n 3")]
    reward: N
    mask: Annotated[Tensor | None, Spec("n", dtype=torch.bool)] = None


class Step(NamedTuple):
    reward: N


class Observation(typing.TypedDict):
    reward: N


# An annotation, what it accepts beside a first argument of shape [2], and what it rejects there.
ANNOTATIONS = {
    "Spec": (N, [TWO], [ONE, None, np.ones(2), [TWO]]),
    "two Specs": (Annotated[N, "a note", Spec(low=0)], [TWO], [ONE, -TWO]),
    "Optional": (Optional[N], [TWO, None], [ONE]),  # noqa: UP045
    "inner None": (Annotated[Tensor | None, Spec("n")], [TWO, None], [ONE]),
    "union": (N | Annotated[Tensor, Spec("n n")] | float, [TWO, ones(2, 2), 1.5], [ONE, ones(2, 1)]),
    "list": (list[N], [[], [TWO, TWO]], [[TWO, ONE], TWO, None]),
    "tuple": (tuple[N, int, N], [(TWO, 1, TWO)], [(TWO, 1, ONE), (TWO, 1)]),
    "long tuple": (tuple[N, ...], [(), (TWO,) * 3], [(TWO, ONE)]),
    "dict": (dict[str, list[N | None]], [{"a": [TWO, None]}], [{"a": [ONE]}, [TWO]]),
    "dataclass": (Batch, [Batch(ones(2, 3), TWO)], [Batch(ones(1, 3), ONE), Batch(ones(2, 3), TWO, TWO)]),
    "named tuple": (Step, [Step(TWO)], [Step(ONE)]),
    "TypedDict": (Observation, [{"reward": TWO}], [{"reward": ONE}, {}]),
    "quoted": ("list[N]", [[TWO]], [[ONE]]),
    "Float": (Float[Tensor, "n"], [TWO, TWO.bfloat16()], [ONE, TWO.long(), np.ones(2)]),
    "Float32": (Float32[Tensor, "*b n+1"], [ones(3), ones(5, 3)], [TWO, ones(3).double()]),
    "Int": (Int[Tensor, "#n"], [TWO.long(), ONE.int()], [TWO.byte(), TWO]),
    "Bool": (Bool[Tensor, ""] | None, [torch.tensor(True), None], [TWO.bool()]),
    "Shaped": (Shaped[np.ndarray, "n"], [np.ones(2)], [np.ones(1), TWO]),
    "nested": (Float[Float[Tensor, "n"], "3"], [ones(3, 2)], [ones(2, 3)]),
    "braces": (Float[Tensor, "{first.ndim}+1"], [TWO], [ONE]),
}


@pytest.mark.parametrize("prepare", [lambda function: function, symbolic_trace])
@pytest.mark.parametrize(("annotation", "good", "bad"), ANNOTATIONS.values(), ids=list(ANNOTATIONS))
@pytest.mark.parametrize("position", ["argument", "result"])
def test_annotations(annotation, good, bad, prepare, position):
    def takes(first: N, second: annotation):
        return second

    def returns(first: N, second) -> annotation:
        return second

    run = prepare(tl.checked(takes if position == "argument" else returns))
    for value in good:
        assert run(TWO, value) is value
    for value in bad:
        with pytest.raises(GuardError, match="second" if position == "argument" else "result"):
            run(TWO, value)


class Everything(nn.Module):
    width = 2

    @tl.checked
    def forward(
        self, x: N, *more: N, scale: Annotated[Tensor, Spec("{self.width}")] = None, **named: N
    ) -> Float[Tensor, "n"]:
        """Doubles."""
        return x * 2


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Everything()

    def forward(self, x, second, third, scale):
        return self.child(x, second, scale=scale, third=third)


@pytest.mark.parametrize("prepare", [reloaded, symbolic_trace, lambda model: reloaded(symbolic_trace(model))])
def test_every_kind_of_parameter_in_a_child(prepare):
    run = prepare(Parent())
    assert run(ONE, ONE, ONE, None) == run(ONE, ONE, ONE, TWO) == 2
    for arguments, label in [
        ((ONE, TWO, ONE, None), r"more\[0\]"),
        ((ONE, ONE, TWO, None), r"named\['third'\]"),
        ((ONE, ONE, ONE, ONE), "scale"),
    ]:
        with pytest.raises(GuardError, match=f"^{label}: "):
            run(*arguments)


class Starred(nn.Module):
    @tl.checked
    def forward(self, x: N, *more: N, **named: N) -> N:
        return x * 2


class KeywordOnly(nn.Module):
    @tl.checked
    def forward(self, x: "Float[Tensor, 'n']", *, y: "N | None" = None, k: int = 2) -> N:
        return x * k


@pytest.mark.parametrize("prepare", [symbolic_trace, lambda model: reloaded(symbolic_trace(model))])
def test_every_kind_of_parameter_at_the_root(prepare):
    starred, keyword_only = prepare(Starred()), prepare(KeywordOnly())
    assert starred(ONE, ONE, other=ONE) == keyword_only(ONE, y=ONE, k=2) == 2
    for call in (
        lambda: starred(ONE, TWO),
        lambda: starred(ONE, z=TWO),
        lambda: keyword_only(ONE, y=TWO, k=1),
    ):
        with pytest.raises(GuardError):
            call()


def test_cloudpickle_saves_a_local_function_by_value():
    @tl.checked
    def function(x: N, y: N):
        return x + y

    copied = pickle.loads(cloudpickle.dumps(function))
    assert copied(ONE, ONE) == 2
    with pytest.raises(GuardError):
        copied(ONE, TWO)
    assert len(fx_passes.list_guards(fx_passes.trace(copied, (ONE, ONE)))) > 0


def test_the_signature_and_the_docstring_are_kept():
    parameters = inspect.signature(Everything.forward).parameters
    assert list(parameters) == ["self", "x", "more", "scale", "named"]
    assert parameters["x"].annotation == N
    assert (Everything.forward.__qualname__, Everything.forward.__doc__) == ("Everything.forward", "Doubles.")


def test_a_default_is_checked_too():
    @tl.checked
    def function(x: N, y: N = ONE):
        pass

    function(ONE)
    with pytest.raises(GuardError, match=r"^y: "):
        function(TWO)


def test_static_and_class_methods_and_properties():
    class Holder:
        @tl.checked
        @staticmethod
        def static(x: N): ...

        @classmethod
        @tl.checked
        def of_class(cls, x: N): ...

        @property
        @tl.checked
        def value(self) -> N:
            return ones(2, 2)

    for call in (
        lambda: Holder.static(ones(())),
        lambda: Holder().of_class(ones(())),
        lambda: Holder().value,
    ):
        with pytest.raises(GuardError):
            call()


def test_other_decorators_inside():
    @tl.checked
    @torch.no_grad()
    def function(x: N, *, y: N):
        return x + y

    assert not function(nn.Parameter(TWO), y=TWO).requires_grad
    with pytest.raises(GuardError):
        function(ONE, y=TWO)


POSTPONED = """
from __future__ import annotations

@tl.checked
def early(x: Later, y: Annotated[Tensor, Spec("n")]): ...

Later = Annotated[Tensor, Spec("n")]

@tl.checked
def hidden_spec(x: Annotated[Missing, Spec("n")]): ...

@tl.checked
def hidden_type(config: Missing, y: Later): ...
"""


def test_postponed_annotations():
    module = {"tl": tl, "Annotated": Annotated, "Tensor": Tensor, "Spec": Spec}
    exec(POSTPONED, module)
    module["early"](TWO, TWO)
    with pytest.raises(GuardError):
        module["early"](ONE, TWO)
    with pytest.raises(SpecError, match="cannot resolve"):
        module["hidden_spec"](ONE)
    with pytest.warns(UserWarning, match="'Missing'"), pytest.raises(GuardError):
        module["hidden_type"](None, ones(()))


@tl.checked
@dataclasses.dataclass(frozen=True)
class Transition:
    state: Annotated[Tensor, Spec("n {self.width}")]
    reward: Float[Tensor, "n"]
    width: int = 3


def test_a_dataclass_checks_each_instance():
    transition = Transition(ones(2, 3), TWO)
    assert reloaded(transition).width == 3
    with pytest.raises(GuardError, match=r"Transition\.reward: .*\n  n is 2, set by Transition\.state"):
        dataclasses.replace(transition, reward=ONE)
    traced = symbolic_trace(lambda state, reward: Transition(state, reward, 4).reward)
    traced(ones(2, 4), TWO)
    with pytest.raises(GuardError, match="is 4"):
        traced(ones(2, 3), TWO)


def test_two_records_may_differ_in_size():
    @tl.checked
    def merge(first: Batch, second: Batch):
        pass

    merge(Batch(ones(2, 3), TWO), Batch(ones(1, 3), ONE))
    with pytest.raises(GuardError):
        merge(Batch(ones(2, 3), TWO), Batch(ones(2, 3), ONE))


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Spec("n"), "bare Spec"),
        (Annotated[list[Tensor], Spec("n")], "describes one tensor"),
        (list[typing.Iterator[N]], "not inside"),
        (jaxtyping.PyTree[Float[Tensor, "n"]], "not inside"),
        (Annotated[Tensor, Spec("{width}")], "does not start with an argument"),
        (Float[Tensor, "{len(x)}"], "attribute path"),
    ],
)
def test_what_cannot_be_checked_is_refused_where_it_is_written(annotation, cause):
    def function(x: annotation):
        pass

    with pytest.raises(SpecError, match=cause):
        tl.checked(function)


def test_a_module_class_is_refused():
    with pytest.raises(SpecError, match="not a dataclass"):
        tl.checked(Parent)


@pytest.mark.parametrize("kind", ["Float", "Int", "UInt", "Integer", "Real", "Num", "Inexact", "BFloat16"])
def test_dtypes_mean_what_they_mean_to_jaxtyping(kind):
    annotation = getattr(jaxtyping, kind)[Tensor, "..."]

    @tl.checked
    def function(x: annotation):
        pass

    for dtype in (torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64, torch.complex64):
        x = ones(1, dtype=dtype)
        if isinstance(x, annotation):
            function(x)
        else:
            with pytest.raises(GuardError):
                function(x)
