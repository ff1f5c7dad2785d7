"""Places in source code, and who wrote them."""

import json
import linecache
import sys

import numpy as np
import pytest
import torch
from torch import fx

import fx_passes
import tensorlike as tl
from tensorlike._base.origin import Origin
from tensorlike._base.sites import Site, author_of, frame_outside


@pytest.mark.parametrize(
    ("file", "author"),
    [
        (tl.__file__, "tensorlike"),
        (fx_passes.__file__, "fx_passes"),
        ("<tensorlike fast path>", "generated"),
        ("<checked agent.forward>", "checked"),
        ("<eval_with_key>.3", "graph"),
        (torch.__file__, "torch"),
        (np.__file__, "library"),
        (json.__file__, "library"),
        ("/env/site-packages/timm/models/resnet.py", "user"),
        (__file__, "user"),
    ],
)
def test_authors(file, author):
    assert author_of(file) == author


def test_a_site_survives_a_stack_trace():
    site = Site.of_frame(sys._getframe())
    node = fx.Graph().placeholder("x")
    assert Site.of_node(node) is None
    node.stack_trace = Site("outer.py", 1, "f").stack_trace + site.stack_trace
    assert Site.of_node(node) == site
    assert site.source == "site = Site.of_frame(sys._getframe())"


def test_the_walk_stops_at_the_first_file_that_is_not_skipped_or_else_at_the_outermost():
    here = sys._getframe()
    assert frame_outside(here, lambda _: False) is here
    assert frame_outside(here, lambda file: file == __file__) is here.f_back
    assert frame_outside(here, lambda _: True).f_back is None


def test_a_file_is_parsed_again_only_when_it_changes(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("f(\n    g(x)\n)\n")
    site = Site(str(file), 2)
    assert site.syntax_tree() is site.syntax_tree()
    assert [call.func.id for call in site.calls()] == ["f", "g"]
    file.write_text("f(\n")
    linecache.checkcache(site.file)
    assert site.calls() == []


def test_an_origin_is_stored_without_its_trailing_defaults():
    origin = Origin.at(Site("model.py", 7, "forward"), "x")
    assert origin.stored() == ("x", "model.py", 7, "forward")
    assert Origin.of(origin.stored()) == origin
    assert origin.site.location == "model.py:7 in forward"
