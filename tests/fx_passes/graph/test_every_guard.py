"""Every pass handles or refuses every kind of guard node. A new kind fails here until it has a sample."""

import contextlib
import functools
import importlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import fx, nn

import fx_passes
import tensorlike as tl
from fx_passes._graph.guard_nodes import KINDS, VIEWS, view
from tensorlike._base.targets import NODE_TARGETS
from tensorlike.storage import assert_can_mut, assert_no_alias
from tests.fx_passes.passes.support import F32, model, stock

ROOT = Path(fx_passes.__file__).parent.parent
for file in [*ROOT.glob("tensorlike/**/*.py"), *ROOT.glob("fx_passes/**/*.py")]:
    if "@NodeTarget(" in file.read_text():  # some of these files load only on first use
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        importlib.import_module(name.removesuffix(".__init__"))
REGISTERED = sorted(target.__name__ for target, entry in NODE_TARGETS.items() if entry.is_guard)


class Sample(NamedTuple):
    """The guard rejects the `bad` arguments, while `spoiling` is in force."""

    traced: fx.GraphModule
    good: Callable[[], tuple]
    bad: Callable[[], tuple]
    spoiling: Callable = contextlib.nullcontext
    error: type = tl.GuardError


def ones(*shapes):
    return lambda: tuple(torch.ones(shape) for shape in shapes)


def guarding(guard, good, bad, **options):
    """The guard stands between operations, so that the passes have something to move it past."""

    def forward(self, x, y, other):
        before = torch.exp(other) + 1
        guard(x, y)
        return torch.neg(before)

    def with_other(arguments):
        return lambda: (*arguments(), torch.ones(2))

    return Sample(stock(forward), with_other(good), with_other(bad), **options)


def trees(first, second=(1.0,)):
    return lambda: ({"a": torch.tensor(first)}, {"a": torch.tensor(second)})


def updating():
    plan = tl.TensorVisitorPlan([torch.ones(2), torch.ones(2)])
    return guarding(
        lambda x, y: plan.map_tensors([x, y], [y, x], lambda a, b, _: a * 1),
        ones(2, 2),
        lambda: ones(2)() * 2,
        error=tl.SpecError,
    )


def proved():
    def forward(self, x):
        return tl.assert_dtype(self.layer(tl.assert_matches(x, F32)), torch.float32)

    traced = fx_passes.prove_guards(stock(forward, layer=nn.Linear(4, 4)))
    return Sample(traced, ones((3, 4)), ones((3, 4)), lambda: torch.autocast("cpu"))


def reusing():
    traced = fx_passes.reuse_storage(stock(lambda self, x: torch.exp(x)))
    return Sample(traced, ones(2), lambda: (torch.ones(2, requires_grad=True),), torch.enable_grad)


def watching():
    module = model(lambda self, x: torch.neg(torch.exp(x)) if self.mode == "on" else x, mode="on")

    @contextlib.contextmanager
    def switched():
        module.mode = "off"
        yield
        module.mode = "on"

    return Sample(fx_passes.trace(module, ones(2)()), ones(2), ones(2), switched)


SAMPLES = {
    "match": lambda: guarding(lambda x, y: tl.assert_shape(x, "n 2"), ones((3, 2), 1), ones((3, 4), 1)),
    "match_options": lambda: guarding(
        lambda x, y: tl.assert_dtype(x, y.dtype), ones(1, 1), lambda: (torch.ones(1), torch.ones(1).long())
    ),
    "require": lambda: guarding(lambda x, y: tl.check(x.shape[0] > 1, "too few"), ones(2, 1), ones(1, 1)),
    "has_type": lambda: guarding(
        lambda x, y: tl.assert_not_none(x), ones(1, 1), lambda: (None, torch.ones(1))
    ),
    "broadcasts": lambda: guarding(tl.strict_broadcasting(lambda x, y: x - y), ones(2, 2), ones((2, 1), 2)),
    "distribution_shapes": lambda: guarding(
        lambda x, y: tl.assert_distribution(torch.distributions.Normal(x, y, validate_args=False), "n"),
        ones(2, 2),
        ones((2, 3), 3),
    ),
    "mutable": lambda: guarding(
        lambda x, y: assert_can_mut(x.float()),
        lambda: (torch.arange(2), None),
        lambda: (torch.ones(1).expand(2), None),
    ),
    "no_alias": lambda: guarding(lambda x, y: assert_no_alias(x, y), ones(2, 2), lambda: ones(2)() * 2),
    "same_structure": lambda: guarding(
        lambda x, y: tl.assert_same_structure(x, y), trees([1.0]), trees([1.0, 2.0])
    ),
    "all_finite": lambda: guarding(lambda x, y: tl.assert_all_finite(x), trees([1.0]), trees([torch.nan])),
    "has_entries": lambda: guarding(
        lambda x, y: tl.Schema({"a": "[n]"}).validate(x), trees([1.0]), lambda: ({}, {})
    ),
    "writable": updating,
    "premises": proved,
    "no_gradients": reusing,
    "unchanged": watching,
}


