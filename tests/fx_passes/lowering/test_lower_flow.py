"""Branches and loops become each target's own, are pinned with a warning, or are refused with their line."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes import lower_guards
from tests.fx_passes.lowering.forms import (
    REJECTED,
    quiet_torchscript,
    reloaded,
    saved_program,
    saved_script,
    through_folder,
)

pytestmark = quiet_torchscript
SOME, NONE = torch.tensor([True, False, True]), torch.zeros(4, dtype=torch.bool)


def trace(model, *example, **options):
    return fx_passes.trace(model, example, **options)


def agree(module, model, *calls):
    for args in calls:
        assert_close(module(*copy.deepcopy(args)), model(*copy.deepcopy(args)))


class Memory(nn.Module):
    """Its state starts as None, and its guard runs once a step."""

    def __init__(self):
        super().__init__()
        self.cell, self.gain = nn.LSTMCell(3, 4), 0.5

    def forward(self, frames):
        state, outputs = None, []
        for t in range(frames.shape[1]):
            state = self.cell(tl.assert_finite(frames[:, t]) * self.gain, state)
            outputs.append(state[0])
        return torch.stack(outputs, dim=1)


def discounted(rewards):
    returns, ahead = torch.zeros_like(rewards), 0.0
    for t in reversed(range(len(rewards))):
        returns[t] = ahead = rewards[t] + 0.9 * ahead
    return returns


def prepended(rewards):
    returns, ahead = [], 0
    for reward in reversed(rewards):
        ahead = reward + 0.9 * ahead
        returns.insert(0, ahead)
    return torch.cat(returns)


def until_large(values):
    total, count = values.new_zeros(()), 0
    for value in values:
        if value < 0:
            continue
        if value > 5:
            break
        total += value
        count += 1
    return total, count


def shrunk(x):
    while x.abs().max() > 1:
        x = x / 3
    return x


def reset(hidden, done):
    hidden = hidden * 2
    if done.any():
        hidden[done] = 0
        tl.assert_in_range(hidden, low=0)
    return hidden + 1


def by_size(x):
    if len(x) == 1:
        x = x + 1
    return x * 2 if len(x) > 3 else x


def table(x):
    out = torch.zeros_like(x)
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            out[row, column] = x[row, column] * row + column
    return out


# The model, the options, the example, and other calls.
CASES = {
    "recurrent": (Memory(), {}, (randn(2, 4, 3),), (randn(3, 7, 3),), (randn(2, 1, 3),)),
    "discounted": (discounted, {}, (randn(5, 2),), (randn(1, 3),), (randn(9, 3),)),
    "prepended": (prepended, {}, (randn(5, 2),), (randn(1, 3),), (randn(9, 3),)),
    "break": (
        until_large,
        {},
        (torch.tensor([1.0, -2, 3, 9, 1]),),
        (torch.ones(3),),
        (torch.full((2,), 9.0),),
    ),
    "while": (shrunk, {}, (torch.full((3,), 4.0),), (torch.zeros(3),), (torch.full((2,), 900.0),)),
    "done": (reset, {"paths": "all"}, (torch.rand(3, 2), SOME), (torch.rand(4, 2), NONE)),
    "sizes": (by_size, {"paths": "all"}, (randn(3),), (randn(1),), (randn(0),), (randn(6),)),
    "nested": (table, {}, (randn(3, 4),), (randn(2, 5),), (randn(4, 1),)),
}


@pytest.mark.filterwarnings("error:.*pins")
@pytest.mark.parametrize("name", CASES)
def test_saved_and_scripted_modules_serve_every_path(name, tmp_path):
    model, options, *calls = CASES[name]
    traced = trace(model, *calls[0], **options)
    forms = [reloaded(traced), saved_script(traced)]
    for target in ("fx", "script", "export") if name == "recurrent" else ():
        forms += [lowered := lower_guards(traced, target), pickle.loads(pickle.dumps(lowered))]
        forms.append(through_folder(lowered, tmp_path / target))
    for module in forms:
        agree(module, model, *calls)


@pytest.mark.filterwarnings("error:.*pins")
@pytest.mark.parametrize("name", ["recurrent", "sizes"])
def test_exported_programs_serve_every_path(name):
    model, options, *calls = CASES[name]
    agree(saved_program(trace(model, *calls[0], **options), *calls[0]), model, *calls)


@pytest.mark.filterwarnings("error:.*pins")
def test_onnxruntime_serves_both_sides():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, options, *calls = CASES["done"]
    free = [dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in calls[0]]
    lowered = lower_guards(trace(model, *calls[0], **options), "onnx")
    program = torch.onnx.export(lowered, calls[0], dynamic_shapes=free, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*args):
        inputs = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
        return torch.from_numpy(session.run(None, inputs)[0])

    agree(run, model, *calls)
    agree(run, model, (-torch.ones(4, 2), NONE))
    with pytest.raises(Exception, match="expected values"):
        run(-torch.ones(3, 2), SOME)


def test_a_saved_module_names_nothing_of_this_library():
    saved = pickle.dumps(lower_guards(trace(Memory(), randn(2, 4, 3))))
    assert b"fx_passes._" not in saved
    assert b"tensorlike." not in saved


def test_a_loop_without_a_round():
    traced = trace(discounted, randn(5, 2))
    for module in (reloaded(traced), saved_script(traced)):
        assert module(randn(0, 2)).shape == (0, 2)


@pytest.mark.parametrize("form", [reloaded, saved_script, lambda t: saved_program(t, torch.rand(3, 2), SOME)])
def test_a_guard_runs_only_on_its_path(form):
    module = form(trace(reset, torch.rand(3, 2), SOME, paths="all"))
    agree(module, reset, (-torch.ones(4, 2), NONE))
    with pytest.raises(REJECTED, match="expected values"):
        module(-torch.ones(3, 2), SOME)


def test_each_side_has_its_own_guards():
    def either(x, other):
        return tl.assert_shape(other, "n") + 1 if x.sum() > 0 else tl.assert_finite(other) * 2

    lowered = lower_guards(trace(either, torch.ones(2), torch.ones(2), paths="all"))
    assert lowered(-torch.ones(2), torch.ones(2, 2)).shape == (2, 2)
    with pytest.raises(AssertionError, match="expected finite"):
        lowered(-torch.ones(2), torch.full((2,), torch.inf))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def forward(self, state, mask=None, temperature=None):
        is_single = state.dim() == 1
        logits = self.head(state.unsqueeze(0) if is_single else state)
        if mask is not None:
            logits = logits.masked_fill(tl.assert_dtype(mask, torch.bool), -9.0)
        if temperature is not None:
            logits = logits / temperature
        return logits.squeeze(0) if is_single else logits


MASKED_CALLS = [(randn(4, 3),), (randn(3),), (randn(2, 3), SOME), (randn(2, 3), None, 0.5)]


@pytest.mark.parametrize(
    "form", [reloaded, saved_script, lambda traced: torch.compile(traced, fullgraph=True, backend="eager")]
)
def test_optional_arguments_and_one_observation_or_a_batch(form):
    model = Masked()
    agree(form(trace(model, *MASKED_CALLS[0], also=MASKED_CALLS[1:])), model, *MASKED_CALLS)


def test_an_exported_program_rejects_the_rank_of_another_path():
    traced = trace(Masked(), randn(3), also=[(randn(4, 3),)])
    program = torch.export.export(lower_guards(traced, "export"), (randn(3),)).module()
    with pytest.raises(REJECTED):
        program(randn(3, 3))


def test_gradients_through_an_exported_loop():
    def decayed(x):
        total = torch.zeros(())  # which requires no gradient yet
        for value in x:
            total = total / 2 + value
        return total

    program, x = saved_program(trace(decayed, randn(3)), randn(3)), randn(4, requires_grad=True)
    assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (program, decayed)))


def test_conditions_on_values_compile_whole_once_lowered():
    model, options, *calls = CASES["done"]
    lowered = lower_guards(trace(model, *calls[0], **options), "export")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        agree(torch.compile(lowered, fullgraph=True, backend="eager"), model, *calls[:2])


def test_a_loop_over_a_size_compiles_whole():
    agree(
        torch.compile(trace(discounted, randn(4)), fullgraph=True, backend="eager"), discounted, (randn(3),)
    )


def doubling(x):
    while x.sum() < 10:
        x = torch.cat([x, x[-1:] * 2])
    return x


def one_tensor_many_times(x):
    total, seen = x[0].clone(), []
    for row in x:
        seen.append(total.add_(row))
    return torch.stack(seen)


def changed_afterwards(x):
    kept = x * 1
    picked = kept
    for row in x:
        picked = kept if row.sum() > 0 else kept * 2
    picked.add_(1)
    return kept


@pytest.mark.parametrize(
    ("model", "example", "other"),
    [
        (doubling, torch.ones(2), torch.full((2,), 4.0)),
        (one_tensor_many_times, randn(3, 2), randn(4, 2)),
        (changed_afterwards, torch.tensor([[-1.0, -1], [1, 1]]), -torch.ones(2, 2)),
    ],
)
def test_export_pins_what_its_operators_cannot_express(model, example, other):
    with pytest.warns(UserWarning, match="export pins this") as caught:
        program = saved_program(trace(model, example), example)
    assert {each.filename for each in caught if "pins" in str(each.message)} == {__file__}
    agree(program, model, (example,))
    with pytest.raises(REJECTED):
        program(other)


def test_export_refuses_a_branch_that_it_cannot_express():
    def ragged(x):
        return x.sum() if x.sum() > 0 else x

    with pytest.raises(tl.SpecError, match=r'(?s)test_lower_flow.py:\d+ in .*ragged.*paths="flat"'):
        saved_program(trace(ragged, torch.ones(2), paths="all"), torch.ones(2))


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        for row in x:
            self.log.append(row.sum())
        return x * max([row.sum().item() for row in x])


@pytest.mark.parametrize("form", [saved_script, lambda traced: saved_program(traced, randn(3, 2))])
def test_a_loop_that_cannot_be_lowered_is_unrolled_and_pinned(form):
    with pytest.warns(UserWarning, match="pins each loop.*(TorchScript says|max of a list)"):
        module = form(trace(model := Logging(), randn(3, 2)))
    assert model.log == []
    agree(module, model, (randn(3, 2),))
    with pytest.raises(REJECTED):
        module(randn(4, 2))


def explore(x):
    return x + 1 if random.random() < 0.5 else x


def test_only_python_draws():
    traced = trace(explore, torch.zeros(1))
    results = []
    for module in (reloaded(traced), explore):
        random.seed(0)
        results.append([module(torch.zeros(1)).item() for _ in range(8)])
    assert results[0] == results[1]
    for target in ("script", "export"):
        with pytest.raises(tl.SpecError, match=r"(?s)random\.random; draw with torch.*test_lower_flow.py"):
            lower_guards(traced, target)


class WarmsUp(nn.Module):
    is_first = True

    def forward(self, x):
        if self.is_first:
            self.is_first = False
            return x * 0
        return x


def test_a_branch_on_state_that_forward_changes_is_refused_until_that_has_settled():
    traced = trace(WarmsUp(), torch.ones(2))
    with pytest.raises(tl.SpecError, match="would lose the assignment to 'is_first'"):
        lower_guards(traced)
    traced(torch.ones(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(reloaded(traced)(torch.ones(2)), torch.ones(2))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
        self.cache["sum"] = self.cache["sum"] + x if "sum" in self.cache else x
        return self.cache["sum"]


def test_a_store_that_changes_the_side_of_a_branch_is_refused():
    with pytest.raises(tl.SpecError, match="would lose the assignment to 'sum'"):
        lower_guards(trace(Remembers(), torch.ones(2)))


def test_torchscript_reads_a_list_backwards():
    def backwards(x):
        return torch.stack([row * 2 for row in x][::-1])

    agree(saved_script(trace(backwards, randn(3))), backwards, (randn(5),))


def test_torchscript_takes_an_index_that_is_only_dots():
    def whole(x):
        y = x.clone()
        y[...] = x[...] * 2
        return y

    agree(saved_script(trace(whole, randn(3))), whole, (randn(5),))


def test_inductor_gets_a_message_that_is_safe_in_its_code():
    graphs = []
    lowered = lower_guards(trace(lambda x: tl.assert_finite(x, message='a "b"\n\\') + 1, randn(2)), "export")
    torch.compile(lowered, fullgraph=True, backend=lambda module, _: graphs.append(module.graph) or module)(
        randn(2)
    )
    (message,) = [node.args[1] for node in graphs[0].nodes if "assert_async" in str(node.target)]
    assert "expected finite values" in message
    assert set(message).isdisjoint('"\n\\')


def test_torchscript_refuses_paths_of_different_types():
    def one_or_two(x):
        return (x, x) if x.sum() > 0 else x

    with pytest.raises(tl.SpecError, match=r"(?s)TorchScript says: Type mismatch.*test_lower_flow.py"):
        lower_guards(trace(one_or_two, torch.ones(2), paths="all"), "script")
    with pytest.raises(tl.SpecError, match="one type for scale, which may be Tensor or float"):
        lower_guards(trace(lambda x, scale: x * scale, randn(2), 0.5, also=[(randn(2), randn(2))]), "script")
