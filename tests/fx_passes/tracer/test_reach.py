"""The tracer looks at the model, and not at the program around it."""

import torch

import tensorlike as tl
from fx_passes import trace
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.scopes import slots


def doubled_if(x, flag):
    return x * 2 if flag is True else x


def flagged(x):
    flag = False
    if x[0] > 0:
        flag = True
    if x[1] < 0:
        return doubled_if(x, flag)
    return x


def test_the_callers_of_trace_are_not_rewritten(monkeypatch):
    asked, wants_constructs = set(), Rewriter.wants_constructs

    def noted(self, code, namespace):
        asked.add(code.co_name)
        wants_constructs(self, code, namespace)

    monkeypatch.setattr(Rewriter, "wants_constructs", noted)
    trace(flagged, (torch.ones(2),), paths="all")
    assert "flagged" in asked
    assert asked <= {"flagged", "doubled_if"}


def test_a_dims_in_a_loop_does_not_lead_into_the_tracer(monkeypatch):
    counts, mutable_in = [], slots.mutable_in

    def counted(value):
        found = mutable_in(value)
        counts.append(len(found))
        return found

    def total(x):
        dims = tl.Dims()
        dims.check(x, "time n")
        return sum(dims.check(row, "n") for row in x)

    monkeypatch.setattr(slots, "mutable_in", counted)
    trace(total, (torch.rand(4, 3),))
    assert 0 < max(counts) < 20