@pytest.fixture(params=REGISTERED)
def kind(request):
    return request.param


@pytest.fixture
def sample(kind):
    return SAMPLES[kind]()


def listed(traced, kind):
    return [guard for guard in fx_passes.list_guards(traced) if guard.node.target.__name__ == kind]


@torch.no_grad()
def check_accepts(module, sample):
    torch.testing.assert_close(module(*sample.good()), sample.traced(*sample.good()), rtol=0, atol=0)


@torch.no_grad()
def check_rejects(module, sample, error):
    with sample.spoiling(), pytest.raises(error) as caught:
        module(*sample.bad())
    return str(caught.value)


def test_every_kind_has_a_view_and_a_sample():
    assert REGISTERED == sorted(VIEWS) == sorted(SAMPLES)


def test_it_is_listed(kind, sample):
    guard = listed(sample.traced, kind)[0]
    assert type(view(guard.node)) is VIEWS[kind]
    assert guard.kind in KINDS
    assert NODE_TARGETS[guard.node.target].kind in (guard.kind, "varies")
    assert guard.file == ("" if kind == "no_gradients" else __file__)  # which no line of the user's asks for


@pytest.mark.parametrize(
    "run",
    [
        fx_passes.infer_shapes,
        fx_passes.verify,
        fx_passes.prove_guards,
        fx_passes.hoist_guards,
        fx_passes.optimize,
        fx_passes.reuse_storage,
    ],
)
def test_a_pass_keeps_its_verdicts(run, sample):
    message = check_rejects(sample.traced, sample, sample.error)
    result = run(sample.traced)
    check_accepts(result, sample)
    assert check_rejects(result, sample, sample.error) == message


def test_stripping_removes_it(kind, sample):
    guard = listed(sample.traced, kind)[0]
    others = [other for other in KINDS if other != guard.kind]
    assert listed(fx_passes.strip_guards(sample.traced, kind=others, assumptions=True), kind)
    assert bool(listed(fx_passes.strip_guards(sample.traced), kind)) == guard.assumed
    stripped = fx_passes.strip_guards(sample.traced, assumptions=True)
    assert str(guard) in stripped.meta["strip_guards"]
    assert not any(map(view, stripped.graph.nodes))
    check_accepts(stripped, sample)


@pytest.mark.parametrize("target", ["fx", "script", "export"])
def test_lowering_keeps_its_verdicts_or_names_its_line(target, kind, sample):
    lower = functools.partial(fx_passes.lower_guards, target=target)
    try:
        lowered = lower(sample.traced)
    except tl.SpecError as refusal:
        assert str(listed(sample.traced, kind)[0]) in str(refusal)
        return
    assert not any(map(view, lowered.graph.nodes))
    check_accepts(lowered, sample)
    message = check_rejects(lowered, sample, (AssertionError, RuntimeError))
    assert f"test_every_guard.py:{listed(sample.traced, kind)[0].line} " in message


def test_the_table_and_the_picture_show_it(kind, sample, tmp_path):
    guard, table = listed(sample.traced, kind)[0], io.StringIO()
    fx_passes.summary(sample.traced, file=table)
    (row,) = [row for row in table.getvalue().splitlines() if row.startswith(guard.node.name + " ")]
    assert "assume " in row if guard.assumed else "check " in row
    assert " kept" in row
    assert f'"{guard.node.name}" [label="kept' in fx_passes.draw(sample.traced, tmp_path / "g.dot").source
