"""`assert_detached` and `assert_requires_grad`, whose verdicts change with the gradient mode."""

import operator
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec
from tests.fx_passes.lowering.forms import REJECTED, quiet_torchscript
from tests.fx_passes.passes.support import guarded, model, rejects
from tests.tensorlike.ways import WAYS

ones = torch.ones


def attached():
    return ones(2, requires_grad=True)


def critic(guard):
    return model(lambda self, x, y: guard(self.layer(x)) + y, layer=nn.Linear(2, 2))


@quiet_torchscript
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_made_without_gradients_checks_once_they_are_on(way):
    with torch.no_grad():
        run = WAYS[way](critic(tl.assert_detached), (ones(2), ones(2)))
        run(ones(2), ones(2))
    with pytest.raises(REJECTED, match=r"detached|cannot have requires_grad"):
        run(ones(2), ones(2))


@quiet_torchscript
@pytest.mark.parametrize("way", [way for way in WAYS if way != "lowered and exported"])
def test_freezing_after_the_trace_is_noticed_wherever_gradients_are_on(way):
    run = WAYS[way](critic(tl.assert_requires_grad), (ones(2), ones(2)))
    run(ones(2), ones(2))
    for parameter in run.parameters():
        parameter.requires_grad = False
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            run(ones(2), ones(2))
    with pytest.raises(REJECTED, match="requires grad"):
        run(ones(2), ones(2))


def test_lowering_for_export_checks_the_example():
    module = critic(tl.assert_requires_grad).requires_grad_(False)
    lowered = fx_passes.lower_guards(torch.fx.symbolic_trace(module), "export")
    with pytest.raises(REJECTED, match="requires grad"):
        torch.export.export(lowered, (ones(2), ones(2)))


def test_inference_mode_is_off_whatever_is_enabled_inside():
    with torch.inference_mode(), torch.enable_grad():
        made = tl.assert_requires_grad(attached() * 2)
    with pytest.raises(GuardError, match="inference_mode"):
        tl.assert_requires_grad(made)


def test_a_parameter_is_not_detached_by_no_grad():
    with torch.no_grad(), pytest.raises(GuardError, match="a parameter"):
        tl.assert_detached(nn.Parameter(ones(2)))


def test_arrays_and_integers_have_no_gradient():
    for value in (np.ones(2), ones(2).long()):
        assert tl.assert_detached(value) is value
        with pytest.raises(GuardError, match="only torch's floating"):
            tl.assert_requires_grad(value)


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_hides_nothing(compiled):
    def mapped(guard):
        function = torch.vmap(lambda x: guard(x * 2) + 1)
        return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function

    torch.compiler.reset()
    mapped(tl.assert_requires_grad)(attached()), mapped(tl.assert_detached)(ones(2))
    with pytest.raises(REJECTED, match="detached"):
        mapped(tl.assert_detached)(attached())


def test_under_func_grad():
    assert (
        torch.func.grad(lambda x: (tl.assert_requires_grad(x) * tl.assert_detached(x.detach())).sum())(
            ones(1)
        )
        == 1
    )
    with pytest.raises(GuardError):
        torch.func.grad(lambda x: tl.assert_detached(x).sum())(ones(1))


def test_a_graph_of_operators_keeps_the_guard():
    graph = make_fx(lambda x: tl.assert_detached(x) + 1)(ones(2))
    rejects(graph, attached(), match="detached")


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, lambda f: fx_passes.trace(f, (attached(),))])
def test_a_guard_that_held_without_gradients_proves_and_moves_nothing(trace):
    def twice(x):
        with torch.no_grad():
            y = tl.assert_requires_grad(x) * 2
        return tl.assert_requires_grad(x) + y

    def inside(x):
        y = x + 1
        with torch.no_grad():
            return tl.assert_requires_grad(x) + y

    rejects(fx_passes.optimize(trace(twice)), ones(2), match="requires grad")
    for run in (trace(inside), fx_passes.optimize(trace(inside))):
        run(ones(2))


@pytest.mark.parametrize(
    "attach", [lambda x, w: x.add_(w), lambda x, w: x[:1].copy_(w[:1]), lambda x, w: x.requires_grad_()]
)
@pytest.mark.parametrize("start", [lambda x: x, lambda x: x.detach()])
def test_a_write_can_attach_a_tensor(start, attach):
    def leak(x, w):
        x = tl.assert_detached(start(x))
        attach(x, w)
        return tl.assert_detached(x)

    rejects(fx_passes.optimize(torch.fx.symbolic_trace(leak)), ones(2), attached(), match="detached")


def test_what_is_detached_by_construction_is_proved():
    def forward(self, x):
        tl.assert_detached(x)
        with torch.no_grad():
            target, view = self.layer(x) * 0.99, self.layer.bias[:1]
        cut = self.layer(x).detach()
        tl.assert_detached(x), tl.assert_detached(target), tl.assert_detached(cut)
        return tl.assert_detached(view)

    module = model(forward, layer=nn.Linear(2, 2).requires_grad_(False))
    lean = fx_passes.prove_guards(fx_passes.trace(module, (ones(2),)))
    assert [
        guard.description for guard in fx_passes.list_guards(lean) if "detached" in guard.description
    ] == [
        "x: [...] detached",
        "view: [...] detached",
    ]
    module.requires_grad_()
    rejects(lean, ones(2), match="view")


def test_a_guard_on_an_input_is_hoisted():
    traced = torch.fx.symbolic_trace(lambda x, y: y.exp() + tl.assert_detached(x))
    hoisted = fx_passes.hoist_guards(traced)
    assert guarded(hoisted) == ["x"] and len(hoisted.meta["hoist_guards"].hoisted) == 1


def test_the_stock_tracer_sees_another_models_parameter():
    other = nn.Linear(2, 2)
    rejects(
        torch.fx.symbolic_trace(lambda x: [tl.assert_detached(other.bias), x][1]), ones(2), match="detached"
    )


def test_annotations_and_schemas():
    @tl.checked
    def loss(
        q: Annotated[Tensor, Spec("n", requires_grad=True)],
        target: Annotated[Tensor, Spec("n", detached=True)],
    ):
        return (q - target).sum()

    loss(attached(), ones(2))
    rejects(loss, attached(), attached(), match="target: expected a detached")
    rejects(loss, ones(2), ones(2), match="q: expected a tensor that requires grad")
    schema = tl.Schema({"target": "[n] detached"})
    assert [failure.kind for failure in schema.failures({"target": attached()})] == ["gradient"]
    rejects(torch.fx.symbolic_trace(lambda batch: schema.validate(batch)["target"]), {"target": attached()})


@pytest.mark.parametrize(
    "same", [operator.iadd, operator.imul, torch.Tensor.add_, lambda x, _: +x, lambda x, _: x.float()]
)
def test_what_hands_its_operand_back_under_no_grad_is_not_proved(same):
    def update(x):
        with torch.no_grad():
            result = same(x, 1)
        return tl.assert_detached(result)

    rejects(fx_passes.optimize(fx_passes.trace(update, (ones(2),))), attached(), match="detached")


def test_a_loop_can_attach_what_was_detached_before_it():
    def accumulate(x, w):
        total = tl.assert_detached(x.detach())
        for _ in range(x.shape[0]):
            total = tl.assert_detached(total) + w
        return total

    lean = fx_passes.optimize(fx_passes.trace(accumulate, (ones(3), ones(1)), paths="all"))
    lean(ones(1), attached())
    rejects(lean, ones(2), attached(), match="total: expected a detached")
