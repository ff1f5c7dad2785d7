"""`strict_broadcasting` rejects `[B]` against `[B, 1]` at the user's line, however the code is run."""

import contextlib
import inspect
import itertools
import operator
import threading
from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, Normal
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, SpecError
from tests.fx_passes.lowering.forms import quiet_torchscript
from tests.fx_passes.passes.support import line_of, model, opaque, rejects
from tests.tensorlike.ways import WAYS, check_way

ones, ROW, COLUMN = torch.ones, torch.ones(3), torch.ones(3, 1)
TRACERS = {"stock": lambda f, _: torch.fx.symbolic_trace(f), "ours": fx_passes.trace}
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def td_error(q, target):
    with tl.strict_broadcasting():
        scaled = 0.99 * target * q.shape[0]
        return (q - scaled).sum()


def picked(index, table):
    with tl.strict_broadcasting():
        return table[torch.arange(table.shape[0]), index].sum()


@quiet_torchscript
@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_verdicts_of_eager(way):
    check_way(
        way,
        td_error,
        (ROW, ROW * 2),
        (COLUMN, ROW),
        f"sub expands both(.|\n)*:{line_of(td_error, 'q - scaled')} ",
    )
    check_way(way, picked, (ROW.long(), ones(3, 2)), (COLUMN.long(), ones(3, 2)), "indexing expands both")


@pytest.mark.parametrize(
    "operation",
    [
        *(
            operator.truediv,
            operator.lt,
            operator.pow,
            torch.maximum,
            torch.min,
            Tensor.mul,
            F.smooth_l1_loss,
        ),
        lambda a, b: a.bool() & b.bool(),
        lambda a, b: torch.add(a, other=b),
        lambda a, b: torch.where(a > 0, b, 0.0),
        lambda a, b: a.clamp(min=b),
        lambda a, b: a.masked_fill(b > 0, 0),
        lambda a, b: ones(3, 3).index_put_((a.long(), b.long()), b.sum()),
        *(torch.special.zeta, torch.special.legendre_polynomial_p, F.multilabel_soft_margin_loss),
    ],
)
def test_the_operations_that_broadcast(operation):
    strict = tl.strict_broadcasting(lambda a, b: operation(a, b))
    tracers = [TRACERS["ours"]] + [TRACERS["stock"]] * (operation is not Tensor.mul)
    for run in (strict, *(trace(strict, (ROW, ROW)) for trace in tracers)):
        run(ROW, ROW), run(COLUMN, COLUMN.t())
        rejects(run, COLUMN, ROW, match="test_strict_broadcasting.py")


@pytest.mark.parametrize("rows", [range(3), [0, 1, 2], np.arange(3)], ids=type)
def test_an_index_that_is_no_tensor(rows):
    strict = tl.strict_broadcasting(lambda q, action: q[rows, action])
    for run in (strict, fx_passes.trace(strict, (ones(3, 2), ROW.long()))):
        assert run(ones(3, 2), ROW.long()).shape == (3,)
        rejects(run, ones(3, 2), COLUMN.long(), match="indexing expands both")


def test_shapes_that_do_not_broadcast_get_the_error_of_torch():
    with pytest.raises(RuntimeError, match="must match"), tl.strict_broadcasting():
        ones(5, 1, 3) - ones(4, 2)


def test_a_compiled_block_ends_where_it_is_written():
    def broken(a, b):
        with tl.strict_broadcasting():
            torch._dynamo.graph_break()
            tl.assert_finite(b * 2)
        return a - b

    compiled = torch.compile(broken, backend="eager")
    assert compiled(COLUMN, ROW).shape == (3, 3)
    rejects(compiled, ROW, ROW * torch.nan)
    assert (COLUMN - ROW).shape == (3, 3)


def test_a_compiled_checkpoint_is_watched():
    def recomputed(a, b):
        with tl.strict_broadcasting():
            return checkpoint(lambda a, b: a - b, a, b, use_reentrant=False)

    assert torch.compile(recomputed, backend="eager", fullgraph=True)(ROW, ROW).shape == (3,)
    rejects(torch.compile(recomputed, backend="eager"), COLUMN, ROW, match="sub expands both")


def test_the_rule_for_all_small_shapes():
    strict = tl.strict_broadcasting(lambda a, b: a + b)
    lowered = fx_passes.lower_guards(torch.fx.symbolic_trace(strict))
    shapes = [shape for rank in range(4) for shape in itertools.product((0, 1, 2), repeat=rank)]
    for a, b in itertools.product(map(ones, shapes), repeat=2):
        with contextlib.suppress(RuntimeError):  # they do not broadcast at all
            is_wrong = a.ndim != b.ndim and (a + b).numel() > max(a.numel(), b.numel())
            for run in (strict, lowered):
                with pytest.raises(AssertionError) if is_wrong else contextlib.nullcontext():
                    run(a, b)


def test_what_is_meant_passes():
    mixture = MixtureSameFamily(Categorical(ones(4)), Normal(ones(4), 1.0))
    with tl.strict_broadcasting():
        torch.where(COLUMN > 0, ones(3, 2), ones(2))  # the result is the second operand's
        ones(3, 2, 2)[ROW > 0, COLUMN[:1].long()]
        Categorical(ones(4)).log_prob(ROW), Categorical(ones(3, 4)).log_prob(ones(5, 3))
        mixture.log_prob(ROW), COLUMN @ ones(1), torch.outer(ROW, ROW)


