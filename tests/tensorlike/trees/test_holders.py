"""`can_mut` and what autograd keeps through Python, which torch's own counts do not show."""

import functools
import runpy
import textwrap
import types

import pytest
import torch
import torch._dynamo
from torch import fx, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fx_passes
import tensorlike as tl
from tensorlike._trees.references import _callers_keep_arguments
from tensorlike.storage import OwnedTensor, assert_can_mut, can_mut


def packed(pack, unpack):
    def loss(weight, x):
        with saved_tensors_hooks(pack, unpack):
            return weight * x

    return loss


def offloaded(weight, x):
    with save_on_cpu():
        return weight * x


class Shelf:
    def __init__(self):
        self.items = []

    def put(self, tensor):
        self.items.append(tensor)
        return len(self.items) - 1

    def take(self, index):
        return self.items[index]


def shelved(weight, x):
    shelf = Shelf()
    return packed(shelf.put, shelf.take)(weight, x)


def packed_afterwards(weight, x):
    product = weight * x
    product.grad_fn._raw_saved_other.register_hooks(lambda t: t, lambda t: t)
    return product


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, batch):
        ctx.batch = batch
        return weight * batch["x"]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.batch["x"], None


class Remember(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.x = x
        return weight * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x, None


def hooked(weight, x):
    result = weight * 1
    result.register_hook(lambda gradient: gradient * x)
    return result + 0


def hooked_node(weight, x):
    result = weight * 1
    result.grad_fn.register_prehook(functools.partial(lambda by, gradients: (gradients[0] * by,), x))
    return result


KEEPERS = {
    "save_on_cpu": offloaded,
    "identity": packed(lambda t: t, lambda t: t),
    "wrapped": packed(lambda t: types.SimpleNamespace(t=t), lambda box: box.t),
    "storage": packed(lambda t: t.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
    "shelved": shelved,
    "afterwards": packed_afterwards,
    "ctx": Remember.apply,
    "ctx with a dict": lambda weight, x: Scale.apply(weight, {"x": x}),
    "hook": hooked,
    "node hook": hooked_node,
    "reentrant": lambda weight, x: checkpoint(lambda w: w * x, weight, use_reentrant=True),
    "checkpoint": lambda weight, x: checkpoint(torch.mul, weight, x, use_reentrant=False),
    "checkpoint in a list": lambda weight, x: checkpoint(
        lambda w, xs: w * xs[0], weight, [x], use_reentrant=False
    ),
    "checkpoint keyword": lambda weight, x: checkpoint(torch.mul, weight, other=x, use_reentrant=False),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_not_until_autograd_lets_go(keep):
    weight, x = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    result = keep(weight, x)
    assert not can_mut(x)
    with pytest.raises(tl.GuardError, match="cannot be overwritten"):
        assert_can_mut(x)
    OwnedTensor.new(x, copy=False).unary_ops(torch.Tensor.zero_, torch.zeros_like)
    result.sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]
    del result
    assert can_mut(x)


class Guarded(nn.Module):
    def forward(self, x, scale=1):
        return assert_can_mut(x) * scale


def with_a_hook():
    module = Guarded()
    module.register_forward_hook(lambda *_: None)
    return module


CALLS = {
    "plain": lambda module, x: module(x),
    "keyword": lambda module, x: module(x=x),
    "beside a keyword": lambda module, x: module(x, scale=1),
    "passed on": lambda module, x: (lambda *args: module(*args))(x),
    "repacked": lambda module, x: (lambda *args: type(module).forward(module, *args))(x),
    "forward": lambda module, x: module.forward(x),
    "no_grad": lambda module, x: torch.no_grad()(module.forward)(x),
}
MODULES = {
    "eager": Guarded,
    "hooked": with_a_hook,
    "stock": lambda: fx.symbolic_trace(Guarded()),
    "ours": lambda: fx_passes.trace(Guarded(), (torch.ones(3), 1)),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
@pytest.mark.parametrize("hook", [None, False], ids=["as it is", "with dynamo's hook"])
def test_the_call_of_a_module_hides_no_keeper_and_counts_as_none(make, hook):
    """A hook on Python's frames changes which references a call holds."""
    before = torch._C._dynamo.eval_frame.set_eval_frame(hook)
    try:
        call_in_every_way(make)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(before)


def call_in_every_way(make):
    with tl.set_level("off"):
        module = make()
    for call in CALLS.values():
        weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
        call(module, x)
        result = KEEPERS["identity"](weight, x)
        with pytest.raises(tl.GuardError, match="autograd may still need it"):
            call(module, x)
        del result


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        self.answer = can_mut(self.scale)
        return (x + self.scale).sin()


def test_a_holder_counts_only_while_autograd_has_it():
    weight, batch = torch.ones(3, requires_grad=True), {"x": torch.ones(3)}
    model = nn.Sequential(Scaler())
    model(weight.detach())
    assert model[0].answer and can_mut(batch["x"])
    results = [Scale.apply(weight, batch), checkpoint(model, weight, use_reentrant=False)]
    assert not can_mut(batch["x"]) and not can_mut(model[0].scale)
    del results
    assert can_mut(batch["x"]) and can_mut(model[0].scale)


def test_a_variable_that_a_closure_shares():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    assert can_mut(x)
    handle = weight.register_hook(lambda gradient: gradient * x)
    assert not can_mut(x)
    handle.remove()
    assert can_mut(x)


def test_a_global_that_a_hook_reads(tmp_path):
    source = textwrap.dedent("""
        import torch
        from tensorlike.storage import can_mut

        weight, x, other = torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(3)
        answers = [can_mut(x)]
        weight.register_hook(lambda gradient: gradient * x)
        answers.append(can_mut(x))
        answers.append(can_mut(other))
    """)
    (tmp_path / "script.py").write_text(source)
    exec(source, cell := {})
    assert runpy.run_path(str(tmp_path / "script.py"))["answers"] == cell["answers"] == [True, False, True]


def test_a_second_name_and_a_storage_object():
    x = torch.ones(3)
    same = x.contiguous()
    with pytest.raises(tl.GuardError, match="another variable"):
        assert_can_mut(same)
    del same
    for get in (torch.Tensor.untyped_storage, torch.Tensor._typed_storage):
        storage = get(x)
        assert not can_mut(x)
        del storage
        assert can_mut(x)


def test_asking_keeps_nothing_alive_and_leaves_locals_whole():
    x, y = torch.ones(3), torch.ones(3)
    row = y[0]
    assert can_mut(x)
    del row
    assert can_mut(y)
    del y
    seen = locals()
    can_mut(x)
    assert seen["x"] is x


def handed_on(x, is_wanted=True):
    return is_wanted and can_mut(x if is_wanted else None)


def renamed(x):
    y = x
    del x
    return can_mut(y)


def assigned(x):
    x = x.contiguous()
    return can_mut(x)


@pytest.mark.parametrize(
    "ask", [handed_on, renamed, assigned, lambda x: handed_on(x=x), lambda x: renamed(x)]
)
def test_an_argument_that_is_lent_hides_no_keeper(ask):
    """From Python 3.14 on, a variable that is passed to a function may gain no reference there."""
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    result = KEEPERS["identity"](weight, x)
    assert not ask(x)
    del result
    is_fresh = ask(torch.ones(3))
    assert is_fresh or _callers_keep_arguments()  # as they do once dynamo has hooked Python's frames
    assert handed_on(x)
