"""Guards under the stock tracer."""

import copy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest
import torch
from torch import Tensor, fx, nn, ones
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec
from tests.support import reloaded


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.linear(x).view(x.shape[0], -1) * y.T


class Guarded(Plain):
    @tl.checked
    def forward(self, x: Annotated[Tensor, Spec("n 3")], y: Annotated[Tensor, Spec("_ n")]) -> Tensor:
        tl.assert_dtype(y, x.dtype)
        tl.check(x.shape[0] < 9, "{} rows", x.shape[0], error=ValueError)
        tl.assert_shape(self.linear.weight, (2, x.shape[1]))
        hidden = tl.assert_is_tensor_like(self.linear(x))
        tl.Dims.current().check(hidden, "n 2")
        return hidden.view(x.shape[0], -1) * tl.assert_finite(y.T)


def assert_guards(module):
    assert module(ones(5, 3), ones(1, 5)).shape == (5, 2)
    for x, y, error, words in [
        (ones(5, 3), ones(1, 1), GuardError, "n is 5, set by x"),
        (ones(5, 3), ones(1, 5).double(), GuardError, "y: expected dtype f32"),
        (ones(9, 3), ones(1, 9), ValueError, "9 rows"),
        (ones(5, 3), ones(1, 5) / 0, GuardError, "y.T: expected finite"),
    ]:
        with pytest.raises(error, match=rf"(?s){words}.*test_symbolic_trace\.py:\d+ in .*forward"):
            module(x, y)


def without_dead_code(traced):
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


@pytest.mark.parametrize(
    "treat",
    [without_dead_code, copy.deepcopy, symbolic_trace, reloaded],
)
def test_guards_survive(treat):
    traced = symbolic_trace(Guarded())
    treated = without_dead_code(treat(treat(copy.deepcopy(traced))))
    assert_guards(treated)
    assert list(map(str, fx_passes.list_guards(treated))) == list(map(str, fx_passes.list_guards(traced)))


