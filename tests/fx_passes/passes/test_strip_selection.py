import functools
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace
from torch.fx.passes.infra.pass_manager import PassManager, pass_result_wrapper

import tensorlike as tl
from fx_passes import list_guards, lower_guards, reuse_storage, strip_guards, trace
from tensorlike import GuardError, Spec, SpecError

NAN = float("nan")


class Block(nn.Module):
    def forward(self, x):
        return tl.assert_finite(tl.assert_shape(x, "b 4"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Block(), nn.Linear(4, 4))
        self.body2 = Block()

    def forward(self, x):
        return self.body2(self.body(tl.assert_is_tensor_like(x)))


def remaining(traced):
    return [(guard.module, guard.kind) for guard in list_guards(traced)]


def test_by_kind():
    traced = symbolic_trace(Net())
    lean = strip_guards(traced, kind="value")
    assert remaining(lean) == [("", "type"), ("body.0", "metadata"), ("body2", "metadata")]
    assert len(lean.meta["strip_guards"]) == 2
    assert lean(torch.full((1, 4), NAN)).isnan().all()
    assert {kind for _, kind in remaining(strip_guards(traced, kind=["type", "metadata"]))} == {"value"}
    assert len(list_guards(traced)) == 5


def test_by_submodule_takes_whole_names_and_descendants():
    traced = symbolic_trace(Net())
    assert {module for module, _ in remaining(strip_guards(traced, module="body"))} == {"", "body2"}
    assert remaining(strip_guards(traced, module=("body", "body2"))) == [("", "type")]
    assert len(remaining(strip_guards(traced, module="body2", kind="value"))) == 4
    assert len(remaining(strip_guards(traced, module="body.1"))) == 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": "values"}, "no kind 'values'"),
        ({"module": "bod"}, "'body2'"),
        ({"module": Block()}, "as text"),
    ],
)
def test_a_wrong_selection_is_refused(options, words):
    with pytest.raises(SpecError, match=words):
        strip_guards(symbolic_trace(Net()), **options)


@tl.checked
def mixed(
    x: Annotated[Tensor, Spec("b 4", finite=True)], rest: list[Annotated[Tensor, Spec("b", low=0)]]
) -> Tensor:
    return x.reshape(tl.Dims.current()["b"], -1)


@pytest.mark.parametrize("kind", ["value", "metadata"])
def test_a_spec_of_both_kinds_loses_only_the_chosen_part(kind):
    lean = strip_guards(symbolic_trace(mixed), kind=kind)
    bad = {
        "value": [(torch.full((2, 4), NAN), []), (torch.ones(2, 4), [-torch.ones(2)])],
        "metadata": [(torch.ones(2, 5), []), (torch.ones(2, 4), [torch.ones(3)])],
    }
    for arguments in bad.pop(kind):
        assert len(lean(*arguments)) == 2
    for arguments in bad.popitem()[1]:
        with pytest.raises(GuardError):
            lean(*arguments)


def test_selection_spares_assumptions():
    def branch(x):
        return x + 1 if tl.assert_rank(x, 2).ndim == 2 else x

    traced = symbolic_trace(branch)
    assert [guard.assumed for guard in list_guards(strip_guards(traced, kind="metadata"))] == [True]
    assert list_guards(strip_guards(traced, kind="metadata", assumptions=True)) == []


class Modal(Net):
    def forward(self, x):
        return super().forward(x * 2 if self.training else x)


def test_a_graph_from_trace_is_stripped_in_both_modes():
    traced = trace(Modal(), (torch.ones(1, 4),))
    lean = strip_guards(traced, module="body")
    for mode in (True, False):
        assert {guard.module for guard in list_guards(lean.train(mode)) if not guard.assumed} == {"", "body2"}
        with pytest.raises(GuardError):
            lean(torch.full((1, 4), NAN))


def test_the_passes_for_deployment_fit_torchs_pass_manager():
    passes = [functools.partial(strip_guards, kind="value"), lower_guards, reuse_storage]
    manager = PassManager([pass_result_wrapper(lambda module, run=run: run(module)) for run in passes])
    result = manager(symbolic_trace(Net())).graph_module.requires_grad_(False)
    assert result(torch.full((1, 4), NAN)).isnan().all()
    with pytest.raises(AssertionError, match=r"expected \[b, 4\]"):
        result(torch.ones(4))