@pytest.mark.parametrize("make", [lambda x: Normal(x[:, 0], 1.0), Categorical], ids=["Normal", "Categorical"])
def test_a_column_of_actions_in_log_prob(make):
    strict = tl.strict_broadcasting(lambda x, action: make(x).log_prob(action))
    for run in (strict, fx_passes.trace(strict, (ones(3, 4), ones(3)))):
        run(ones(3, 4), ROW)
        rejects(run, ones(3, 4), COLUMN)
    rejects(strict, ones(3, 4), COLUMN, match=r"to \[3, 3\](.|\n)*test_strict_broadcasting.py")


@quiet_torchscript
@pytest.mark.parametrize("capture", [lambda f, example: make_fx(f)(*example), torch.jit.trace])
def test_graphs_of_operators_keep_it(capture):
    run = capture(tl.strict_broadcasting(lambda a, b: a - b), (ones(3, 2), ones(2)))
    run(ones(5, 4), ones(4))
    with pytest.raises((GuardError, RuntimeError), match="sub expands both"):
        run(COLUMN, ones(2))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_loss_layer_and_buffers(tracer):
    def forward(self, q, target):
        with tl.strict_broadcasting():
            return self.loss(q, target) + (self.first * self.second).sum()

    module = model(forward, loss=nn.MSELoss(), first=ones(2), second=ones(2))
    traced = TRACERS[tracer](module, (ROW, ROW))
    traced(ROW, ROW)
    rejects(traced, COLUMN, ROW, match=f"mse_loss expands both(.|\n)*:{line_of(forward, 'self.loss')} ")
    traced.first = ones(2, 1)
    rejects(traced, ROW, ROW, match="mul expands both")


def test_code_that_a_graph_keeps_whole_is_refused():
    leaf = model(lambda self, x: x - x.t())
    module = model(tl.strict_broadcasting(lambda self, x: self.leaf(x)), leaf=leaf)
    with pytest.raises(torch.fx.proxy.TraceError, match="cannot watch the broadcasting inside Model"):
        fx_passes.trace(module, (ROW,), leaves=[type(leaf)])
    with pytest.raises(SpecError, match="cannot watch the broadcasting inside _unseen"):
        torch.fx.symbolic_trace(tl.strict_broadcasting(lambda x: opaque(x)))


def test_an_autograd_function_is_refused_only_if_it_would_go_unwatched():
    def traced(forward):
        function = type("Own", (torch.autograd.Function,), {"forward": staticmethod(forward)})
        return fx_passes.trace(tl.strict_broadcasting(lambda a, b: function.apply(a, b)), (ROW, ROW))

    with pytest.raises(
        torch.fx.proxy.TraceError, match=r"cannot watch the broadcasting(.|\n)*put a block inside"
    ):
        traced(lambda ctx, a, b: a - b)
    assert traced(lambda ctx, a, b: a.round())(COLUMN, ROW).shape == (3, 1)
    rejects(traced(tl.strict_broadcasting(lambda ctx, a, b: a - b)), COLUMN, ROW, match="sub expands both")


@pytest.mark.parametrize("tracer", TRACERS)
def test_only_the_block_is_watched(tracer):
    def partly(a, b):
        with tl.strict_broadcasting(), tl.strict_broadcasting():
            a = a * a
        return a - b

    traced = TRACERS[tracer](partly, (COLUMN, ROW))
    assert traced(COLUMN, ROW).shape == partly(COLUMN, ROW).shape == (3, 3)


def test_a_block_ends_with_its_error_and_stays_in_its_thread():
    results = []
    with (
        pytest.raises(ValueError, match="my words"),
        tl.strict_broadcasting(message="my words", error=ValueError),
    ):
        thread = threading.Thread(target=lambda: results.append(COLUMN - ROW))
        thread.start(), thread.join()
        COLUMN - ROW
    with tl.strict_broadcasting(), tl.set_level("off"):
        results.append(COLUMN - ROW)
    assert [result.shape for result in (*results, COLUMN - ROW)] == [(3, 3)] * 3


def test_the_decorator_keeps_the_signature_and_stacks_with_checked():
    def forward(self, q: Annotated[Tensor, tl.Spec("n ...")], target: Tensor, *, scale: float = 2.0):
        return (q - target) * scale

    for decorated in (
        tl.checked(tl.strict_broadcasting()(forward)),
        tl.strict_broadcasting()(tl.checked(forward)),
    ):
        assert list(inspect.signature(decorated).parameters) == ["self", "q", "target", "scale"]
        for run in (model(decorated), torch.fx.symbolic_trace(model(decorated))):
            assert run(ROW * 2, ROW).tolist() == [2, 2, 2]
            rejects(run, COLUMN, ROW, match="expands both")
            rejects(run, ones(()), ROW, match="q: expected")


@pytest.mark.parametrize("target", [nn.Linear, lambda: (yield), "text"])
def test_what_cannot_be_decorated(target):
    with pytest.raises(SpecError, match="plain function"):
        tl.strict_broadcasting(target)


def test_known_shapes_prove_or_refute_it():
    def loss(q, target, bias, shape):
        dims = tl.Dims()
        dims.check(q, tl.Spec(shape, dtype=torch.float32)), dims.check(target, "batch"), dims.check(bias, "1")
        with tl.strict_broadcasting():
            return (q - target) * bias

    right, wrong = (torch.fx.symbolic_trace(loss, {"shape": shape}) for shape in ("batch", "batch 1"))
    assert len(fx_passes.optimize(right).meta["optimize"].proved) == 2
    with pytest.warns(UserWarning) as doubts:
        fx_passes.verify(wrong)
    assert "sub expands both f32[batch, 1] and" in str(doubts[0].message)
    lean = fx_passes.optimize(wrong)
    lean(ones(1, 1), ones(1), ones(1), "batch 1")
    rejects(lean, COLUMN, ROW, ones(1), "batch 1", match="sub expands both")