def test_guards_survive_in_a_process_that_never_saw_the_model(tmp_path):
    torch.save(symbolic_trace(Guarded()), tmp_path / "model.pt")
    program = """
import torch
model = torch.load("model.pt", weights_only=False)
model.graph.eliminate_dead_code()
model.recompile()
print(model(torch.ones(5, 3), torch.ones(1, 5)).shape)
model(torch.ones(5, 3), torch.ones(1, 1))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == "torch.Size([5, 2])"
    assert "GuardError: y: expected [_, n], got f32[1, 1]" in result.stderr
    assert "test_symbolic_trace.py" in result.stderr


def operations(traced):
    order = {node: index for index, node in enumerate(traced.graph.nodes)}
    return [(node.op, node.target, fx.map_arg((node.args, node.kwargs), order.get)) for node in order]


def test_stripping_gives_the_trace_of_the_unguarded_model():
    traced = symbolic_trace(Guarded())
    stripped, plain = fx_passes.strip_guards(traced), symbolic_trace(Plain())
    assert operations(stripped) == operations(plain)
    assert stripped.code == plain.code
    assert_guards(traced)


def test_list_guards():
    guards = fx_passes.list_guards(symbolic_trace(nn.Sequential(nn.Identity(), Finite())))
    assert [(guard.kind, guard.module, guard.specs, guard.assumed) for guard in guards] == [
        ("value", "1", (Spec(finite=True),), False)
    ]
    assert (guards[0].file, guards[0].line) == (__file__, Finite.forward.__code__.co_firstlineno + 1)


class Finite(nn.Module):
    def forward(self, x):
        return tl.assert_finite(x)


class OwnProxy(fx.Proxy):
    def marked(self):
        return self


class OwnTracer(fx.Tracer):
    def proxy(self, node):
        return OwnProxy(node, self)


def test_other_peoples_tracers_and_proxies():
    model = Guarded()
    assert_guards(fx.GraphModule(model, OwnTracer().trace(model)))
    graph = OwnTracer().trace(lambda x: tl.assert_rank(x, 2).marked())
    assert [node.op for node in graph.nodes] == ["placeholder", "call_function", "output"]


def test_a_graph_built_by_hand():
    graph = fx.Graph()
    x = fx.Proxy(graph.placeholder("x"))
    graph.output(tl.assert_rank(x, 1).node)
    with pytest.raises(GuardError):
        fx.GraphModule({}, graph)(ones(1, 1))


def test_concrete_args():
    def forward(x, width, mask):
        tl.assert_shape(mask, "n", optional=True)
        return tl.assert_shape(x, ("n", width))

    traced = symbolic_trace(forward, concrete_args={"width": 3, "mask": None})
    traced(ones(2, 3), 3, None)
    with pytest.raises(GuardError, match=r"expected \[n, 3\]"):
        traced(ones(2, 4), 3, None)


def test_attribute_proxies():
    def forward(batch):
        tl.assert_shape(batch.state, "n 3")
        return batch.state.sum() if batch.state.ndim == 2 else None

    traced = symbolic_trace(forward)
    assert traced(SimpleNamespace(state=ones(2, 3))) == 6
    with pytest.raises(GuardError, match=r"^batch\.state: "):
        traced(SimpleNamespace(state=ones(2, 4)))


def test_a_guard_on_a_buffer_is_recorded_with_or_without_a_proxy_beside_it():
    class Buffered(nn.Module):
        def __init__(self, mean):
            super().__init__()
            self.register_buffer("mean", mean)

        def forward(self, x):
            tl.assert_finite(self.mean)
            tl.assert_same_shape(self.mean, x)
            return x

    with pytest.raises(GuardError):
        symbolic_trace(Buffered(ones(2) / 0))(ones(2))
    traced = symbolic_trace(Buffered(ones(2)))
    assert len(fx_passes.list_guards(traced)) == 2
    with pytest.raises(GuardError):
        traced(ones(3))


def test_is_tensor_like_becomes_an_assumption():
    traced = symbolic_trace(lambda x: x * 2 if tl.is_tensor_like(x) else 0)
    assert traced(ones(())) == 2
    with tl.set_level("off"), pytest.raises(GuardError, match="assumed at"):
        fx_passes.strip_guards(traced)(3)


def test_scripting_a_graph_with_guards_names_the_remedy():
    with pytest.raises(tl.SpecError, match="lower_guards"):
        torch.jit.script(symbolic_trace(Guarded()))


def test_is_tracing():
    answers = [tl.is_tracing()]
    symbolic_trace(lambda x: answers.append(tl.is_tracing()))
    assert [*answers, tl.is_tracing()] == [False, True, False]


def test_a_message_that_froze_gets_a_warning():
    with pytest.warns(UserWarning, match="pass the values separately"):
        symbolic_trace(lambda x: tl.check(x.ndim == 2, f"got {x.shape}"))


def test_values_in_a_message():
    def forward(x):
        tl.check(x.ndim == 1, "{:tuple} {:list} {:.1f} in {}", x.shape, x.shape, x.sum(), Path("runs"))

    for run in (forward, reloaded(symbolic_trace(forward))):
        with pytest.raises(GuardError, match=r"^\(2, 3\) \[2, 3\] 6.0 in runs"):
            run(ones(2, 3))


def test_nodes_after_a_guard_know_their_line():
    (linear,) = symbolic_trace(Guarded()).graph.find_nodes(op="call_module")
    assert "hidden = tl.assert_is_tensor_like(self.linear(x))" in linear.stack_trace


def test_users_text_stays_text():
    text = "\"'\n)\\ {0} {x!r} é"
    traced = reloaded(symbolic_trace(lambda x: tl.assert_rank(x, 2, message=text)))
    with pytest.raises(GuardError) as caught:
        traced(ones(1))
    assert text in str(caught.value)
