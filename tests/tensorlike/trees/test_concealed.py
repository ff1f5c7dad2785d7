"""Tensors in sets and unregistered classes are checked, or refused; never passed over."""

import types

import numpy as np
import pytest
import torch
from torch import fx, nn

import tensorlike as tl
from tensorlike.storage import assert_no_alias


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


def circular(held):
    holder = types.SimpleNamespace(inner=[held])
    holder.itself = holder
    return holder


HOLDERS = [lambda held: {held}, Slotted, circular, lambda held: torch.distributions.Normal(held, 1, False)]


@pytest.mark.parametrize("hold", HOLDERS)
def test_guards_look_inside(hold):
    x = torch.ones(2)
    assert_no_alias({"held": hold(x.clone())}, x)
    with pytest.raises(tl.GuardError, match=r"\.held\..* shares storage"):
        assert_no_alias({"held": hold(x[1:])}, x)
    tl.assert_all_finite([hold(x)])
    with pytest.raises(tl.GuardError, match="finite"):
        tl.assert_all_finite([hold(x / 0)])


@pytest.mark.parametrize("hold", HOLDERS)
def test_what_needs_a_structure_refuses(hold):
    tree = {"x": torch.ones(2), "held": hold(torch.ones(2))}
    with pytest.raises(tl.SpecError, match=r"tree\.held\..*passed over"):
        tl.TensorVisitorPlan(tree)
    with pytest.raises(tl.SpecError, match="passed over"):
        tl.assert_same_structure(tree, tree)


def test_a_plan_notices_a_tensor_that_turns_up_in_a_carried_value():
    tree = {"x": torch.ones(2), "settings": types.SimpleNamespace(rate=0.1)}
    plan = tl.TensorVisitorPlan(tree)
    assert plan.map(tree, torch.neg)["settings"] is tree["settings"]
    tree["settings"].rate = torch.ones(())
    with pytest.raises(tl.GuardError, match=r"tree\.settings\.rate: unexpected tensor"):
        plan.all_tensors(tree)


def test_a_plain_attribute_of_a_module_can_be_an_alias():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = nn.Identity(), nn.Identity()
            self.online.space = self.target.space = types.SimpleNamespace(low=np.zeros(2))
            self.online.mean, self.target.mean = torch.zeros(2), torch.zeros(2)

        def forward(self, x):
            assert_no_alias(self.online, x)
            return x

    pair = Pair()
    assert_no_alias(pair.online, pair.target)
    for module in (pair, fx.symbolic_trace(pair)):
        with pytest.raises(tl.GuardError, match=r"self\.online\.mean shares storage with x"):
            module(pair.online.mean[:1])


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its dynamo cannot list the attributes of an object")
def test_a_carried_value_does_not_stop_the_compiler():
    tree = {"x": torch.ones(2), "settings": types.SimpleNamespace(rate=0.1), "device": torch.device("cpu")}
    plan = tl.TensorVisitorPlan(tree)

    def step(tree):
        tl.assert_same_structure(tree, tree)
        return plan.map(tl.assert_all_finite(tree), torch.neg)["x"]

    assert torch.compile(step, fullgraph=True, backend="eager")(tree).tolist() == [-1, -1]
