"""Patterns as the passes read them, and the scope that a graph of operators is recorded with."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tensorlike as tl
from tensorlike._match.patterns import ParsedPattern

UNION = ("either", "[u]", ("instance", "builtins:int"))
RECORD = ("own names", ("fields", ("state", "[m {self.n}]")), "{self.n}")
PAIR = ("items", "[n] finite", None, ("each", "[k]"))
WHOLE = ParsedPattern.for_keys({"pair": PAIR, "record": ("if set", RECORD), "union": UNION})


def test_children_come_with_their_keys_and_steps():
    assert ParsedPattern(PAIR).children() == [(0, "[0]", "[n] finite"), (2, "[2]", ("each", "[k]"))]
    assert ParsedPattern(PAIR).length == 3
    assert ParsedPattern(RECORD[1]).children() == [("state", ".state", "[m {self.n}]")]
    children = [(child.step, ParsedPattern(child.pattern).form) for child in ParsedPattern(WHOLE).children()]
    assert children == [("['pair']", "items"), ("['record']", "optional"), ("['union']", "either")]


def test_a_record_keeps_its_names_to_itself():
    assert ParsedPattern(WHOLE).names() == {"n", "k", "u"}
    assert ParsedPattern(RECORD).words == ("{self.n}",)


def test_changing_the_specs_leaves_a_union_whole():
    changed = ParsedPattern(ParsedPattern(WHOLE).map_specs(lambda _: "[...]"))
    assert [spec.text for spec in changed.specs()] == ["[...]", "[...]", "[...]", "[u]"]


def test_the_checks_that_make_fx_keeps_are_not_among_the_names():
    def model(x):
        dims = tl.Dims()
        dims.check(x, "n")
        assert repr(dims) == "Dims(n=2)"
        with pytest.raises(tl.SpecError, match=r"the bound names are: n$"):
            dims["m"]
        return x

    make_fx(model)(torch.ones(2))
