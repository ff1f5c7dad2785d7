"""What a model does to its objects that no comparison of their items shows, and what it asks of loggers."""

import collections
import logging
import sys

import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError

import tensorlike as tl
from fx_passes import trace
from tests.fx_passes.tracer.paths import assert_follows

X = torch.ones(3)
LOG = logging.getLogger(__name__).getChild("model")


class Net(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return x * self.step(self)


def use_oldest(self):
    key, value = self.cache.popitem(last=False)
    self.cache[key] = value
    return value


def use_first(self):
    self.cache.move_to_end("first")
    return 1


def put_back(self):
    self.cache["first"] = self.cache.pop("first") + 1
    return 1


@pytest.mark.parametrize("step", [use_oldest, use_first, put_back])
def test_the_order_of_a_dict_follows(step):
    def model():
        return Net(step, cache=collections.OrderedDict(first=1.0, second=2.0))

    assert_follows(model(), [(X,)] * 4, {})
    with pytest.raises(TraceError, match=r"self\.cache"):
        trace(model(), (X,), paths="flat")


def test_a_list_stored_under_two_names_stays_one():
    def step(self):
        self.one = self.other = [1.0]
        self.inside = {"key": self.one}
        return 1

    trace(model := Net(step), (X,))(X)
    assert model.one is model.other is model.inside["key"]


def set_item(self):
    self.one[0] += 1
    return self.other[0]


def append(self):
    self.one.append(1.0)
    return len(self.one) + len(self.other)


def count(self):
    self.one.steps += 1
    return self.other.steps


@pytest.mark.parametrize(
    ("step", "make"),
    [
        (set_item, lambda: [1.0]),
        (set_item, lambda: {0: 1.0}),
        (append, list),
        (count, lambda: Net(None, steps=0)),
    ],
)
def test_two_holders_that_become_one_are_noticed(step, make):
    model, twin = (Net(step, one=make(), other=make()) for _ in range(2))
    traced = trace(model, (X,))
    assert torch.equal(traced(X), twin(X))
    model.other = model.one
    with pytest.raises(tl.GuardError, match=r"self\.other"):
        traced(X)


def through_object(self):
    object.__setattr__(self, "is_stale", False)
    return 1


def through_dict(self):
    self.__dict__["is_stale"] = False
    return 1


@pytest.mark.parametrize("step", [through_object, through_dict])
def test_setting_the_value_that_was_there_is_a_store(step):
    traced = trace(model := Net(step, is_stale=False), (X,))
    model.is_stale = True
    traced(X)
    assert model.is_stale is False


def only_reports(self):
    if LOG.isEnabledFor(logging.DEBUG):
        LOG.debug("called")
    return 1


@pytest.mark.parametrize(
    "step",
    [
        lambda self: 2 if LOG.isEnabledFor(logging.DEBUG) else 1,
        lambda self: 2 if logging.getLogger(LOG.name).getEffectiveLevel() < logging.INFO else 1,
        lambda self: 2 if LOG.level == logging.DEBUG else 1,
    ],
)
def test_a_result_that_depends_on_a_loggers_level_follows_it(step, caplog):
    caplog.set_level(logging.INFO, LOG.name)
    traced, reporting = (trace(Net(each), (X,)) for each in (step, only_reports))
    assert torch.equal(traced(X), X)
    caplog.set_level(logging.DEBUG, LOG.name)
    with pytest.raises(tl.GuardError, match=r"of the logger|LOG\.level"):
        traced(X)
    assert torch.equal(reporting(X), X)


def count_by_get(self):
    self.info["calls"] = self.info.get("calls", 0) + 1
    self.info.setdefault("all", []).append(1.0)
    return self.info["calls"]


def test_a_key_that_the_call_has_added_is_not_assumed():
    assert_follows(Net(count_by_get, info={}), [(X,)] * 3, {})


def test_a_module_that_the_model_imports_stays_whole(tmp_path, monkeypatch):
    source = (
        "import math\nimport os.path as paths\ndef scale():\n    return math.floor(2.5) * len(paths.sep)\n"
    )
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def step(self):
        import imported_late

        return imported_late.scale()

    try:
        assert torch.equal(trace(Net(step), (X,))(X), X * 2)
        assert step(None) == 2
    finally:
        sys.modules.pop("imported_late", None)


class CountsRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, x):
        for _ in x:
            self.rows += 1
        return x * self.rows


@pytest.mark.filterwarnings("ignore:tracing pins")
def test_a_module_with_several_constants_is_traced_again():
    again = trace(trace(CountsRows(), (X,)), (X,))
    assert [again(X)[0].item() for _ in range(2)] == [3, 6]


def test_a_traced_module_may_be_a_leaf():
    inner = CountsRows()
    traced = trace(nn.Sequential(trace(inner, (X,))), (X,), leaves=["0"])
    assert [traced(torch.ones(size))[0].item() for size in (2, 5)] == [2, 7]
    assert inner.rows == 7


def mapped_layer(self):
    return torch.vmap(self.layer)(X[None, None]).sum()


def test_the_docstring_that_vmap_copies_from_a_layer_is_not_assumed():
    assert_follows(Net(mapped_layer, layer=nn.Conv1d(1, 1, 1)), [(X,)], {})


def test_following_all_sides_forces_no_test_of_the_tracers_own():
    assert "branch" not in trace(CountsRows(), (X,), paths="all").code


IS_LOADED = False


def imports_once(self):
    global IS_LOADED, fractions
    if not IS_LOADED:
        import fractions

        IS_LOADED = True
    return int(fractions.Fraction(4, 2))


def test_a_global_that_an_import_has_set_stays():
    assert torch.equal(trace(Net(imports_once), (X,))(X), X * 2)
    assert imports_once(None) == 2
